"""A mean as the transaction sees it. What lasts from its start until it lands is a `Contribution`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from thinwire.comm import Group, first_difference
from thinwire.comm.site import Site
from thinwire.exchange import Activity, Header, Standing
from thinwire.exchange.codec import Codec
from thinwire.exchange.mean import Mean, swap_headers
from thinwire.optim.local_sgd.state.worker import COUNT
from thinwire.optim.local_sgd.streaming import riders
from thinwire.optim.local_sgd.streaming.meeting import Meeting
from thinwire.sync import Aggregate, Outcome, Proposal
from thinwire.sync.conduct import conduct_in

if TYPE_CHECKING:
    from thinwire.optim.local_sgd.replica import LocalReplica

# Lists among the settings, in which members may differ. They then try again with the union.
OVERWRITTEN, TO_COMPARE = "the parameters that the loop has set", "what is to be compared again"


@dataclass(eq=False)
class Contribution:
    """What a worker brings to a mean. It follows from the worker's state, and lasts until the mean lands.

    Its methods may run in the background, so they use nothing that the training changes meanwhile.
    """

    name: str
    codec: Codec
    settings: dict[str, Any]  # what the header has the hash of
    weigh: Callable[[Sequence[Header]], list[float]]
    consensus: bool = False
    expects_overflows: bool = False
    is_judged: bool = True  # whether faulty members are left out
    rider: tuple[float, ...] = ()
    mean: Mean | None = None  # once it has left
    flight: "Future[Outcome] | None" = None  # if that was in the background
    meeting: Meeting | None = None  # if the members may be at different steps
    # These two are set before it leaves. The header is the same on all shards of a replica.
    values: Tensor = field(init=False)
    header: Header = field(init=False)

    def prepare(self, site: Site) -> None:
        pass

    def leave(self, group: Group, **options: Any) -> Mean:
        """In the background the values follow the header at once, which saves a round trip."""
        header = replace(self.header, rider=self.rider)
        return Mean(group, self.codec, self.values, header, is_eager=bool(self.rider), **options)

    def aggregate(self, mean: Mean, headers: Sequence[Header]) -> Aggregate:
        return Aggregate(tensors=[mean.result()], details=None)

    def digest(self, result: Aggregate) -> None:
        if self.values.is_cuda:  # the training may be on another stream
            torch.cuda.current_stream(self.values.device).synchronize()


class MeanExchange(Proposal):
    """Of a contribution. It begins anew if the members have changed."""

    def __init__(self, own: Contribution, apply: Callable[[Outcome], Any] = lambda _: None) -> None:
        self._own, self._apply = own, apply
        self.name, self.expects_overflows = own.name, own.expects_overflows

    def prepare(self, site: Site) -> None:
        self._own.prepare(site)

    def waits_for_all(self, group: Group) -> bool:
        return not self._has_left_for(group)

    def send(self, group: Group) -> list[Header]:
        own = self._own
        if own.mean is None or not self._has_left_for(group):
            own.mean = own.leave(group)
        return own.mean.headers()

    def receive(self, headers: list[Header]) -> Outcome:
        mean, outcome = self._own.mean, Outcome()
        assert mean is not None
        if self._own.is_judged:
            outcome["conduct"] = conduct = conduct_in(headers)
            headers = [
                replace(header, standing=Standing.FAULTY)
                if fault and header.standing is Standing.SOUND
                else header
                for header, fault in zip(headers, conduct["faults"], strict=True)
            ]
        outcome["standings"] = [int(header.standing) for header in headers]
        if self._own.rider:
            outcome["riders"] = [list(header.rider) for header in headers]
        if any(weights := self._own.weigh(headers)):
            mean.relay(weights, consensus=self._own.consensus)
            outcome["result"] = self._own.aggregate(mean, headers)
        else:
            mean.withdraw()
        return outcome

    def digest(self, outcome: Outcome) -> None:
        if "result" in outcome:
            self._own.digest(outcome["result"])

    def apply(self, outcome: Outcome) -> Any:
        return self._apply(outcome)

    def facts(self) -> dict[str, Any]:
        return {"the number of steps taken": self._own.header.step, **self._own.settings}

    def withdraw(self) -> None:
        mean, self._own.mean = self._own.mean, None
        assert mean is not None
        mean.withdraw()

    def _has_left_for(self, group: Group) -> bool:
        return self._own.mean is not None and self._own.mean.group is group


class MeanProposal(MeanExchange):
    """The replica's `contribution`, in one call."""

    def __init__(self, replica: "LocalReplica", apply: Callable[[Outcome], Any] = lambda _: None) -> None:
        assert replica.contribution is not None
        super().__init__(replica.contribution, apply)
        self._replica = replica
        # sync() has no joiners: one would come out of its step() a step late, and find no GradScaler here.
        self.admits_joiners = COUNT in replica.worker.progress.agenda
        self.activity = Activity.STEP if self.admits_joiners else Activity.SYNC

    flight = property(
        lambda self: self._own.flight, lambda self, flight: setattr(self._own, "flight", flight)
    )

    def conclude(self, group: Group, outcome: Outcome) -> None:
        meeting = self._own.meeting
        # Those in another call, such as a save, have no step to promise.
        if meeting is not None and "calls" not in outcome and not is_ordinary(self._own, outcome):
            outcome["meeting"] = meeting.propose(group)

    def reconcile(self, facts: list[dict[str, Any]]) -> bool:
        overwritten, to_compare = (
            sorted(set().union(*(theirs.pop(name, ()) for theirs in facts)))
            for name in (OVERWRITTEN, TO_COMPARE)
        )
        if not (overwritten or to_compare) or first_difference(facts):
            return False
        self._replica.worker.overwritten, self._replica.to_compare = overwritten, to_compare
        return True

    def discard(self) -> None:
        self._replica.contribution = None


def own_standing(declared: Standing, outcome: Outcome, rank: int) -> Standing:
    """A worker hears only with the outcome that it was left out."""
    return Standing.FAULTY if outcome["standings"][rank] == Standing.FAULTY else declared


def is_ordinary(own: Contribution, outcome: Outcome) -> bool:
    """Whether each member of a fixed group can land this outcome of its flight by itself, in any step."""
    if "standings" not in outcome or own.settings[OVERWRITTEN] or own.settings[TO_COMPARE]:
        return False
    return not riders.reasons_of(riders.riders_in(outcome)) & riders.Reason.URGENT


class RollCall(Proposal):
    """A header alone, in the background's sequence of exchanges. It shows who is in which call."""

    admits_joiners = False

    def __init__(self, activity: Activity, steps: int, rider: tuple[float, ...]) -> None:
        # A snapshot of different steps could not be resumed, and would take the place of one that can.
        self._header = Header(activity, steps if activity is Activity.SAVE else 0, rider=rider)
        self.name, self.activity = str(activity), activity

    def send(self, group: Group) -> list[Header]:
        return swap_headers(group, self._header)

    def receive(self, headers: list[Header]) -> Outcome:
        return Outcome()

    def apply(self, outcome: Outcome) -> None:
        pass

    def facts(self) -> dict[str, Any]:
        return {"the step at which they save": self._header.step}
