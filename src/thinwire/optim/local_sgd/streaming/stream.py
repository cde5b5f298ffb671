"""The tasks of a step under `bits`, where members count the same steps. Else see `unequal/`.

A fragment is always in flight. With a number for `bits` it lands after as many steps as its bytes take.
Under "auto" it lands in the first step after it has arrived, which need not be the same on all members. So
what they must do together waits for a `Meeting`, or if it is in no hurry for `BoundedPace.bound`.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from thinwire._utils.shards import largest_part, local
from thinwire.optim.local_sgd.rounds.fragment import StreamedFragment
from thinwire.optim.local_sgd.state.worker import COUNT, LocalWorker
from thinwire.optim.local_sgd.streaming import riders
from thinwire.optim.local_sgd.streaming.pace import FIRST_FRAGMENTS, BoundedPace, Pace
from thinwire.optim.local_sgd.unequal.pace import UnequalPace
from thinwire.sync import Outcome, ReplicaGroup

if TYPE_CHECKING:
    from thinwire.optim.local_sgd.rounds.proposal import Contribution

STREAM = ["stream"]  # the task that asks `next_tasks`
FLIGHTS_BETWEEN_CHECKS = 16  # of the tensors that are not trained
_SHARE_AHEAD, _MOST_STEPS_AHEAD = 2 / 3, 10  # the first is of the steps between a fragment's turns


def begin(worker: LocalWorker, replicas: ReplicaGroup, *, is_in_step: bool) -> None:
    """Once the workers have agreed. With a number for `bits`, they go on from where they were."""
    progress, members = worker.progress, replicas.group.size // (replicas.group.shards or 1)
    if worker.options.is_auto or "due" not in (progress.flight or {}):
        drop_flight(worker)
    if not is_in_step:
        progress.pace = UnequalPace(members, min(FIRST_FRAGMENTS, len(worker.synced)))
    elif worker.options.is_auto:
        progress.pace = BoundedPace.following_the_link(_sizes(worker.synced), members, progress.steps)
    else:
        before = progress.pace or Pace(members)
        progress.pace = Pace(members, before.fragments, turn=before.turn, flights=before.flights)
        progress.pace.fit(_sizes(worker.synced), _budget(worker))
    worker.split()


def drop_flight(worker: LocalWorker) -> None:
    """Nothing is lost: until it lands, a flight has changed nothing."""
    progress = worker.progress
    if progress.flight is not None:
        progress.flight, progress.stale, worker.sent = None, list(range(len(worker.fragments))), {}
    if ["average"] not in progress.agenda:
        progress.agenda = [STREAM, COUNT] if COUNT in progress.agenda else []


def next_tasks(worker: LocalWorker, own: "Contribution | None", *, has_arrived: bool) -> list[list[Any]]:
    """What this step has yet to do. After each of these it asks again."""
    progress, step = worker.progress, worker.progress.steps + 1
    assert progress.pace is not None
    if progress.flight is None:
        return [["take", progress.pace.turn % len(worker.fragments), step, True], ["send"]]
    if step >= progress.flight.get("due", 0) or (has_arrived and step > progress.flight["step"]):
        return [["land"]]
    return [["send"]] if own is None or own.flight is None else []


def plan_flight(worker: LocalWorker, fragment: int, step: int, *, is_regular: bool) -> dict[str, Any]:
    """What it has beside the keys of any other flight."""
    pace, is_auto = worker.progress.pace, worker.options.is_auto
    assert pace is not None
    steps = (
        pace.flight_steps if is_auto else pace.steps_for(_sizes(worker.fragments[fragment]), _budget(worker))
    )
    plan = pace.plan_flight(steps * len(worker.fragments), is_timed=is_auto and is_regular)
    return {**plan, "due": pace.bound if isinstance(pace, BoundedPace) else step + steps}


def steps_ahead(interval: int) -> int:
    """A flight takes the weights as momentum is about to leave them, so the others hear of that in time."""
    return min(round(_SHARE_AHEAD * interval), _MOST_STEPS_AHEAD)


def take_landing(worker: LocalWorker, own: StreamedFragment) -> None:
    landing, params = own.landing, own.flat.params
    assert landing is not None
    worker.anchors.settings = landing.record["settings"]
    parts = zip(params, landing.anchors, landing.velocities, landing.errors, landing.unsent, strict=True)
    for param, anchor, velocity, error, change in parts:
        worker.unsent.pop(param, None)
        take_step(worker, param, anchor, velocity, error, None if param in own.skipped else change)


def take_step(
    worker: LocalWorker,
    param: Tensor,
    anchor: Tensor,
    velocity: Tensor | None,
    error: Tensor | None,
    change: Tensor | None,
) -> None:
    """The weights get their `change` with `take_back_unsent`."""
    if param not in worker.anchors.of or local(worker.anchors.of[param]).shape != anchor.shape:
        return  # it was removed or resized meanwhile
    worker.anchors.take_step(param, anchor, velocity)
    worker.errors.pop(param, None)
    if error is not None:
        worker.errors[param] = error
    if change is not None:
        worker.unsent[param] = worker.unsent[param] + change if param in worker.unsent else change


def advance(worker: LocalWorker, own: StreamedFragment, outcome: Outcome, clock: riders.Clock) -> None:
    """After a regular flight has landed."""
    pace, sizes, members = worker.progress.pace, _sizes(worker.synced), len(outcome["standings"])
    assert pace is not None
    clock.note_flight(own.seconds, pace.bytes_for(own.sizes), own.latency)
    pace.pass_turn(len(worker.fragments))
    has_changed, pace.members = members != pace.members, members
    if isinstance(pace, BoundedPace):
        pace.follow(sizes, [rider.timing for rider in riders.riders_in(outcome)])
    elif has_changed and not worker.options.is_auto:
        pace.fit(sizes, _budget(worker))
    if worker.fragment_count != len(worker.fragments):
        worker.split()


def _sizes(params: list[Any]) -> list[int]:
    return list(map(largest_part, params))


def _budget(worker: LocalWorker) -> float:
    """In bytes a step."""
    return float(worker.options.bits or 0) * max(sum(_sizes(worker.synced)), 1) / 8
