"""The other replicas, as the transaction sees them.

Only this file and `background.py` tell a fixed group from an elastic one. When replicas disagree, a fixed
group raises on all of them. In an elastic one the majority goes on, and the others heal or leave.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from thinwire._utils.hashing import hash_json
from thinwire._utils.processes import under_thinwire_run
from thinwire._utils.shards import any_sharded
from thinwire.comm import (
    Group,
    GroupLike,
    describe_workers,
    first_difference,
    require_same_activity,
    resolve_group,
)
from thinwire.comm.site import Site, replicas_of
from thinwire.elastic import DroppedError, ElasticGroup, Joinable, MemberGroup
from thinwire.errors import FaultyWorkerError, InputError, MismatchError
from thinwire.exchange import Activity
from thinwire.exchange.header import LEAST_TO_JUDGE
from thinwire.exchange.mean import roll_call
from thinwire.sync.background import Background, ElasticBackground
from thinwire.sync.channel_registry import OUT_OF_ORDER
from thinwire.sync.replica import Outcome, Proposal, Replica
from thinwire.sync.shards import ExchangeOnce, exchange_on_all_shards, round_on_all_shards

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Not a step's topic, or the heartbeats would not show that one member has come to an agreement alone.
_AGREEMENT = f"{Activity.STEP} on a new or loaded state"


class ReplicaGroup:
    """Those of a fixed group, or a replica alone. Sequences are by replica.

    Attributes:
        group: as the user gave it. In `run_agreement` and `exchange`, it is the holders of our shard.
        site: the workers that hold the other shards of this worker's replica.
    """

    needs_roll_call = True  # to learn that another member is in another call
    may_wait_in_backward = True

    def __init__(self, group: Group, site: Site) -> None:
        self.group, self.site = group, site

    @property
    def is_alone(self) -> bool:
        """Whether there is no other replica, and none can come."""
        return self.group.size == 1

    @property
    def least(self) -> int:
        """With fewer replicas, steps wait for others to join."""
        return 1

    @property
    def is_first(self) -> bool:
        """Whether this is the one worker that logs what all have seen."""
        return self.group.rank == self.site.index == 0

    def join(self, state: Joinable) -> bool:
        """Returns whether this worker had to be admitted first, and so now holds the run's state."""
        return False

    def show_progress(self, optimizer: Any) -> None:
        """For `thinwire status`."""

    def run_agreement(self, action: Callable[[Group], T]) -> T:
        """If it raises for one shard, it does for all."""
        return self.site.all_or_none(Activity.STEP, lambda: action(self.group))

    def begin_early(self, begin: Callable[[], bool]) -> bool:
        """Lets `begin` start the next exchange ahead of the step, and returns whether it did."""
        return begin()

    def exchange(self, proposal: Proposal, exchange_once: ExchangeOnce, state: Joinable) -> Outcome:
        return exchange_on_all_shards(exchange_once, self.group, self.site)

    def open_background(self) -> Background:
        """All members call it together."""
        return Background(self.group, self.site)

    @property
    def has_joiner(self) -> bool:
        """Whether one has caught up with this worker, and waits for `admit`."""
        return False

    def admit(self, state: Joinable) -> None:
        """Lets joiners in, and waits for the `least`. All call it in one step, with no exchange under way."""

    def feed(self, state: Joinable) -> None:
        """Sends joiners the `state`, and lets none in."""

    @property
    def rank(self) -> int:
        """In the exchange that is being settled."""
        return self.group.rank

    @property
    def number(self) -> int:
        """Under which the others know this worker."""
        return self.group.rank * self.site.size + self.site.index

    def journal(self, record: Any) -> None:
        """Passes what was applied on to any joiners."""

    def settle_mismatch(self, facts: list[dict[str, Any]]) -> None:
        raise MismatchError(first_difference(facts) or f"workers are in different rounds, or {OUT_OF_ORDER}")

    def settle_calls(self, activities: list[str]) -> None:
        require_same_activity(activities)

    def settle_drift(self, hashes: list[int], replica: Replica) -> None:
        replica.forget_agreement()
        drifted = [rank for rank, theirs in enumerate(hashes) if theirs != hashes[0]]
        raise MismatchError(
            f"the {replica.state_name} of {describe_workers(drifted)} have drifted from those of worker 0. "
            f"{replica.causes_of_drift} Load a checkpoint, or call step() again on every worker to go on "
            f"from the {replica.state_name} of worker 0."
        )

    def numbers_of(self, ranks: list[int]) -> list[int]:
        """What users know these replicas by."""
        return ranks

    @property
    def can_judge(self) -> bool:
        """Whether there are enough replicas to tell that one is out of line."""
        return self.group.size >= LEAST_TO_JUDGE * (self.group.shards or 1)

    def show_fault(self, fault: str | None) -> None:
        """For `thinwire status`: why this worker is left out."""

    def send_away(self, fault: str) -> None:
        """This worker's fault has lasted. In a fixed group it can only stay left out."""

    def survives_skips(self, ranks: list[int]) -> bool:
        """Whether this worker goes on when these replicas have caused too many skips in a row."""
        return False


class ElasticReplicaGroup(ReplicaGroup):
    """Each exchange is a round of the group, which every member that survives completes exactly once."""

    group: MemberGroup
    needs_roll_call = False  # the heartbeats show who is in which call
    may_wait_in_backward = False  # only inside a round would a straggler be noticed

    @property
    def is_alone(self) -> bool:
        return False

    @property
    def least(self) -> int:
        return self.group.min_replicas

    def join(self, state: Joinable) -> bool:
        return self.group.join(state)

    def show_progress(self, optimizer: Any) -> None:
        if first := next((group["params"] for group in optimizer.param_groups if group["params"]), None):
            self.group.reporter.note_progress(optimizer.steps, first[0].device)

    def run_agreement(self, action: Callable[[Group], T]) -> T:
        self.group.donor.restart_transfers()  # later steps could not be replayed on what joiners were sent
        result = self.group.across_replicas(_AGREEMENT, action)
        if not self.group.is_member:
            raise DroppedError
        return result

    def begin_early(self, begin: Callable[[], bool]) -> bool:
        if has_begun := self.group.is_member and self.group.size > self.group.shards and begin():
            self.group.reserve_for(Activity.STEP)
        return has_begun

    def exchange(self, proposal: Proposal, exchange_once: ExchangeOnce, state: Joinable) -> Outcome:
        is_step, for_joiners = proposal.activity is Activity.STEP, state if proposal.admits_joiners else None

        def run(attempt: Callable[[Group, Group], Any]) -> Any:
            def round_(everyone: Group, holders: Group) -> Any:
                if not (
                    is_step and proposal.waits_for_all(holders)
                ):  # a round may end only once all are in it
                    roll_call(everyone, proposal.activity)
                return attempt(everyone, holders)

            opening = proposal.flush_early_buckets
            return self.group.step(proposal.activity, round_, for_joiners, waits=is_step, opening=opening)

        return round_on_all_shards(exchange_once, run)

    def open_background(self) -> Background:
        return ElasticBackground(self.group, self.site)

    @property
    def has_joiner(self) -> bool:
        return bool(self.group.donor.readiness()[1])

    def admit(self, state: Joinable) -> None:
        self.group.step(Activity.STEP, lambda everyone, _: roll_call(everyone, Activity.STEP), state)

    def feed(self, state: Joinable) -> None:
        self.group.feed(state)

    @property
    def number(self) -> int:
        return self.group.own_member.number

    def settle_calls(self, activities: list[str]) -> None:
        self.settle_mismatch([{"the call that they are in": activity} for activity in activities])

    def journal(self, record: Any) -> None:
        self.group.donor.journal(record)

    def settle_mismatch(self, facts: list[dict[str, Any]]) -> None:
        if not first_difference(facts):  # nobody would leave, and all would try again for ever
            super().settle_mismatch(facts)
        pair = [facts[_majority(facts)], facts[self.rank]]
        if difference := first_difference(pair, ["the others", "this one"]):
            self.group.close(difference)
            raise MismatchError(f"this worker has left the run: {difference}")

    def settle_drift(self, hashes: list[int], replica: Replica) -> None:
        if hashes[self.rank] != hashes[_majority(hashes)]:
            name, causes = replica.state_name, replica.causes_of_drift
            logger.warning("this worker's %s have drifted, so it takes those of the others. %s", name, causes)
            self.group.step_out(f"its {name} had drifted")
            raise DroppedError

    def numbers_of(self, ranks: list[int]) -> list[int]:
        return [self.group.parties[rank * self.group.shards].number for rank in ranks]

    def show_fault(self, fault: str | None) -> None:
        self.group.reporter.note_fault(fault)

    def send_away(self, fault: str) -> None:
        self.group.close(fault)
        raise FaultyWorkerError(
            f"this worker has left the run: {fault}, and have been for a long time. Check its hardware, its "
            "data and its training loop. If they are sound, set optimizer.checks_faults = False"
        )

    def survives_skips(self, ranks: list[int]) -> bool:
        if not ranks or 2 * len(ranks) * self.group.shards > len(self.group.parties):
            return False
        if is_at_fault := self.rank in ranks:
            self.group.close("its gradients keep having an inf or NaN")
        return not is_at_fault

    @property
    def rank(self) -> int:
        return [each.id for each in self.group.parties].index(self.group.own_member.id) // self.group.shards


def find_replica_group(
    params: Sequence[Tensor], argument: GroupLike, known: ReplicaGroup | None
) -> ReplicaGroup:
    """From an optimizer's `group=`. Those that are `known` are kept for as long as they are still right."""
    if argument is None and under_thinwire_run():
        raise InputError(
            "this optimizer has no group, so under `thinwire run` it would train alone: give it "
            "group=thinwire.ElasticGroup.from_env(), or group=thinwire.SoloGroup() if that is meant"
        )
    if not any_sharded(params):
        group = resolve_group(argument, known.group if known else None, near=next(iter(params), None))
        if (group.shards or 1) > 1:
            raise ValueError("the ElasticGroup was given a mesh, but no parameter is sharded")
        site = Site()
    elif known is not None and known.site.size > 1:
        return known
    else:
        site = Site.of_tensors(params)
        group = replicas_of(params, site, argument)
        group = known.group if known and known.group.is_same(group) else group
    if isinstance(group, ElasticGroup):
        group = group.member
    if known is not None and group is known.group:
        return known
    return (ElasticReplicaGroup if isinstance(group, MemberGroup) else ReplicaGroup)(group, site)


def _majority(values: Sequence[Any]) -> int:
    """The first rank that has the most common value. In a tie, the oldest member's wins."""
    hashes = [hash_json(value) for value in values]
    return hashes.index(Counter(hashes).most_common(1)[0][0])
