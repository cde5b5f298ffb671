"""Checks that the holders of a sharded model's parts are in the same call, before FSDP's collectives start.

A backend aborts the process, or hangs, when collectives of different sizes meet. This one has the same size
wherever it comes from, so a worker that saves while another trains gets an error.
"""

from collections.abc import Iterable
from typing import Any

from thinwire.comm.groups import FixedGroup
from thinwire.comm.shards import is_sharded, local
from thinwire.errors import MismatchError

_TOPIC = "a call on a sharded model"


class MeshWorkers:
    """The workers on the widest mesh of `tensors`. They talk axis by axis: a new group would need them all.

    Attributes:
        size: how many they are, which is 1 if no tensor is sharded.
    """

    def __init__(self, tensors: Iterable[Any]) -> None:
        widest = max(filter(is_sharded, tensors), key=lambda t: t.device_mesh.size(), default=None)
        groups = [] if widest is None else widest.device_mesh.get_all_groups()
        self.axes = [FixedGroup(group, local(widest)) for group in groups if group.size() > 1]
        self.size = 1 if widest is None else widest.device_mesh.size()

    def require_same_call(self, activity: str) -> None:
        """Raises on all of them unless all have come for `activity`."""
        activities = [activity]
        for axis in self.axes:
            activities = sorted({each for theirs in axis.share(_TOPIC, activities) for each in theirs})
        if others := [each for each in activities if each != activity]:
            raise MismatchError(
                f"this worker is in {activity} while another is in {others[0]}. All workers of a sharded "
                "model must make the same calls in the same order: is a call inside `if rank == 0`?"
            )
