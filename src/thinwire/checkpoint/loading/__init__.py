"""`load`: choosing a snapshot, and fitting it to workers that may differ from those that saved it."""
