"""Turns sums over a worker's shards into sums over whole tensors, with one collective for each axis."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from thinwire._utils.shards import is_sharded, local
from thinwire.comm import FixedGroup
from thinwire.errors import MismatchError
from thinwire.optim.base import Stats

Table = NDArray[np.float64]
"""A row for each parameter, whether or not it has a gradient."""


def mesh_axes(param: Tensor) -> list[FixedGroup]:
    """The groups that a DTensor is split over. Along its other axes, workers hold copies."""
    if not is_sharded(param):
        return []
    mesh, placements = param.device_mesh, param.placements  # type: ignore[attr-defined]
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"a parameter has the placements {placements}: redistribute the Partial ones first")
    if mesh.get_coordinate() is None:
        return []
    # Not is_shard(), which is False for the _StridedShard of FSDP2 on top of tensor parallelism.
    split = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    return [FixedGroup(mesh.get_group(axis), local(param)) for axis in split]


class ShardSums:
    """Adds up each parameter's sums over the groups that it is split over, which are called its axes.

    An axis that splits nothing stays silent, so replicas behind a slow link are never waited for.
    """

    def __init__(self) -> None:
        self._groups: dict[Hashable, FixedGroup] = {}
        self._rows: dict[Hashable, list[int]] = {}
        self._params: list[Tensor] = []
        self._members = 1

    def stats(self, skipped_steps: int) -> Stats:
        sent = sum(group.bytes_sent for group in self._groups.values())
        waited = math.fsum(group.seconds_waited for group in self._groups.values())
        return Stats(sent, waited, self._members, skipped_steps)

    def forget_plan(self) -> None:
        self._params = []

    def plan(
        self, params: list[Tensor], axes_of: Callable[[Tensor], Sequence[FixedGroup]], settings: int
    ) -> None:
        """Gives each parameter a row. It does nothing for the list that it saw last."""
        if list(map(id, params)) == list(map(id, self._params)):
            return
        self._params, self._rows, self._members = [], {}, 1
        for row, param in enumerate(params):
            groups = {_members_of(group): group for group in axes_of(param) if group.size > 1}
            self._members = max(self._members, math.prod(group.size for group in groups.values()))
            for key, group in groups.items():
                self._groups.setdefault(key, group)
                self._rows.setdefault(key, []).append(row)
        self._require_same_plan(settings)
        self._params = params

    def _require_same_plan(self, settings: int) -> None:
        """Gloo aborts the process when messages of unequal length meet, so lengths are compared first."""
        problem = None
        for key, rows in self._rows.items():
            reports = self._groups[key].share("the optimizer's first step", [len(rows), settings, problem])
            counts, lengths, problems = zip(*reports, strict=True)
            problem = next(filter(None, problems), None)  # carried along, so that every worker raises
            if len(set(counts)) > 1:
                problem = f"they have {list(counts)} split parameters"
            elif len(set(lengths)) > 1:
                problem = "they have other parameter groups"
        if problem:
            raise MismatchError(
                f"the holders of a model's shards must give the optimizer the same list, but {problem}. "
                "Pass empty shards too."
            )

    def add_up(self, table: Table, settings: dict[str, float], non_finite: bool) -> bool:
        """Sums each row in place, over its own axes. Returns whether any worker said `non_finite`."""
        # The maximum of x and of -x tells every worker the range of each setting.
        values = np.array(list(settings.values()))
        header = np.concatenate([values, -values, [non_finite]])
        for key, rows in self._rows.items():
            message = torch.from_numpy(np.concatenate([header, table[rows].ravel()]))
            # An all-reduce in one hop. For a few kilobytes, a ring's 2 * (size - 1) hops are the whole cost.
            messages = self._groups[key].all_gather(message)().cpu().numpy()
            header = messages[:, : len(header)].max(axis=0)
            table[rows] = messages[:, len(header) :].sum(axis=0).reshape(len(rows), -1)
        for name, highest, lowest in zip(settings, header, -header[len(values) :], strict=False):
            if lowest < highest:
                raise MismatchError(
                    f"the holders of a model's shards differ in {name}, from {lowest:g} to {highest:g}"
                )
        return bool(header[-1])


def _members_of(group: FixedGroup) -> Hashable:
    """Meshes that were built apart have their own groups for one set of workers, and one will do."""
    if isinstance(group.process_group, dist.ProcessGroup):
        return frozenset(dist.get_process_group_ranks(group.process_group))
    return id(group.process_group)
