"""One worker's model and optimizer, with a vote, local SGD or DDP."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from thinwire._utils.hashing import hash_json
from thinwire.comm import Group, GroupLike, SoloGroup
from thinwire.optim import LocalSGD, ReplicatedOptimizer, Stats, VotingOptimizer
from thinwire.train.inputs import Inputs
from thinwire.train.mesh import naming_lost_workers
from thinwire.train.models import Pretrained
from thinwire.train.optimizers import build_optimizer, set_hyperparameters
from thinwire.train.options import DTYPES, VOTING, WITHOUT_DDP, TrainOptions, weight_dtype


class Learner:
    """It holds the whole model.

    Attributes:
        replica: the workers that hold the model between them. They make the same calls on their learners.
        exporters: how many workers, from the leader on, take part in an export.
    """

    replica: Group = SoloGroup()
    exporters = 1
    _before_step = Stats()
    _scaler_class = torch.amp.GradScaler

    @naming_lost_workers()
    def __init__(self, inputs: Inputs, device: torch.device, group: Group) -> None:
        self._inputs, self._family, self._device, self._group = inputs, inputs.family, device, group
        options = inputs.options
        self._bypasses_ddp = options.optimizer in WITHOUT_DDP
        self._autocasts = options.optimizer not in VOTING and options.dtype != "fp32" and options.shard == 1
        torch.manual_seed(options.seed)
        self.model = self._build_model(weight_dtype(options.optimizer, options.dtype))
        torch.manual_seed(hash_json([options.seed, group.rank]))  # each worker's own dropout
        self._forward: nn.Module = self.model
        if (
            not self._bypasses_ddp and options.shard == 1
        ):  # a batch may not reach all parts of a pretrained model
            self._forward = DistributedDataParallel(self.model, find_unused_parameters=bool(options.model))
        self.optimizer = build_optimizer(options, self.model, group if options.is_elastic else self._voters())
        self.scaler = self._scaler_class(device.type, enabled=options.dtype == "fp16")

    @property
    def _options(self) -> TrainOptions:
        return self._inputs.options

    @property
    def parameters(self) -> int:
        """Of the whole model."""
        return sum(param.numel() for param in self.model.parameters())

    @property
    def kernel(self) -> str | None:
        return getattr(self.optimizer, "kernel", None)

    @property
    def applied_steps(self) -> int | None:
        """Those that were not skipped. Under DDP nobody counts."""
        return self.optimizer.steps if isinstance(self.optimizer, ReplicatedOptimizer) else None

    @property
    def stats(self) -> Stats:
        return getattr(self.optimizer, "stats", Stats())

    @naming_lost_workers()
    def backward(self, windows: Tensor) -> float:
        """Accumulates and clips the gradients, and returns this worker's loss."""
        self._before_step = self.stats  # under --overlap, most of a step's bytes leave in here
        if not self.model.training:
            self.model.train()
        self.optimizer.zero_grad()
        set_hyperparameters(self.optimizer, self._options)
        batches, total = windows.split(self._options.batch_size), torch.zeros((), device=self._device)
        for batch in batches:
            with self._last_pass() if batch is batches[-1] else self._accumulating():
                loss = self._loss(self._forward, batch) / len(batches)
                self.scaler.scale(loss).backward()
            total += loss.detach()
        if self._options.clip:
            # The gradients stay scaled, since fp16 could not hold them otherwise. So is the limit.
            self._clip(self._options.clip * self.scaler.get_scale())
        return total.item()

    @naming_lost_workers()
    def update(self, lr: float) -> tuple[int, float | None]:
        """Steps. Returns the bytes that this replica sent and the seconds waited, which DDP does not tell."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self._bypasses_ddp:
            return self._traffic_since(self._before_step)
        replicas, whole = self._group.size // self.replica.size, self.model.parameters()
        ring_all_reduce = 2 * (replicas - 1) / replicas
        return round(ring_all_reduce * sum(param.numel() * param.element_size() for param in whole)), None

    @naming_lost_workers()
    def end_round(self) -> tuple[int, float]:
        """Under local SGD, gives all workers the same weights. Returns the bytes and seconds of that."""
        before = self.stats
        if isinstance(self.optimizer, LocalSGD) and self._group.is_member:
            self.optimizer.sync()
        return self._traffic_since(before)

    def _traffic_since(self, before: Stats) -> tuple[int, float]:
        sent = self.replica.size * (self.stats.bytes_sent - before.bytes_sent)  # all shards send as much
        return sent, self.stats.seconds_waited - before.seconds_waited

    @naming_lost_workers()
    @torch.no_grad()
    def summed_loss(self, windows: Tensor) -> float:
        self.model.eval()
        batches = windows.split(self._options.batch_size) if len(windows) else ()
        passes = max(self.replica.share("validation", len(batches)))
        total = sum(self._loss(self.model, batch).item() * len(batch) for batch in batches)
        for _ in range(passes - len(batches)):  # the other shards still need our weights
            self._loss(self.model, windows.new_zeros(1, windows.shape[1]))
        return total

    @naming_lost_workers()
    @torch.no_grad()
    def hidden_norm(self, family: Pretrained, windows: Tensor) -> float:
        """The mean L1 norm of the last hidden states, or their width if that is more."""
        states = family.last_hidden_states(self.model.eval(), windows[:, :-1].to(self._device)).float()
        return max(states.shape[-1], states.abs().sum(-1).nan_to_num(0, 0).mean().item())

    def _loss(self, model: nn.Module, windows: Tensor) -> Tensor:
        windows = windows.to(self._device)
        with torch.autocast(self._device.type, DTYPES[self._options.dtype], enabled=self._autocasts):
            logits = self._family.logits(model, windows[:, :-1])
        return cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())

    def _build_model(self, dtype: torch.dtype) -> nn.Module:
        return self._family.build(dtype).to(self._device)

    def _voters(self) -> GroupLike:
        """In a run that is not elastic. None is the default process group."""
        return None

    def _last_pass(self) -> contextlib.AbstractContextManager[Any]:
        if self._options.overlap and isinstance(self.optimizer, VotingOptimizer):
            return self.optimizer.overlap()
        return contextlib.nullcontext()

    def _accumulating(self) -> contextlib.AbstractContextManager[Any]:
        return getattr(self._forward, "no_sync", contextlib.nullcontext)()

    def _clip(self, limit: float) -> None:
        params = [p for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        norms = torch._foreach_norm([param.grad for param in params], 2, dtype=torch.float32)
        norm = torch.linalg.vector_norm(torch.stack(norms))
        # torch would multiply every gradient even by 1. The host waits for the loss next in any case.
        if not norm.item() <= limit:
            nn.utils.clip_grads_with_norm_(params, limit, norm)
