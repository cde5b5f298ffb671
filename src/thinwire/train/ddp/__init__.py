"""What lets a script that was written for DDP run under `thinwire run`, with its loop as it is."""

from thinwire.train.ddp.epoch_sampler import EpochSampler
from thinwire.train.ddp.process_group import init_process_group

__all__ = ["EpochSampler", "init_process_group"]
