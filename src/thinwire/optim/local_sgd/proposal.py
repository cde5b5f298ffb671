"""A mean as the transaction sees it. It may take several steps, so it is exchanged one stage at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from thinwire.comm import Group, first_difference
from thinwire.exchange import Activity, Header
from thinwire.exchange.codec import Codec
from thinwire.exchange.mean import Mean
from thinwire.optim.local_sgd.worker import COUNT
from thinwire.sync import Aggregate, Outcome, Proposal

if TYPE_CHECKING:
    from thinwire.optim.local_sgd.replica import LocalReplica

Stage = Literal["send", "relay", "land"]
"""Each does what is left of those before it. "send" never waits, nor does "relay" if there is one hop."""

# Lists among the settings, in which members may differ. They then try again with the union.
OVERWRITTEN, TO_COMPARE = "the parameters that the loop has set", "what is to be compared again"


@dataclass
class Contribution:
    """What a worker brings to a mean. It follows from the worker's state, and lasts until the mean lands."""

    name: str
    values: Tensor
    codec: Codec
    header: Header  # the same on all shards of a replica
    settings: dict[str, Any]  # what the header has the hash of
    weigh: Callable[[Sequence[Header]], list[float]]
    consensus: bool = False
    expects_overflows: bool = False
    mean: Mean | None = None  # once it has left


class MeanProposal(Proposal):
    """One stage of the replica's `contribution`. It begins anew if the members have changed."""

    def __init__(self, replica: "LocalReplica", stage: Stage, apply: Callable[[Outcome], Any]) -> None:
        assert replica.contribution is not None
        self._replica, self._own, self._stage, self._apply = replica, replica.contribution, stage, apply
        self.name, self.expects_overflows = self._own.name, self._own.expects_overflows
        # sync() has no joiners: one would come out of its step() a step late, and find no GradScaler here.
        self.admits_joiners = COUNT in replica.worker.progress.agenda
        self.activity = Activity.STEP if self.admits_joiners else Activity.SYNC

    def waits_for_all(self, group: Group) -> bool:
        return self._stage == "land" and not self._has_left_for(group)

    def send(self, group: Group) -> list[Header] | None:
        own = self._own
        if own.mean is None or not self._has_left_for(group):
            own.mean = Mean(group, own.codec, own.values, own.header, is_eager=self._stage == "send")
        if self._stage == "send" or (self._stage == "relay" and not own.mean.has_two_hops):
            return None
        return own.mean.headers()

    def receive(self, headers: list[Header]) -> Outcome:
        mean, outcome = self._own.mean, Outcome(standings=[int(header.standing) for header in headers])
        assert mean is not None
        if any(weights := self._own.weigh(headers)):
            mean.relay(weights, consensus=self._own.consensus)
            if self._stage == "land":
                outcome["result"] = Aggregate(tensors=[mean.result()], details=None)
        else:
            mean.withdraw()
        return outcome if self._stage == "land" else Outcome()

    def apply(self, outcome: Outcome) -> Any:
        return self._apply(outcome)

    def facts(self) -> dict[str, Any]:
        return {"the number of steps taken": self._own.header.step, **self._own.settings}

    def reconcile(self, facts: list[dict[str, Any]]) -> bool:
        overwritten, to_compare = (
            sorted(set().union(*(theirs.pop(name, ()) for theirs in facts)))
            for name in (OVERWRITTEN, TO_COMPARE)
        )
        if not (overwritten or to_compare) or first_difference(facts):
            return False
        self._replica.worker.overwritten, self._replica.to_compare = overwritten, to_compare
        return True

    def withdraw(self) -> None:
        mean, self._own.mean = self._own.mean, None
        assert mean is not None
        mean.withdraw()

    def discard(self) -> None:
        self._replica.contribution = None

    def _has_left_for(self, group: Group) -> bool:
        return self._own.mean is not None and self._own.mean.group is group
