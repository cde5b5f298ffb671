"""A checkpoint on disk: its folders, its index of sharded tensors, and how tensors are read from it."""
