"""Applies a strategy. `resolve` fits it to the model and ranks, and `pipeline` runs its methods."""
