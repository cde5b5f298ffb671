"""The optimizers. Each only chooses what to propose."""

from thinwire.optim.base import Stats
from thinwire.optim.local_sgd import LocalSGD
from thinwire.optim.plain.adam_fp16 import AdamFP16
from thinwire.optim.plain.fused_lion import FusedLion
from thinwire.optim.plain.lamb import DistributedLamb, Lamb
from thinwire.optim.voting.lion import Lion
from thinwire.optim.voting.muon import Muon

__all__ = ["AdamFP16", "DistributedLamb", "FusedLion", "Lamb", "Lion", "LocalSGD", "Muon", "Stats"]
