"""The trainers' own loaders, and a place in the data that holds for any workers and batch size."""
