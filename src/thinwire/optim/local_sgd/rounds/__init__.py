"""One mean of the workers' moves or gradients, from their contributions to its landing."""
