"""Optimizers that neither vote nor average gradients, and so leave replicas to DDP or FSDP."""
