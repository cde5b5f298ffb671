"""Train PyTorch models across slow links, at under 2 bits a parameter a step."""

from thinwire.auto import Strategy, auto_accelerate, register_replace_pair
from thinwire.checkpoint import export, load, save
from thinwire.comm import SoloGroup, keep_local, sync_model
from thinwire.elastic import ElasticGroup, ElasticSampler
from thinwire.errors import ThinwireError
from thinwire.exchange import Quantized, TopK
from thinwire.optim import (
    AdamFP16,
    Direction,
    DistributedLamb,
    FusedLion,
    Lamb,
    Lion,
    LocalSGD,
    Muon,
    StreamingMuon,
    VotingOptimizer,
)
from thinwire.sharding import (
    ShardedGradScaler,
    Zero3Layer,
    Zero3Sequential,
    accumulating,
    clip_grad_norm_,
    shard,
)
from thinwire.train.balance import AccumulationBalancer
from thinwire.train.ddp import EpochSampler, init_process_group

__version__ = "0.1.0"
__all__ = [
    "AccumulationBalancer",
    "AdamFP16",
    "Direction",
    "DistributedLamb",
    "ElasticGroup",
    "ElasticSampler",
    "EpochSampler",
    "FusedLion",
    "Lamb",
    "Lion",
    "LocalSGD",
    "Muon",
    "Quantized",
    "ShardedGradScaler",
    "SoloGroup",
    "Strategy",
    "StreamingMuon",
    "ThinwireError",
    "TopK",
    "VotingOptimizer",
    "Zero3Layer",
    "Zero3Sequential",
    "accumulating",
    "auto_accelerate",
    "clip_grad_norm_",
    "export",
    "init_process_group",
    "keep_local",
    "load",
    "register_replace_pair",
    "save",
    "shard",
    "sync_model",
]
