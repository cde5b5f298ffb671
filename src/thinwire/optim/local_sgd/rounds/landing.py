"""What the result of a round does: it steps the anchors, and the weights return to them."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from thinwire.exchange import Standing
from thinwire.optim.local_sgd.rounds.fragment import Fragment, StreamedFragment
from thinwire.optim.local_sgd.rounds.proposal import TO_COMPARE, is_ordinary, own_standing
from thinwire.optim.local_sgd.rounds.weighing import History
from thinwire.optim.local_sgd.streaming import riders, stream
from thinwire.optim.local_sgd.streaming.pace import BoundedPace
from thinwire.sync import Outcome

if TYPE_CHECKING:
    from thinwire.optim.local_sgd.replica import LocalReplica


def land(replica: "LocalReplica", outcome: Outcome, *, moves_weights: bool = True) -> Any:
    """Returns the outer step, for a joiner to repeat. A flight of weights that the loop set may follow.

    Args:
        moves_weights: False leaves a streamed fragment's change to the weights for the next step.
    """
    worker, progress, own = replica.worker, replica.worker.progress, replica.contribution
    flight = progress.flight
    assert isinstance(own, Fragment) and flight is not None
    outer_step = _step_anchors(replica, own, outcome) if "result" in outcome else None
    params, standing, replica.contribution = own.flat.params, own.header.standing, None
    standing = own_standing(standing, outcome, replica.replicas.rank)
    if own.settings[TO_COMPARE]:
        worker.forget_agreement()
    is_streamed = isinstance(own, StreamedFragment)
    if own.is_reset:
        worker.sent = {}
        worker.edits.settle(params)
        for param in params:
            worker.errors.pop(param, None)
            worker.unsent.pop(param, None)
    elif standing is Standing.SOUND and own.mean is not None and not is_streamed:
        worker.keep_losses(own.flat, own.mean)
    if is_streamed and flight["is_regular"] and standing in (Standing.SOUND, Standing.ABSENT):
        worker.take_back_unsent(params if moves_weights else [])
    else:
        if is_streamed:  # so that the weights become the anchors
            worker.sent = {}
        if is_streamed and standing is not Standing.SOUND:
            worker.unsent = {param: kept for param, kept in worker.unsent.items() if param not in set(params)}
        return_to_anchors(replica, params, flight["fragment"], standing)
    if flight["is_regular"] and standing in (Standing.SOUND, Standing.ANOMALOUS):
        history = worker.histories.get(flight["fragment"], History())
        worker.histories[flight["fragment"]] = history.after(own.header.norm)
    worker.sent, progress.flight = {}, None
    if flight["is_regular"] and "riders" in outcome:
        _hear(replica, riders.riders_in(outcome), is_together=not is_ordinary(own, outcome))
    if isinstance(own, StreamedFragment) and flight["is_regular"]:
        stream.advance(worker, own, outcome, replica.clock)
    if worker.overwritten:
        progress.flight = {**flight, "params": worker.overwritten, "is_regular": False, "is_reset": True}
        worker.overwritten = []
    return outer_step


def _step_anchors(replica: "LocalReplica", own: Fragment, outcome: Outcome) -> Any:
    worker, bound = replica.worker, replica.worker.options.clip_pseudo_grad
    if isinstance(own, StreamedFragment):
        assert own.landing is not None
        stream.take_landing(worker, own)
        return own.plan["params"], own.landing.record["settings"], own.landing.record
    mean = outcome["result"]["tensors"][0].to(own.values.device)
    if (
        bound is not None
        and not own.is_reset
        and (norm := own.flat.norm(mean, replica.replicas.site)) > bound
    ):
        mean = mean * (bound / norm)
    outer_step = own.plan["params"], None if own.is_reset else worker.anchors.settings, mean
    worker.move_anchors(*outer_step)
    return outer_step


def _hear(replica: "LocalReplica", told: list[riders.Rider], *, is_together: bool) -> None:
    progress, entries = replica.worker.progress, riders.entries_of(told)
    if isinstance(pace := progress.pace, BoundedPace):
        due = progress.steps + 1 if is_together or len(told) == 1 else pace.bound
        pace.news = [*(news for news in pace.news if news[0] < due), [due, entries]]
    else:
        replica.notes = riders.notes_in(entries)


def return_to_anchors(
    replica: "LocalReplica", params: list[Tensor], fragment: int, standing: Standing
) -> None:
    worker = replica.worker
    if standing is Standing.NON_FINITE:
        worker.return_to_anchors(worker.synced)  # or the other fragments would spoil this one again
        worker.inner.forget()
        replica.buffer_backup.restore()
        worker.unsent.clear()
        worker.edits.settle(worker.synced)
        worker.is_absent |= bool(worker.overwritten)
        replica.undone |= set(range(len(worker.fragments)))
        return
    waiting = set(worker.flat_of(worker.overwritten).params)
    params = [param for param in params if param not in waiting and not worker.edits.has_jumped(param)]
    is_undone = standing in (Standing.ANOMALOUS, Standing.FAULTY)
    worker.return_to_anchors(params, keep_progress=not is_undone)
    if is_undone:
        replica.undone.add(fragment)
