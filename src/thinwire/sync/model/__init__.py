"""The model around an optimizer: what of it, beyond the trained weights, the replicas must have alike."""
