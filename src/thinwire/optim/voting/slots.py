"""Parameters in the form that the kernels take, and a direction in those terms."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import compress, repeat
from operator import attrgetter, getitem, is_, is_not
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from thinwire._utils.memory import copy_like
from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import local, locals_of
from thinwire.errors import warn
from thinwire.kernels import Coefficients, Columns, Kernels, Slot
from thinwire.kernels.codes import first_draw
from thinwire.kernels.columns import require_dense
from thinwire.optim.base import StateFormat, check_factor, check_parameter
from thinwire.optim.signature import Signature, are_plain, dtypes_of
from thinwire.optim.voting import momentum
from thinwire.optim.voting.direction import Settings

RESIDUAL = "residual"  # in a parameter's state: what rounding took from a 16-bit weight
_16_BIT = {torch.bfloat16, torch.float16}
_grad_of = attrgetter("grad")


class Slots:
    """One step's view of an optimizer's parameters.

    Args:
        coefficients: for each parameter group.
        with_gradients: False treats every gradient as missing.
        signature: one that the parameters fit at this moment. It spares a look at each.
    """

    def __init__(
        self,
        optimizer: Any,
        direction: "FusedDirection",
        coefficients: Sequence[Coefficients],
        *,
        with_gradients: bool = True,
        signature: Signature | None = None,
    ) -> None:
        self.direction, self.step, self.state = direction, optimizer.steps, optimizer.state
        self._with_gradients, self._groups = with_gradients, list(optimizer.param_groups)
        self._coefficients, self.params = list(coefficients), parameters_of(optimizer)
        self._places: list[int] = []  # each parameter's group
        for place, group in enumerate(self._groups):
            self._places += [place] * len(group["params"])
        self._is_in_order = _are_same(self.params, self.state)
        if not self._is_in_order:  # else none is listed twice
            self.params, self._places = list(self._place_of), list(self._place_of.values())
        self._forms = signature.kernel_forms if signature and self._is_in_order else None
        self._dtypes = signature.dtypes if signature else dtypes_of(self.params)
        self._is_plain = signature.is_plain if signature else are_plain(self.params)

    @cached_property
    def _place_of(self) -> dict[Tensor, int]:
        return dict(zip(self.params, self._places, strict=True))

    def settings_of(self, param: Tensor) -> dict[str, Any]:
        settings: dict[str, Any] = self._groups[self._place_of[param]]
        return settings

    def of(self, param: Tensor) -> Slot:
        """Allocates state. For many parameters, `columns` is far quicker."""
        grad, state = param.grad if self._with_gradients else None, self.state[param]
        settings, coefficients = self._groups[place := self._place_of[param]], self._coefficients[place]
        require_dense(grad)
        if not state:
            check_parameter(param)
        exp_avg, scales = self.direction.momentum_of(param, state, settings)
        residual = None
        if param.dtype in _16_BIT and settings["compensate"] and (residual := state.get(RESIDUAL)) is None:
            residual = state[RESIDUAL] = torch.zeros_like(param, dtype=torch.int16)
        if type(param) is not Parameter:
            param = local(param)
            grad, residual = (None if tensor is None else local(tensor) for tensor in (grad, residual))
        draw = 0 if scales is None else first_draw(self.step)
        return Slot(param, grad, exp_avg, residual, coefficients, 0, scales, draw)

    def with_gradients(self) -> dict[Tensor, Slot]:
        return {param: self.of(param) for param in self.params if param.grad is not None}

    def moving(self) -> tuple[Columns, list[dict[str, Any]]]:
        """The slots of the parameters that have gradients, and their states."""
        params, grads = self.params, list(map(_grad_of, self.params))
        if not all(have := list(map(is_not, grads, repeat(None)))):
            params, grads = list(compress(params, have)), list(compress(grads, have))
        states = self._states_of(params)
        return self._columns(params, grads, states), states

    def columns(self, params: list[Tensor]) -> Columns:
        """What `of` gives for each."""
        grads = list(map(_grad_of, params)) if self._with_gradients else []
        # The kernels would refuse a sparse one too, but by then a vote has begun.
        if set(map(getattr, grads, repeat("layout"), repeat(torch.strided))) != {torch.strided}:
            for grad in grads:
                require_dense(grad)
        return self._columns(params, grads, self._states_of(params))

    def _states_of(self, params: list[Tensor]) -> list[dict[str, Any]]:
        """Looking a tensor up calls Python for its hash, and as a rule the state is in their order."""
        is_all = self._is_in_order and _are_same(params, self.params)
        return list(self.state.values() if is_all else map(self.state.__getitem__, params))

    def _columns(self, params: list[Tensor], grads: list[Any], states: list[dict[str, Any]]) -> Columns:
        names = [self.direction.momentum_names(group) for group in self._groups]
        if all(names):
            try:
                return self._gather(params, grads, states, names)
            except KeyError:  # state that is yet to be made
                pass
        return Columns.of(list(map(self.of, params)))

    def _gather(
        self, params: list[Tensor], grads: list[Any], states: list[dict[str, Any]], names: list[Any]
    ) -> Columns:
        """It runs at each step, and a GPU takes microseconds over a tensor. So its loops run in C."""
        is_all = _are_same(params, self.params)
        places = self._places if is_all else list(map(self._place_of.__getitem__, params))
        if len(set(names)) == 1:
            exp_avgs, scales = (list(map(getitem, states, repeat(name))) if name else [] for name in names[0])
        else:
            exp_avgs, scales = (
                [
                    state[name] if (name := each[place]) else None
                    for state, place in zip(states, places, strict=True)
                ]
                for each in zip(*names, strict=True)
            )
        residuals = self._residuals(params, states, places)
        if not self._is_plain:
            params, grads, exp_avgs, residuals = map(locals_of, (params, grads, exp_avgs, residuals))
        words, draws = [0] * len(params), [first_draw(self.step) if scales else 0] * len(params)
        forms = self._forms if is_all and self._is_plain else None
        return Columns(
            params, grads, exp_avgs, residuals, scales, self._coefficients, places, words, draws, forms
        )

    def _residuals(self, params: list[Tensor], states: list[dict[str, Any]], places: list[int]) -> list[Any]:
        dtypes, compensates = self._dtypes, [group["compensate"] for group in self._groups]
        if dtypes.isdisjoint(_16_BIT):
            return []
        if dtypes <= _16_BIT and all(compensates):
            return list(map(getitem, states, repeat(RESIDUAL)))
        return [
            state[RESIDUAL] if compensates[place] and param.dtype in _16_BIT else None
            for param, state, place in zip(params, states, places, strict=True)
        ]


def distinct_parameters(optimizer: Any) -> list[Tensor]:
    """Each once. If they are the keys of its state, none is listed twice, and none need be hashed."""
    params = parameters_of(optimizer)
    return params if _are_same(params, optimizer.state) else list(dict.fromkeys(params))


def _are_same(first: Collection[Tensor], second: Collection[Tensor]) -> bool:
    return first is second or (len(first) == len(second) and all(map(is_, first, second)))


class FusedDirection(StateFormat):
    """The faster hook of a direction, for kernels that move a weight and its momentum in one pass.

    Lion and Muon have it. Any other direction gets a `DirectionAdapter`, which calls its three methods.

    Attributes:
        compared: the settings that must be equal on all workers, beside `lr` and `weight_decay`.
        state_kind: optimizers of one kind load each other's state.
    """

    compared: Sequence[str]
    state_kind: str

    def check(self, settings: Settings) -> None:
        for name in ("lr", "weight_decay"):
            check_factor(name, settings[name])

    def options(self, params: list[Tensor]) -> dict[str, Any]:
        """What else must be equal on all workers."""
        return {}

    @abstractmethod
    def coefficients(self, settings: Settings, grad_scale: float) -> Coefficients: ...

    @abstractmethod
    def momentum_of(
        self, param: Tensor, state: dict[str, Any], settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        """A Slot's `exp_avg` and `scales`. It makes the direction's state at first use."""

    def momentum_names(self, settings: Settings) -> tuple[str, str | None] | None:
        """The keys of those two in the state, if `momentum_of` has nothing to do once they exist."""
        return None

    # A step, in order.

    def ballot(self, slots: Slots, param: Tensor, slot: Slot) -> Slot:
        """The slot whose signs stand for this one in the vote."""
        return slot

    def ballots(self, slots: Slots, params: list[Tensor], columns: Columns) -> Sequence[Slot]:
        """`ballot` for each."""
        if type(self).ballot is FusedDirection.ballot:
            return columns
        return [self.ballot(slots, param, slot) for param, slot in zip(params, columns, strict=True)]

    def apply(self, kernels: Kernels, slots: Sequence[Slot], levels: Tensor, top_level: int) -> None:
        kernels.apply(slots, levels, top_level)

    def finish(self, slots: Slots, moved: Callable[[], dict[Tensor, Slot]]) -> None:
        """Updates whatever state the kernels have not."""

    @abstractmethod
    def prepare_alone(self, kernels: Kernels, slots: Slots) -> tuple[bool | Tensor, Callable[[], None]]:
        """For a worker with nobody to vote with: whether the step is finite, and what takes it.

        If the flag is a tensor, the step may be taken without reading it, and does nothing if it is false.
        """

    # For `overlap()`.

    @abstractmethod
    def ballot_inputs(self, settings: Settings, grad_scale: float) -> Any:
        """All that a group's ballots depend on, beside gradients and state."""

    def gathers(self, params: list[Tensor]) -> bool:
        """Whether making a ballot may take a collective among the shards."""
        return False

    # State, beyond a step.

    def load(self, saved: dict[str, Any], param: Tensor, settings: Settings, key: Any) -> dict[str, Any]:
        """A copy of one parameter's saved state, on its device and with its strides."""
        state = self.load_own({k: v for k, v in saved.items() if k != RESIDUAL}, param, settings, key)
        if (residual := saved.get(RESIDUAL)) is None:
            return state
        momentum.check_fits(RESIDUAL, residual, param, key)
        if residual.dtype != torch.int16:
            warn(f"dropped residuals that something cast to {residual.dtype}: the weights keep only 16 bits")
            return state
        return {**state, RESIDUAL: copy_like(param, residual)}

    @abstractmethod
    def load_own(self, saved: dict[str, Any], param: Tensor, settings: Settings, key: Any) -> dict[str, Any]:
        """The same, without the residual."""

    @abstractmethod
    def for_joiner(self, slots: Slots, param: Tensor) -> Any: ...

    @abstractmethod
    def from_donor(self, slots: Slots, param: Tensor, sent: Any) -> None: ...
