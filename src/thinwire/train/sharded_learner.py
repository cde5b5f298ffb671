"""One worker's shard of the model and of the optimizer."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from thinwire.comm import Group, GroupLike
from thinwire.comm.shards import REPLICA, SHARD
from thinwire.sharding import ShardedGradScaler, accumulating, clip_grad_norm_, shard
from thinwire.train.inputs import Inputs
from thinwire.train.learner import Learner
from thinwire.train.mesh import replica_in
from thinwire.train.options import DTYPES


class ShardedLearner(Learner):
    """ZeRO-3 inside a replica. Between replicas go votes, or for the DDP baselines FSDP's all-reduce."""

    _scaler_class = ShardedGradScaler

    def __init__(self, inputs: Inputs, device: torch.device, group: Group, mesh: DeviceMesh) -> None:
        self._mesh, self.replica = mesh, replica_in(mesh)
        super().__init__(inputs, device, group)
        self.exporters = inputs.options.shard if self._bypasses_ddp else group.size

    def _build_model(self, dtype: torch.dtype) -> nn.Module:
        model, weights = self._family.build_to_shard(dtype)
        # A voting replica never meets the others in FSDP's collectives, and so can outlive them.
        mesh = self._mesh[SHARD] if self._bypasses_ddp else self._mesh
        # Not autocast, which would keep a copy of each gathered weight for backward.
        compute_dtype = None if self._options.dtype == "fp32" else DTYPES[self._options.dtype]
        return shard(model, mesh, stage=3, compute_dtype=compute_dtype, pretrained=weights)

    def _voters(self) -> GroupLike:
        return self._mesh.get_group(REPLICA)

    def _accumulating(self) -> contextlib.AbstractContextManager[Any]:
        return accumulating(self.model)

    def _clip(self, limit: float) -> None:
        clip_grad_norm_(self.model.parameters(), limit)
