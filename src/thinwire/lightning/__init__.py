"""Strategies for Lightning's Trainer and for Fabric. They need the extra `lightning`."""

import importlib.util

if importlib.util.find_spec("lightning") is None:
    raise ImportError(
        'this needs the extra `lightning`: run pip install ".[lightning]" in a clone of thinwire'
    )

from thinwire.lightning.fabric import ThinwireFabricStrategy
from thinwire.lightning.trainer import ThinwireStrategy

__all__ = ["ThinwireFabricStrategy", "ThinwireStrategy"]
