"""One worker's shard of the model and of the optimizer."""

import contextlib
from typing import Any

import torch
from torch import nn

from thinwire._utils.shards import REPLICA, SHARD
from thinwire.comm import GroupLike
from thinwire.sharding import ShardedGradScaler, accumulating, clip_grad_norm_, shard
from thinwire.train.launcher import Worker
from thinwire.train.lm.job import LanguageModelJob
from thinwire.train.lm.options import DTYPES, TrainOptions


class ShardedLanguageModelJob(LanguageModelJob):
    """ZeRO-3 inside a replica. Between replicas go votes, or for the DDP baselines FSDP's all-reduce."""

    _scaler_class = ShardedGradScaler

    def __init__(self, options: TrainOptions, worker: Worker) -> None:
        assert worker.mesh is not None
        self._mesh = worker.mesh
        super().__init__(options, worker)
        self.exporters = self.group.size if options.method.uses_ddp else options.shard

    def _build_model(self, dtype: torch.dtype) -> nn.Module:
        model, weights = self._source.build_to_shard(dtype)
        # A voting replica never meets the others in FSDP's collectives, and so can outlive them.
        mesh = self._mesh if self._options.method.uses_ddp else self._mesh[SHARD]
        # Not autocast, which would keep a copy of each gathered weight for backward.
        compute_dtype = None if self._options.dtype == "fp32" else DTYPES[self._options.dtype]
        return shard(model, mesh, stage=3, compute_dtype=compute_dtype, pretrained=weights)

    def _fixed_voters(self) -> GroupLike:
        return self._mesh.get_group(REPLICA)

    def _accumulating(self) -> contextlib.AbstractContextManager[Any]:
        return accumulating(self.model)

    def _clip(self, limit: float) -> None:
        clip_grad_norm_(self.model.parameters(), limit)
