"""Muon whose workers vote on signs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from thinwire.comm import GroupLike
from thinwire.comm.shards import is_sharded, on_whole
from thinwire.errors import warn
from thinwire.kernels import Slot
from thinwire.kernels.codes import read_momentum
from thinwire.optim.voting.hidden import hidden_in_group, hidden_in_model, layers_of, matrices_in
from thinwire.optim.voting.lion import Lion
from thinwire.optim.voting.proposal import Proposal
from thinwire.optim.voting.replica import Replica
from thinwire.sync.model.modules import Model

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
CPU_HAS_BF16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # any other is slower in it


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz on [count, rows, columns]: the singular vectors stay, and the values come near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)  # or squares overflow
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1)
    x = x.bfloat16() if x.is_cuda or CPU_HAS_BF16 else x
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class Muon(Lion):
    """Each worker orthogonalises its own momentum, and the workers vote on the signs of the result.

    For a hidden matrix, with local gradient g and momentum m::

        c = orthogonalize(beta1 * m + (1 - beta1) * g)
        p = p * (1 - lr * weight_decay) - lr * sign(sum of sign(c) over the workers)
        m = beta2 * m + (1 - beta2) * g

    Embeddings, the head and vectors vote as in `Lion`, whose traffic, guarantees and options it shares.

    Args:
        params: the model, its `named_parameters()`, or groups of them. Modules, shapes and names tell
            which are hidden matrices: see `orthogonalized`. A group decides for itself with
            `"orthogonalize"`: True, False or a list of names.
        lr: how far each weight moves in a step, as for Lion. It is not the rate of full-precision Muon.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
        >>> optimizer = Muon(model, lr=1e-3)
        >>> optimizer.orthogonalized
        ['1.weight']
        >>> model(torch.tensor(3))[0].backward()
        >>> optimizer.step()

    Muon is from Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 0.0,
        *,
        aggregate: Literal["vote", "average"] = "vote",
        group: GroupLike = None,
        **options: Any,
    ) -> None:
        if isinstance(params, nn.Module):
            params = [{"params": list(params.named_parameters()), "orthogonalize": hidden_in_model(params)}]
        super().__init__(params, lr, betas, weight_decay, None, aggregate=aggregate, group=group, **options)
        self._hidden: dict[Tensor, str] = {}
        self._matrices: dict[Tensor, int] = {}  # how many each holds
        self._choose(self.param_groups, self._model)
        if not self._hidden:
            warn('Muon found no hidden matrix, so this is Lion: give a group "orthogonalize": True')

    @property
    def orthogonalized(self) -> list[str]:
        """The names of the hidden matrices."""
        return list(self._hidden.values())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if "_hidden" not in vars(self):  # the constructor chooses once it has all groups
            return
        try:
            self._choose(self.param_groups[-1:], Model(self.param_groups[-1]["params"]))
        except ValueError:
            self.param_groups.pop()
            raise

    def _choose(self, groups: list[dict[str, Any]], model: Model) -> None:
        layers = layers_of(model.modules)
        for group in groups:
            hidden = hidden_in_group(group, layers)
            self._hidden |= hidden
            self._matrices |= {param: matrices_in(param, layers.get(param)) for param in hidden}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_hidden": self._hidden, "_matrices": self._matrices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_matrices" not in vars(self):  # a pickle that has only the names, by which it told stacks
            named = self._hidden.items()
            self._matrices = {p: len(p) if p.dim() == 3 and "expert" in name else 1 for p, name in named}

    def _settings(self) -> dict[str, Any]:
        places = [[i, self._matrices[p]] for i, p in enumerate(self._params()) if p in self._hidden]
        return {**super()._settings(), "the parameters that Muon orthogonalises": places}

    def _ballot_of(self, param: Tensor, slot: Slot) -> Slot:
        if param not in self._hidden:
            return slot
        count = self._matrices[param]
        count, rows = param.shape[:2] if count > 1 and param.dim() == 3 else (count, len(param) // count)
        c = read_momentum(slot) * slot.coefficients.beta1
        if slot.grad is not None:
            c.add_(slot.grad, alpha=slot.coefficients.gain1)
        with torch.autocast(c.device.type, enabled=False):
            c = on_whole(param, c, lambda c: orthogonalize(c.reshape(count, rows, -1)).reshape(c.shape))
        return replace(
            slot, grad=c.contiguous(), coefficients=slot.coefficients._replace(beta1=0.0, gain1=1.0)
        )

    def _move_alone(self, slots: list[Slot]) -> None:
        """Two passes over a hidden matrix: one moves the weight alone, and one the momentum alone."""
        plain = []
        for param, slot in zip((p for p in self._entries() if p.grad is not None), slots, strict=True):
            if (ballot := self._ballot_of(param, slot)) is not slot:
                weight_only = ballot.coefficients._replace(beta2=1.0, gain2=0.0)
                self._kernels.local_step([replace(ballot, coefficients=weight_only)])
                slot = replace(
                    slot, residual=None, coefficients=slot.coefficients._replace(decay=1.0, lr=0.0)
                )
            plain.append(slot)
        self._kernels.local_step(plain)

    def _begin_early(self, replica: Replica, proposal: Proposal) -> Callable[[], None] | None:
        if any(map(is_sharded, self._hidden)):
            warn("overlap() has no effect on sharded Muon, whose gathers must not mix with those of backward")
            return None
        return super()._begin_early(replica, proposal)
