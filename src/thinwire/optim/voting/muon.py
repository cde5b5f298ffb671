"""Muon whose workers vote on signs."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from thinwire._utils.shard_owners import on_any_shard
from thinwire._utils.shards import is_sharded
from thinwire.comm import GroupLike
from thinwire.errors import warn
from thinwire.kernels import Kernels, Slot
from thinwire.kernels.codes import read_momentum
from thinwire.optim.hidden import groups_of, hidden_in_group, layers_of, matrices_in
from thinwire.optim.muon_batches import Batch, orthogonalized
from thinwire.optim.newton_schulz import matrix_shape, orthogonalize
from thinwire.optim.voting.direction import Settings, State
from thinwire.optim.voting.lion import LionDirection
from thinwire.optim.voting.optimizer import VotingOptimizer
from thinwire.optim.voting.slots import Slots
from thinwire.sync.model.modules import ModelWatcher


class MuonDirection(LionDirection):
    """Lion's direction, orthogonalised on hidden matrices. `hidden` has those, with their names."""

    def __init__(self) -> None:
        self.hidden: dict[Tensor, str] = {}
        self._matrices: dict[Tensor, int] = {}  # how many each holds

    def choose(self, groups: list[dict[str, Any]], model: ModelWatcher) -> None:
        layers = layers_of(model.modules)
        for group in groups:
            hidden = hidden_in_group(group, layers)
            self.hidden |= hidden
            self._matrices |= {param: matrices_in(param, layers.get(param)) for param in hidden}

    def propose(self, param: Tensor, grad: Tensor, state: State, settings: Settings) -> Tensor:
        c = super().propose(param, grad, state, settings)
        if param not in self.hidden:
            return c
        return orthogonalize(c.reshape(-1, *matrix_shape(c.shape, self._matrices[param]))).view(c.shape)

    def ballots(self, slots: Slots, params: list[Tensor], columns: Sequence[Slot]) -> Sequence[Slot]:
        """Batches stay within a bucket, or `overlap()` would wait. So bits may vary with the buckets."""
        ballots = dict(zip(params, columns, strict=True))
        for batch in self._orthogonalized({p: slot for p, slot in ballots.items() if p in self.hidden}):
            # They are kept until they are packed, and bf16 keeps their signs.
            ballots |= {param: _voting_for(c.bfloat16(), ballots[param]) for param, c in batch.items()}
        return list(ballots.values())

    def _orthogonalized(self, hidden: Mapping[Tensor, Slot]) -> Iterator[Batch]:
        def fill(batch: Batch) -> None:
            for param, c in batch.items():
                slot = hidden[param]
                torch.mul(read_momentum(slot), slot.coefficients.beta1, out=c)
                if slot.grad is not None:
                    c.add_(slot.grad, alpha=slot.coefficients.gain1)

        return orthogonalized({param: self._matrices[param] for param in hidden}, fill)

    def prepare_alone(self, kernels: Kernels, slots: Slots) -> tuple[bool, Callable[[], None]]:
        moving = slots.with_gradients()

        def step() -> None:
            """Two passes over a hidden matrix: one moves the weight alone, and one the momentum alone."""
            hidden = on_any_shard({param: param in moving for param in slots.params if param in self.hidden})
            for batch in self._orthogonalized({p: moving.get(p) or slots.of(p) for p in hidden}):
                ballots = [_voting_for(c, moving[param]) for param, c in batch.items() if param in moving]
                kernels.local_step([_with(ballot, beta2=1.0, gain2=0.0) for ballot in ballots])
            kernels.local_step(
                [
                    _with(replace(slot, residual=None), decay=1.0, lr=0.0) if param in self.hidden else slot
                    for param, slot in moving.items()
                ]
            )

        return kernels.gradients_finite(list(moving.values())), step

    def options(self, params: list[Tensor]) -> dict[str, Any]:
        places = [[index, self._matrices[p]] for index, p in enumerate(params) if p in self.hidden]
        return {"the parameters that Muon orthogonalises": places}

    def gathers(self, params: list[Tensor]) -> bool:
        return any(map(is_sharded, self.hidden))


def _with(slot: Slot, **coefficients: float) -> Slot:
    return replace(slot, coefficients=slot.coefficients._replace(**coefficients))


def _voting_for(c: Tensor, slot: Slot) -> Slot:
    return _with(replace(slot, grad=c), beta1=0.0, gain1=1.0)


class Muon(VotingOptimizer):
    """The Muon vote: each worker orthogonalises its own momentum, and the workers vote on the signs.

    For a hidden matrix, with local gradient g and momentum m:

        c = orthogonalize(beta1 * m + (1 - beta1) * g)      # five Newton-Schulz steps
        p = p * (1 - lr * weight_decay) - lr * sign(sum of sign(c) over the workers)
        m = beta2 * m + (1 - beta2) * g

    Embeddings, the head and vectors vote as in `Lion`, which has the same traffic, guarantees and options.
    A worker that is alone follows its own signs, so this is never the same as `torch.optim.Muon`.

    The head is `get_output_embeddings()`, or else the last `Linear`. If you pass only names and parameters,
    it is recognised by its name. A convolution's weight counts as a matrix with one row per filter, and each
    of a stack of experts as a matrix of its own. `orthogonalized` shows the result.

    Orthogonalising a matrix whose shorter side is d costs about as much as 3d more tokens in the batch.
    The workers that shard a model share that work.

    Args:
        params: the model, its `named_parameters()`, or groups of them. A group can choose its hidden matrices
            with `"orthogonalize"`: True, False or a list of names.
        lr: how far each weight moves in a step. Start at half the rate that suits AdamW.
        weight_decay: decoupled weight decay. Start at twice AdamW's.

    Examples:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
        >>> optimizer = Muon(model, lr=1e-3)
        >>> optimizer.orthogonalized
        ['1.weight']
        >>> model(torch.tensor(3))[0].backward()
        >>> optimizer.step()

    Muon is from Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024. Mishra
    et al. published this vote as SignMuon, arXiv 2605.16311.
    """

    direction: MuonDirection

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 0.0,
        *,
        aggregate: Literal["vote", "average"] = "vote",
        group: GroupLike = None,
        momentum_bits: int = 32,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - inspect.signature(VotingOptimizer).parameters.keys():
            raise TypeError(f"Muon takes no option {min(unknown)!r}")
        params = groups_of(params)
        options |= {"betas": betas, "max_grad_norm": None, "momentum_bits": momentum_bits}
        super().__init__(
            params, MuonDirection(), lr, weight_decay, aggregate=aggregate, group=group, **options
        )
        self.direction.choose(self.param_groups, self._model)
        if not self.direction.hidden:
            warn('Muon found no hidden matrix, so this is Lion: give a group "orthogonalize": True')

    @property
    def orthogonalized(self) -> list[str]:
        """The names of the hidden matrices."""
        return list(self.direction.hidden.values())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if "_model" not in vars(self):  # the constructor chooses once it has all groups
            return
        try:
            self.direction.choose(self.param_groups[-1:], ModelWatcher(self.param_groups[-1]["params"]))
        except ValueError:
            self.param_groups.pop()
            raise
