"""Checkpoints: what all workers share is stored once, and the rest for each.

docs/reference/files.md has the format.
"""

from thinwire._utils.weight_files import INDEX_FILE
from thinwire.checkpoint import durable
from thinwire.checkpoint.exporting.api import export
from thinwire.checkpoint.exporting.publishing import replacing_model
from thinwire.checkpoint.format import folder
from thinwire.checkpoint.format.reader import peek
from thinwire.checkpoint.loading.api import load
from thinwire.checkpoint.saving import save
from thinwire.checkpoint.state import capture_random, restore_random
from thinwire.checkpoint.writers import DiskError

__all__ = [
    "INDEX_FILE",
    "DiskError",
    "capture_random",
    "durable",
    "export",
    "folder",
    "load",
    "peek",
    "replacing_model",
    "restore_random",
    "save",
]
