"""For optimizers that communicate: who their workers are, and who stays when elastic ones disagree."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from thinwire._utils.hashing import hash_json
from thinwire.comm import Group, GroupLike, SoloGroup, first_difference, resolve_group
from thinwire.comm.shards import is_sharded
from thinwire.comm.site import Site, replicas_of
from thinwire.elastic import ElasticGroup
from thinwire.errors import MismatchError

OptimizerT = TypeVar("OptimizerT", bound=Optimizer)


class Workers(Protocol):
    @property
    def group(self) -> Group:
        """Those who hold the same parts of the parameters as this worker."""

    @property
    def site(self) -> Site:
        """Those who hold the other shards of its replica."""


class SyncedElsewhere(SoloGroup):
    """For a Lion whose replicas DDP, FSDP or local SGD keep equal. It steps alone, but all save together."""


def find_workers(params: Sequence[Tensor], argument: GroupLike, known: Workers | None) -> tuple[Group, Site]:
    """From an optimizer's `group=`. The group that is `known` is kept for as long as it is still right."""
    if not any(map(is_sharded, params)):
        group = resolve_group(argument, known.group if known else None, near=next(iter(params), None))
        if (group.shards or 1) > 1:
            raise ValueError("the ElasticGroup was given a mesh, but no parameter is sharded")
        return group, Site()
    if known is not None and known.site.size > 1:
        return known.group, known.site
    site = Site.of_tensors(params)
    group = replicas_of(params, site, argument)
    return known.group if known and known.group.is_same(group) else group, site


def assemble(workers: Workers, group: Group | None, meet: Callable[[], None]) -> Group:
    """Returns `group`, by default that of all shards and replicas. If it is that one, they `meet` first."""
    everyone = workers.group
    if workers.site.size > 1 and everyone.shards is None:
        everyone = resolve_group(None)
        if group is None and everyone.size != workers.site.size * workers.group.size:
            raise ValueError("pass as group= the workers of all shards and replicas of this optimizer")
    if group is None or group.is_same(everyone):
        meet()
    return group or everyone


def deep_copy(optimizer: OptimizerT, group: GroupLike, memo: dict[int, Any]) -> OptimizerT:
    memo[id(group)] = group  # a process group can only be shared
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    twin.__setstate__(copy.deepcopy(optimizer.__getstate__(), memo))
    return twin


class Majority:
    """The replicas of an elastic group, which go on without those that differ. Sequences are by replica."""

    def __init__(self, group: ElasticGroup) -> None:
        self._group = group

    def numbers_of(self, ranks: Sequence[int]) -> list[int]:
        return [self._group.members[rank * self._group.shards].number for rank in ranks]

    def has_drifted(self, hashes: Sequence[int] | None) -> bool:
        return hashes is not None and hashes[self._rank] != hashes[_prevailing(hashes)]

    def leave_if_different(self, facts: Sequence[Mapping[str, Any]] | None) -> None:
        if facts:
            pair = [facts[_prevailing(facts)], facts[self._rank]]
            if difference := first_difference(pair, ["the others", "this one"]):
                self._group.close(difference)
                raise MismatchError(f"this worker has left the run: {difference}")

    def outlasts(self, non_finite: Sequence[int]) -> bool:
        """Whether this worker goes on when the members with these numbers keep causing skips."""
        if not non_finite or 2 * len(non_finite) * self._group.shards > self._group.size:
            return False
        [own] = self.numbers_of([self._rank])
        if own in non_finite:
            self._group.close("its gradients keep having an inf or NaN")
        return own not in non_finite

    @property
    def _rank(self) -> int:
        return self._group.rank // self._group.shards


def _prevailing(values: Sequence[Any]) -> int:
    """The first rank that has the most common value. In a tie, the oldest member's wins."""
    hashes = [hash_json(value) for value in values]
    return hashes.index(Counter(hashes).most_common(1)[0][0])
