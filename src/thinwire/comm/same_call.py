"""Checks that the holders of a sharded model's parts are in the same call, before FSDP's collectives start.

A backend aborts the process, or hangs, when collectives of different sizes meet. This one has the same size
wherever it comes from, so a worker that saves while another trains gets an error.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from thinwire._utils.shards import REPLICA, is_sharded, local
from thinwire.comm.groups import FixedGroup
from thinwire.errors import MismatchError

FORWARD = "a forward pass"
CHECKS_CALLS = "_thinwire_checks_calls"  # is set on a module whose forward pass begins with the check
_TOPIC = "a call on a sharded model"


class MeshWorkers:
    """The workers on the widest mesh of `tensors`. They talk axis by axis: a new group would need them all.

    Attributes:
        axes: a group for each axis that has several workers.
        size: how many they are, which is 1 if no tensor is sharded.
    """

    def __init__(self, tensors: Iterable[Any]) -> None:
        self.axes: list[FixedGroup] = []
        self._replicas: FixedGroup | None = None
        widest = max(filter(is_sharded, tensors), key=lambda tensor: tensor.device_mesh.size(), default=None)
        if widest is not None:
            mesh = widest.device_mesh
            groups = [FixedGroup(group, local(widest)) for group in mesh.get_all_groups()]
            self.axes = [group for group in groups if group.size > 1]
            self._replicas = dict(zip(mesh.mesh_dim_names or (), groups, strict=False)).get(REPLICA)
        self.size = math.prod(axis.size for axis in self.axes)

    def require_same_call(self, activity: str, *, with_replicas: bool = True) -> None:
        """Raises on all of them unless all have come for `activity`.

        Args:
            with_replicas: False for a call that one replica may make alone, such as an evaluation.
        """
        calls = {activity: with_replicas}
        for axis in sorted(self.axes, key=lambda axis: axis is self._replicas):
            if axis is not self._replicas or all(calls.values()):
                shared = [pair for theirs in axis.share(_TOPIC, calls) for pair in theirs.items()]
                calls = dict(sorted(shared, reverse=True))
        if others := calls.keys() - {activity}:
            raise MismatchError(
                f"this worker is in {activity} while another is in {min(others)}. All workers of a sharded "
                "model must make the same calls in the same order: is a call inside `if rank == 0`?"
            )


def check_bare_fsdp(modules: Iterable[nn.Module]) -> None:
    """Adds the check to a model from torch's own `fully_shard`. `modules` has the outer ones first."""
    # By name, since importing FSDP is slow.
    units = (each for each in modules if any(kind.__name__ == "FSDPModule" for kind in type(each).__mro__))
    if (root := next(units, None)) is None or hasattr(root, CHECKS_CALLS):
        return
    workers, count = MeshWorkers(root.parameters()), sum(map(is_sharded, root.parameters()))
    # Of several axes, any might be one of replicas that run alone.
    if sum(axis is not workers._replicas for axis in workers.axes) != 1:
        return

    def check(module: nn.Module, _: Any) -> None:
        """Not if the weights may be gathered already, when a worker can run alone."""
        if sum(map(is_sharded, module.parameters())) >= (1 if torch.is_grad_enabled() else count):
            workers.require_same_call(FORWARD, with_replicas=False)

    root.register_forward_pre_hook(torch._disable_dynamo(check), prepend=True)
    setattr(root, CHECKS_CALLS, True)
