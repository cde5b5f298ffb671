"""When a sharded model's weights are gathered and freed, and when its gradients are reduced."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils.optimizers import parameters_of
from thinwire._utils.step_hooks import call_before_steps
from thinwire.comm.same_call import CHECKS_CALLS, FORWARD, MeshWorkers
from thinwire.errors import MismatchError, ThinwireError
from thinwire.sharding.held_back import GradientMarks
from thinwire.sharding.mesh import all_reduce, device_of, differing
from thinwire.sharding.offload import require_safe_scaler, wait_for_uploads
from thinwire.sharding.scalars import ScalarParameter
from thinwire.sharding.unit import Unit, was_replaced

# The first training passes ask before each block whether all ranks are at it, so a hang becomes an error.
# That is a round trip a block, so later passes compare only a hash of the route, at the end of backward.
CAREFUL_PASSES = 4
ROUTE_MODULUS = 1_000_003  # sums of its squares are exact in float64


class GatherSchedule:
    """The hooks on the outermost module that make the three stages differ.

    Attributes:
        accumulating: more backward passes will follow before the optimizer's step.
    """

    def __init__(
        self, root: Unit, blocks: list[Unit], scalars: list[ScalarParameter], mesh: DeviceMesh, stage: int
    ) -> None:
        self.root, self.units, self.scalars = root, [root, *blocks], scalars
        self.mesh, self.stage = mesh, stage
        self.accumulating = False
        self._uploads = mesh.device_type != "cpu" and any(unit.offload for unit in self.units)
        self._workers = MeshWorkers(param for unit in self.units for param in unit.parameters())
        self._training = False  # from a forward pass with gradients to the last backward pass of its step
        self._generating = self._tracing = self._unreduced = self._shows_shards = False
        self._marks: GradientMarks | None = None
        self._passes = self._route = 0
        self._checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        for unit in self.units:
            unit.postponed = stage == 1
            unit.hook_backward(self._before_backward, self._end_backward)
        call_before_steps(self._before_step)  # optimizers come later, and are not ours
        self._hooks = [
            root.module.register_forward_pre_hook(self._require_same_call, prepend=True),
            root.module.register_forward_pre_hook(self._before_forward),
            root.module.register_forward_hook(self._after_forward),
            root.module.register_state_dict_pre_hook(self._hide_scalars),  # as FSDP does with its own
            root.module.register_load_state_dict_pre_hook(self._hide_scalars),
        ]
        vars(root.module).update({"zero_grad": self._zero_grad, CHECKS_CALLS: True})
        for index, block in enumerate(blocks, 1):
            self._hooks.append(
                block.module.register_forward_pre_hook(partial(self._enter, index), prepend=True)
            )

    def detach(self) -> None:
        """Leaves the units to the schedule of a module around them."""
        for hook in self._hooks:
            hook.remove()

    def set_accumulating(self, accumulating: bool) -> None:
        self.accumulating, model = accumulating, self.root.module
        if self.stage == 1:
            model.set_requires_gradient_sync(not accumulating)
        elif self.mesh.ndim > 1:
            model.set_requires_all_reduce(not accumulating)
        if self.stage < 3:
            model.set_reshard_after_backward(not accumulating)

    def cover_generate(self) -> None:
        """`generate` may run an encoder or an inner model without passing through the outermost forward."""
        from torch.distributed.fsdp import register_fsdp_forward_method

        model = self.root.module
        register_fsdp_forward_method(model, "generate")
        inner = model.generate

        @wraps(inner)
        def generate(*args: Any, **kwargs: Any) -> Any:
            self._workers.require_same_call("generate()", with_replicas=False)
            self._generating = True
            try:
                self._gather()
                with torch.no_grad():
                    return inner(*args, **kwargs)
            finally:
                self._generating = False
                self._end_uploads()
                if not self._training:
                    self._free()

        model.generate = generate

    def gathered_parameters(self) -> set[nn.Parameter]:
        gathered = {param for unit in self.units for param in unit.gathered_parameters()}
        return gathered.union(scalar.plain for scalar in self.scalars)

    def _shards(self) -> list[nn.Parameter]:
        return [p for unit in self.units for p in unit.parameters()] + [s.param for s in self.scalars]

    def _zero_grad(self, set_to_none: bool = True) -> None:
        """The model's own would miss the shards of a unit that is gathered, as one is before backward."""
        type(self.root.module).zero_grad(self.root.module, set_to_none)
        for param in self._shards():
            if param.grad is not None:
                param.grad = None if set_to_none else param.grad.zero_()

    def _discard_cleared(self) -> None:
        """Drops the held-back gradients of the parameters that `zero_grad` has cleared meanwhile."""
        if self._marks is None:
            return
        cleared, self._marks = self._marks.take_cleared(), None
        for unit in self.units if cleared else ():
            unit.discard(cleared)
        for scalar in self.scalars:
            if scalar.param in cleared:
                scalar.plain.grad = None
        if cleared.issuperset(param for param in self._shards() if param.requires_grad):
            self._unreduced = False

    def _before_backward(self) -> None:
        self._discard_cleared()
        self._show_gathered()  # for a recomputed forward pass, if another backward pass has ended meanwhile

    def _show_gathered(self) -> None:
        for unit in self.units if self._shows_shards else ():
            unit.show(shards=False)
        self._shows_shards = False
        for scalar in self.scalars:
            scalar.show_plain()

    def _hide_scalars(self, *_: Any) -> None:
        for scalar in self.scalars:
            scalar.hide_plain()

    def _gather(self) -> None:
        self._show_gathered()
        if self.stage == 1:
            for unit in self.units:
                unit.module.unshard()

    def _free(self) -> None:
        self._training = False
        for unit in self.units:
            unit.module.reshard()
        self._hide_scalars()

    def _end_uploads(self) -> None:
        """Before a pass returns to the loop, which may then step, load or call `train()`."""
        if self._uploads and not self._generating:
            wait_for_uploads(device_of(self.mesh))

    def _require_same_call(self, *_: Any) -> None:
        """Comes before FSDP's own hook, whose all-gather would abort a worker that is in a save."""
        if not self._generating and (self.stage == 3 or not self._training):  # weights will be gathered
            begins_step = torch.is_grad_enabled() and not self._training
            self._workers.require_same_call(FORWARD, with_replicas=begins_step)

    def _before_forward(self, *_: Any) -> None:
        self._training |= torch.is_grad_enabled()
        self._tracing = torch.is_grad_enabled() and self.stage > 1 and len(self.units) > 1
        self._gather()

    def _enter(self, index: int, *_: Any) -> None:
        if not self._tracing:
            return
        self._route = (31 * self._route + index) % ROUTE_MODULUS
        if self._passes < CAREFUL_PASSES and differing([index], self.mesh)[0]:
            raise self._different_routes()

    def _after_forward(self, *_: Any) -> None:
        self._enter(0)
        self._passes += self._tracing
        self._tracing = False
        self._end_uploads()
        # FSDP keeps weights for a backward pass even if none will come, and would then miss the next update.
        if not (self._training or self._generating):
            self._free()

    def _end_backward(self, reduce_waiting_units: Callable[[], None]) -> None:
        for unit in self.units:
            unit.postponed = False
        reduce_waiting_units()
        self._end_uploads()
        for unit in self.units:
            unit.postponed = self.stage == 1
        self._unreduced = self.accumulating
        if self.accumulating:
            self._marks = GradientMarks(self._shards(), self.mesh)
            self._shows_shards = True  # to the `zero_grad` of any module, also of a wrapper
            for unit in self.units:
                unit.show(shards=True)
            self._hide_scalars()
        else:
            self._free()
            self._sum_usage_and_scalars()

    def _sum_usage_and_scalars(self) -> None:
        """One small sum that averages the scalars' gradients, and finds the parameters that no rank used."""
        params = [param for unit in self.units for param in unit.parameters()]
        unused = set().union(*(unit.take_unused() for unit in self.units))
        route, self._route, ranks = self._route, 0, self.mesh.size()
        facts = [route, route**2, *(param not in unused for param in params)]
        facts += [scalar.plain.grad is not None for scalar in self.scalars]
        message = torch.tensor(
            facts + [0] * len(self.scalars), dtype=torch.float64, device=device_of(self.mesh)
        )
        gradients = message[len(facts) :]
        for slot, scalar in zip(gradients, self.scalars, strict=True):
            if scalar.plain.grad is not None:
                slot.copy_(scalar.plain.grad)
                scalar.plain.grad = None
        route_sum, square_sum, *users = all_reduce(message, self.mesh)[: len(facts)].tolist()
        if (route_sum, square_sum) != (ranks * route, ranks * route**2):
            raise self._different_routes()
        for param, count in zip(params, users, strict=False):
            if not count:
                param.grad = None
        for scalar, count, total in zip(self.scalars, users[len(params) :], gradients, strict=True):
            if count:
                scalar.add_gradient(total / ranks)

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._checked:
            self._require_shards(optimizer)
            self._checked.add(optimizer)
        if set(self._shards()).isdisjoint(parameters_of(optimizer)):
            return
        if self._uploads:
            require_safe_scaler()
        self._workers.require_same_call("optimizer.step()", with_replicas=False)
        self._discard_cleared()
        if self._unreduced:
            self._marks = GradientMarks(self._shards(), self.mesh)
            raise ThinwireError(
                "the gradients are not reduced yet: run a step's last backward outside accumulating()"
            )
        if self._training:
            self._free()  # a forward pass had no backward, and the weights it gathered are about to be stale

    def _require_shards(self, optimizer: torch.optim.Optimizer) -> None:
        """Only shards get gradients, so an optimizer with anything else would silently leave it untrained."""
        params = [param for param in parameters_of(optimizer) if param.requires_grad]
        if any(was_replaced(param) and param.grad is None for param in params):
            raise ThinwireError(
                "the optimizer holds parameters from before the model was sharded, which get no gradients: "
                "build it after sharding"
            )
        if not self.gathered_parameters().isdisjoint(params):
            raise ThinwireError(
                "the optimizer holds gathered weights, which a forward pass with no backward had left in the "
                "model: build it before that pass, or run the pass under torch.no_grad()"
            )

    def _different_routes(self) -> MismatchError:
        return MismatchError(
            f"ranks ran different blocks, but at stage {self.stage} they gather and reduce each together. "
            "Leave the modules that only some ranks run out of blocks=, or use stage=1"
        )
