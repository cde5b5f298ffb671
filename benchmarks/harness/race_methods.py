"""How the race's entrants step: the baselines under DDP, and thinwire's own optimizers."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import thinwire
from harness.race_task import HOSTS, Weights, decay_groups, is_vector, make_model, replicate
from thinwire._utils.hashing import hash_tensors
from thinwire.optim.newton_schulz import orthogonalize

ALL_REDUCE = 2 * (HOSTS - 1) / HOSTS  # encodings that a host sends, also in an all-to-all and an all-gather
ALL_GATHER = HOSTS - 1


@dataclass(frozen=True)
class Trial:
    """`bits` is the budget, and a step has `batch` times 1,024 tokens. `settings` are the method's own."""

    entrant: str
    bits: float | None
    steps: int
    lr: float
    settings: dict[str, Any] = field(default_factory=dict)
    batch: int = 1
    size: str = "full"
    seed: int = 0


class Method:
    """All workers of one entrant. `sent` counts the bits of payload that the busiest of them has sent."""

    workers = HOSTS

    def __init__(self, trial: Trial) -> None:
        model = make_model(trial.size, trial.seed)
        self.trial, self.weights, self.sent = trial, replicate(model, self.workers), 0.0
        self.parameters = sum(param.numel() for param in model.parameters())

    def step(self, number: int, lr: float) -> None:
        """`number` counts from 1. The weights have their gradients."""
        raise NotImplementedError

    def finish(self) -> Weights:
        """The weights that all workers have in common."""
        return self.weights


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


class Inner:
    """AdamW, or what LocalMuon does, for all workers at once and with a momentum apart from the betas."""

    def __init__(
        self, weights: Weights, betas: tuple[float, float], muon_momentum: float | None = None
    ) -> None:
        is_hidden = {
            name: bool(muon_momentum) and "blocks" in name and not is_vector(name) for name in weights
        }
        groups = decay_groups(item for item in weights.items() if not is_hidden[item[0]])
        self._adamw, self._beta = torch.optim.AdamW(groups, betas=tuple(betas), fused=True), muon_momentum
        self._momenta = {
            weight: torch.zeros_like(weight) for name, weight in weights.items() if is_hidden[name]
        }

    def step(self, lr: float) -> None:
        set_rate(self._adamw, lr)
        self._adamw.step()
        for weight, momentum in self._momenta.items():
            momentum.lerp_(weight.grad, 1 - self._beta)
            direction = orthogonalize(weight.grad.lerp_(momentum, self._beta)).float()
            weight.mul_(1 - lr * self._adamw.param_groups[0]["weight_decay"])
            weight.sub_(direction, alpha=lr * 0.2 * max(weight.shape[1:]) ** 0.5)


class DataParallel(Method):
    """One worker with all four batches, which is the mathematics of DDP."""

    workers = 1

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self._inner = Inner(self.weights, trial.settings["betas"], trial.settings.get("muon_momentum"))

    def step(self, number: int, lr: float) -> None:
        self.sent += 32 * ALL_REDUCE * self.exchange()
        self._inner.step(lr)

    def exchange(self) -> int:
        """Returns how many values were averaged."""
        return self.parameters


def power_sgd_state(rank: int) -> powerSGD_hook.PowerSGDState:
    options = {"orthogonalization_epsilon": 1e-8, "batch_tensors_with_same_shape": True}
    return powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2, **options)


class PowerSGD(DataParallel):
    """torch's hook. It is linear in the gradients, so one worker with their mean gets what four would."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        if not dist.is_initialized():
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self._state = power_sgd_state(trial.settings["rank"])

    def exchange(self) -> int:
        grads, before = (
            [weight.grad[0] for weight in self.weights.values()],
            self._state.compression_stats()[2],
        )
        flat = torch.cat([grad.flatten() for grad in grads])
        views = [
            part.view_as(g) for part, g in zip(flat.split([g.numel() for g in grads]), grads, strict=True)
        ]
        bucket = SimpleNamespace(
            buffer=lambda: flat, gradients=lambda: views, index=int, is_last=lambda: True
        )
        powerSGD_hook.powerSGD_hook(self._state, bucket).wait()
        torch._foreach_copy_(grads, views)
        return self._state.compression_stats()[2] - before


class Threaded(Method):
    """Its workers have an optimizer each, and step on threads."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self._threads = ThreadPoolExecutor(HOSTS, initializer=torch.set_flush_denormal, initargs=(True,))

    def on_all(self, work: Callable[[int], Any]) -> list[Any]:
        return list(self._threads.map(torch.no_grad()(work), range(HOSTS)))


def make_vote(model: nn.Module, trial: Trial, group: Any = None) -> torch.optim.Optimizer:
    betas = tuple(trial.settings["betas"])
    return thinwire.Muon(decay_groups(model.named_parameters()), trial.lr, betas, group=group)


def make_streaming(model: nn.Module, trial: Trial, group: Any = None) -> torch.optim.Optimizer:
    groups = decay_groups(model.named_parameters())
    return thinwire.StreamingMuon(groups, lr=trial.lr, bits=trial.bits, group=group)


class Product(Threaded):
    """One of thinwire's optimizers as it ships, on real models and Gloo groups."""

    def __init__(self, make_optimizer: Callable[[nn.Module, Trial, Any], Any], trial: Trial) -> None:
        super().__init__(trial)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self._models = [make_model(trial.size, trial.seed) for _ in range(HOSTS)]
        connect = partial(dist.ProcessGroupGloo, dist.HashStore(), size=HOSTS, timeout=timedelta(minutes=2))
        self._optimizers = self.on_all(lambda rank: make_optimizer(self._models[rank], trial, connect(rank)))

    def step(self, number: int, lr: float) -> None:
        def work(rank: int) -> None:
            for param, weight in self._pairs(rank):
                param.grad = weight.grad[rank]
            set_rate(self._optimizers[rank], lr)
            self._optimizers[rank].step()
            for param, weight in self._pairs(rank):
                weight[rank] = param

        self.on_all(work)
        self.sent = 8 * max(optimizer.stats.bytes_sent for optimizer in self._optimizers)

    def finish(self) -> Weights:
        if isinstance(self._optimizers[0], thinwire.LocalSGD):
            self.on_all(lambda rank: self._optimizers[rank].sync())
        self.sent = 8 * max(optimizer.stats.bytes_sent for optimizer in self._optimizers)
        if len({hash_tensors(model.parameters()) for model in self._models}) > 1:
            raise RuntimeError(f"the replicas differ after {self.trial}")
        return replicate(self._models[0], 1)

    def _pairs(self, rank: int) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self._models[rank].parameters(), self.weights.values(), strict=True))
