"""Full-precision Muon on one worker's gradients, with AdamW for all but the hidden matrices."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from thinwire._utils.shard_owners import on_any_shard
from thinwire._utils.shards import local
from thinwire.errors import warn
from thinwire.optim.base import check_factor, evaluate, place_gradients
from thinwire.optim.hidden import groups_of, hidden_in_group, layers_of, matrices_in
from thinwire.optim.muon_batches import Batch, orthogonalized
from thinwire.optim.newton_schulz import matrix_shape
from thinwire.sync.model.modules import ModelWatcher

DEFAULT_LR, DEFAULT_BETAS = 3e-3, (0.9, 0.99)
_ADAMW_RMS = 0.2  # of a typical step of AdamW, over its rate
_EPS = 1e-8
_COUNTS = "matrices"  # in a group: how many each parameter holds, or 0. By place, since masters take theirs


class _Hidden(NamedTuple):
    matrices: int  # that a parameter holds
    group: int
    scale: float  # brings an orthogonal matrix to the size of AdamW's steps


class LocalMuon(Optimizer):
    """The inner optimizer of `StreamingMuon`, which says what the arguments mean. It never communicates.

    For a hidden matrix of r rows and c columns, with gradient g and momentum m::

        m = beta1 * m + (1 - beta1) * g
        u = orthogonalize(beta1 * m + (1 - beta1) * g)
        p = p * (1 - lr * weight_decay) - lr * 0.2 * sqrt(max(r, c)) * u

    Papers: Jordan et al., Muon, 2024. The factor is from Liu et al., arXiv 2502.16982.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float = DEFAULT_LR,
        betas: tuple[float, float] = DEFAULT_BETAS,
        weight_decay: float = 0.0,
    ) -> None:
        self.orthogonalized: list[str] = []
        self._narrow: set[int] = set()  # the groups of 16-bit matrices, whose momentum is bf16
        super().__init__(groups_of(params), {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        if not self.orthogonalized:
            warn('Muon found no hidden matrix, so this is AdamW: give a group "orthogonalize": True')

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # a refused group must not stay
        for name in ("lr", "weight_decay"):
            check_factor(name, group[name])
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers from 0 up to below 1, not {group['betas']}")
        layers = layers_of(ModelWatcher(group["params"]).modules)
        hidden = hidden_in_group(group, layers)
        group[_COUNTS] = [matrices_in(p, layers.get(p)) if p in hidden else 0 for p in group["params"]]
        if all(param.itemsize == 2 for param in hidden):
            self._narrow.add(len(self.param_groups))
        self.orthogonalized += hidden.values()
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate(closure)
        for group in self.param_groups:
            if len(group["params"]) != len(group[_COUNTS]):
                raise ValueError("a parameter group of Muon has lost or gained a parameter: build it anew")
            counts = zip(group["params"], group[_COUNTS], strict=True)
            moving = {param: count for param, count in counts if param.grad is not None}
            if any(param.grad.layout != torch.strided for param in moving):
                raise ValueError("Muon does not take sparse gradients: build the embedding with sparse=False")
            place_gradients(moving)
            self._step_others([param for param, count in moving.items() if not count], group)
        self._step_hidden()
        return loss

    def hidden_matrices(self) -> set[Tensor]:
        return set(self._hidden())

    @torch.no_grad()
    def coasting(self, params: Collection[Tensor], steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For each hidden matrix among `params`, how far its momentum will carry it in so many steps.

        It orthogonalises anew: the step takes another blend, and keeping a result would cost device memory.
        """
        rates = [(float(group["lr"]), group["betas"][0]) for group in self.param_groups]
        distances = [lr * beta * (1 - beta**steps) / (1 - beta) for lr, beta in rates]
        hidden = {p: each for p, each in self._hidden().items() if p in params and distances[each.group]}
        moving = on_any_shard({param: param.grad is not None and param in self.state for param in hidden})

        def fill(batch: Batch) -> None:
            torch._foreach_copy_(list(batch.values()), self._held(list(batch), "exp_avg"))

        for batch in orthogonalized({param: hidden[param].matrices for param in moving}, fill):
            for param, direction in batch.items():
                if param.grad is not None:
                    yield param, direction.mul_(-distances[hidden[param].group] * hidden[param].scale)

    def _hidden(self) -> dict[Tensor, _Hidden]:
        return {
            param: _Hidden(count, index, _ADAMW_RMS * math.sqrt(max(matrix_shape(param.shape, count))))
            for index, group in enumerate(self.param_groups)
            for param, count in zip(group["params"], group[_COUNTS], strict=True)
            if count
        }

    def _held(self, params: list[Tensor], name: str) -> list[Tensor]:
        for param in params:
            if name not in (state := self.state[param]):
                state[name] = (
                    torch.zeros((), dtype=torch.float32, device="cpu")
                    if name == "step"
                    else torch.zeros_like(param)
                )
        return [local(self.state[param][name]) for param in params]

    def _step_others(self, params: list[Any], group: dict[str, Any]) -> None:
        if not params:
            return
        moments = self._held(params, "exp_avg"), self._held(params, "exp_avg_sq")
        settings = {"lr": float(group["lr"]), "weight_decay": group["weight_decay"], "eps": _EPS}
        settings |= {
            "beta1": group["betas"][0],
            "beta2": group["betas"][1],
            "amsgrad": False,
            "maximize": False,
        }
        weights, gradients = [local(param) for param in params], [local(param.grad) for param in params]
        adamw(weights, gradients, *moments, [], self._held(params, "step"), foreach=True, **settings)

    def _step_hidden(self) -> None:
        """Of all groups at once, so that shards divide the work evenly however small the groups are."""
        hidden = self._hidden()

        def fill(batch: Batch) -> None:
            for kind, params in _moving_by_kind(batch, hidden).items():
                self._blend({param: batch[param] for param in params}, kind.group)
            for param in batch:
                if param.grad is None:  # another shard has one, and needs the whole matrix
                    batch[param].copy_(self._held([param], "exp_avg")[0])

        moving = on_any_shard({param: param.grad is not None for param in hidden})
        for batch in orthogonalized({param: hidden[param].matrices for param in moving}, fill):
            for kind, params in _moving_by_kind(batch, hidden).items():
                group, weights = self.param_groups[kind.group], list(map(local, params))
                lr, decay = float(group["lr"]), group["weight_decay"]
                if decay:
                    torch._foreach_mul_(weights, 1 - lr * decay)
                torch._foreach_add_(weights, [batch[param] for param in params], alpha=-lr * kind.scale)

    def _blend(self, batch: Batch, group: int) -> None:
        """Updates the momentum, and writes Nesterov's blend of it and the gradient into `batch`."""
        params, ahead, beta = list[Any](batch), list(batch.values()), self.param_groups[group]["betas"][0]
        momenta = [held.to(ahead[0].dtype) for held in self._held(params, "exp_avg")]
        torch._foreach_copy_(ahead, [local(param.grad) for param in params])
        torch._foreach_lerp_(momenta, ahead, 1 - beta)
        torch._foreach_lerp_(ahead, momenta, beta)
        for param, momentum in zip(params, momenta, strict=True):
            state = self.state[param]
            if group in self._narrow:
                state["exp_avg"] = state["exp_avg"].bfloat16()  # it begins and is loaded as the master is
            if state["exp_avg"].dtype != momentum.dtype:
                local(state["exp_avg"]).copy_(momentum)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "orthogonalized": self.orthogonalized, "_narrow": self._narrow}


def _moving_by_kind(batch: Batch, hidden: dict[Tensor, _Hidden]) -> dict[_Hidden, list[Tensor]]:
    alike = defaultdict(list)
    for param in batch:
        if param.grad is not None:
            alike[hidden[param]].append(param)
    return alike
