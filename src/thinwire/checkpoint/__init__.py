"""Checkpoints: what all workers share is stored once, and the rest for each. See docs/checkpoints.md."""

from thinwire.checkpoint import durable, folder
from thinwire.checkpoint.exporting import export
from thinwire.checkpoint.loading import load
from thinwire.checkpoint.publishing import replacing_model
from thinwire.checkpoint.savers import DiskError
from thinwire.checkpoint.saving import save
from thinwire.checkpoint.state import capture_random, restore_random
from thinwire.checkpoint.weight_files import INDEX_FILE

save_if_possible = save

__all__ = [
    "INDEX_FILE",
    "DiskError",
    "capture_random",
    "durable",
    "export",
    "folder",
    "load",
    "replacing_model",
    "restore_random",
    "save",
    "save_if_possible",
]
