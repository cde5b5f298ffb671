"""Applies a strategy. `resolve` fits it to the model and ranks, and `api` runs its methods."""
