"""Carries a mean between the members of a fixed group, one stage at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar

from torch import Tensor

from thinwire.comm import Group, describe_workers, first_difference, require_same_activity
from thinwire.comm.site import Site
from thinwire.errors import MismatchError
from thinwire.exchange.codec import Codec
from thinwire.exchange.mean import Mean, Report, roll_call
from thinwire.optim.voting.replica import STEP

T = TypeVar("T")

Stage = Literal["send", "relay", "land"]
"""Each does what is left of those before it. "send" never waits, nor does "relay" if there is one hop."""

SYNC = "optimizer.sync()"
# Lists among an offer's settings, in which members may differ. They then try again with the union.
OVERWRITTEN, TO_COMPARE = "the parameters that the loop has set", "what is to be compared again"
_CHANGED = "a step after changing its state"


@dataclass(frozen=True)
class Offer:
    """What a worker brings to a mean. All shards of a replica have the same report."""

    values: Tensor
    codec: Codec
    report: Report
    settings: dict[str, Any]  # what the report has the hash of
    weigh: Callable[[Sequence[Report]], list[float]]
    consensus: bool = False


class Outcome(TypedDict, total=False):
    """It is the same on all members. It is empty until the mean has landed, unless they disagree."""

    settings: list[dict[str, Any]]  # by rank, if they differ
    unions: dict[str, list[Any]]  # if the settings differ only in those lists
    state_hashes: list[int]  # by rank, if they differ
    standings: list[int]  # by rank
    mean: Tensor  # unless nobody's values counted


class DriftError(MismatchError):
    """The members' shared state differs."""


class Link:
    def __init__(self, group: Group, site: Site) -> None:
        self.group, self.site = group, site
        self._mean: Mean | None = None
        self._offer: Offer | None = None
        self._has_met = False

    def agree(self, action: Callable[[Group], T]) -> T:
        self.meet(_CHANGED)
        result = self.site.all_or_none(STEP, lambda: action(self.group))
        self._has_met = True
        return result

    def meet(self, activity: str) -> None:
        """Raises on all members, where it would hang, if any has come for something else.

        A mean in flight is received first, since its second hop would otherwise cross with what follows.
        It is not applied before its time.
        """
        if self._offer is not None:
            self.carry("land", self._offer)
        if self._has_met:  # until then the others are in `share`, which tells for itself
            roll_call(self.group, activity)

    def share(self, topic: str, value: Any) -> list[Any]:
        """Every replica's JSON `value`, while no mean is in flight."""
        return self.group.share(topic, value)

    def carry(self, stage: Stage, offer: Offer) -> Outcome:
        try:
            outcome = self._advance(self.group, stage, offer)
        except Exception:  # not Ctrl-C, after which the next call finishes the collectives that have begun
            self.release()
            raise
        if "settings" in outcome:
            raise MismatchError(first_difference(outcome["settings"]) or "workers are in different rounds")
        if hashes := outcome.get("state_hashes"):
            drifted = [rank for rank, theirs in enumerate(hashes) if theirs != hashes[0]]
            raise DriftError(
                f"the anchors or the outer state of {describe_workers(drifted)} have drifted from those of "
                "worker 0, or weights that LocalSGD does not train have. Only torch.optim.SGD, as the outer "
                "optimizer, gives the same bits on every kind of processor, and thinwire.keep_local(module) "
                "marks weights that are each worker's own. Load a checkpoint, or call step() again on all to "
                "go on from worker 0's."
            )
        return outcome

    def release(self) -> Mean | None:
        """Ends the mean, and returns it for what compression lost on this worker."""
        mean, self._mean, self._offer = self._mean, None, None
        return mean

    def join(self) -> bool:
        """Returns whether this worker had to be admitted first, and so now holds the run's state."""
        return False

    def journal(self, record: Callable[[], Any]) -> None:
        """Hears of an outer step."""

    def numbers_of(self, ranks: list[int]) -> list[int]:
        return ranks

    def outlasts(self, ranks: list[int]) -> bool:
        """Whether this worker goes on when these have caused too many skips in a row."""
        return False

    def _advance(self, group: Group, stage: Stage, offer: Offer) -> Outcome:
        """Changes no state of the worker's, and so can be repeated, also among other members."""
        if self._mean is None or self._mean.group is not group or self._offer is not offer:
            self._mean = Mean(group, offer.codec, offer.values, offer.report, is_eager=stage == "send")
            self._offer = offer
        if stage == "send" or (stage == "relay" and not self._mean.has_two_hops):
            return {}
        mean, reports = self._mean, self._mean.reports()
        if len({(r.activity, r.step, r.settings_hash, r.state_hash) for r in reports}) > 1:
            self.release()
            mean.withdraw()
            require_same_activity([report.activity for report in reports])
            if len({(report.step, report.settings_hash) for report in reports}) > 1:
                steps = {"the number of steps taken": offer.report.step}
                settings = group.share(STEP, {**steps, **offer.settings})
                unions = {
                    name: sorted(set().union(*(theirs.pop(name, ()) for theirs in settings)))
                    for name in (OVERWRITTEN, TO_COMPARE)
                }
                if any(unions.values()) and first_difference(settings) is None:
                    return {"unions": unions}
                return {"settings": settings}
            return {"state_hashes": [report.state_hash for report in reports]}
        outcome: Outcome = {"standings": [int(report.standing) for report in reports]}
        if any(weights := offer.weigh(reports)):
            mean.relay(weights, consensus=offer.consensus)
            if stage == "land":
                outcome["mean"] = mean.result()
        else:
            mean.withdraw()
        return outcome if stage == "land" else {}
