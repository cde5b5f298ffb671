"""Checkpoints: what all workers share is stored once, and the rest for each. See docs/checkpoints.md."""

from thinwire.checkpoint.exporting import export
from thinwire.checkpoint.loading import load
from thinwire.checkpoint.savers import DiskError
from thinwire.checkpoint.saving import save, save_if_possible

__all__ = ["DiskError", "export", "load", "save", "save_if_possible"]
