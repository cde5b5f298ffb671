"""Turns Ctrl-C and SIGTERM into a request to stop, and lets all workers act on it after the same step."""

import signal
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import torch
from torch import Tensor

from thinwire._utils import system
from thinwire.comm import Group
from thinwire.elastic import ElasticGroup

_SECONDS_BETWEEN_POLLS = 2.0  # under local SGD. A request to stop may wait this long


class Request(IntEnum):
    NONE = 0
    SIGNAL = 1  # to this worker alone
    LAUNCHER = 2  # to all of its workers, which may see it a step apart


class StopSignal:
    """Within its `with` block a signal only sets `request`, and a second Ctrl-C raises KeyboardInterrupt.

    A signal that is ignored, as under nohup, stays so.

    Args:
        on_request: runs in the signal's handler.
        always: the signals to heed even if they are ignored, as SIGINT is in a shell's background job.
    """

    def __init__(self, on_request: Callable[[], None] | None = None, *, always: Collection[int] = ()) -> None:
        self.request = Request.NONE
        self._on_request, self._always, self._was_interrupted = on_request, always, False
        self._handlers_before: dict[int, Any] = {}

    def ask(self, request: Request) -> None:
        self.request = max(self.request, request)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            heeded = [
                n for n in system.STOP_SIGNALS if n in self._always or signal.getsignal(n) != signal.SIG_IGN
            ]
            self._handlers_before = {number: signal.signal(number, self._handle) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers_before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._was_interrupted:
            raise KeyboardInterrupt
        self._was_interrupted |= number == signal.SIGINT
        self.ask(Request.SIGNAL)
        if self._on_request is not None:
            self._on_request()


@dataclass(frozen=True)
class PollResult:
    """What the workers told each other at one step. The tensors have a row for each member."""

    run_stops: bool
    worker_leaves: bool  # this one. Only an elastic run goes on without it
    numbers: Tensor
    took_part: Tensor  # False for a worker that joined inside the step, whose numbers are from before that
    neighbours: set[int]  # the member numbers of the workers that this one's launcher started, if known
    members: list[int]  # the number of each row's member
    own_row: int | None


class StopPoll:
    """Gathers every worker's request beside the step's own exchange, so that it costs no round trip.

    In a fixed group any worker stops all. In an elastic one, those that were asked leave, and the run stops
    if that is all of them.

    Args:
        launcher: a number below 2**48 that the workers of one launcher share.
    """

    def __init__(self, group: Group, stop: StopSignal, launcher: int = 0) -> None:
        self._group, self._stop, self._launcher = group, stop, launcher
        self._steps_to_poll = 0

    def start(
        self, step_seconds: float, local_steps: int, numbers: Sequence[float] = ()
    ) -> Callable[[], PollResult | None]:
        """Call it before the optimizer's step, and its result after.

        Args:
            step_seconds: what this worker's last step took.
            local_steps: local SGD's interval, or 0. Its steps wait for nobody, so most of them go without a
                poll, and their result is None.
            numbers: anything else that the workers want to tell each other.
        """
        group = self._group
        is_due, self._steps_to_poll = self._steps_to_poll <= 0, self._steps_to_poll - 1
        row = [step_seconds, self._stop.request, self._launcher, self._number, *numbers]
        message = torch.tensor(row, dtype=torch.float64)
        pending = group.gather_with_step(message, is_due=is_due)
        return lambda: self._read(pending(), local_steps)

    def _read(self, rows: Tensor | None, local_steps: int) -> PollResult | None:
        if rows is None:
            return None
        group, numbers = self._group, torch.tensor(self._group.numbers)
        seconds, requests, launchers, numbers_before = rows.T[:4]
        steps = int(_SECONDS_BETWEEN_POLLS / max(seconds.max().item(), 1e-6))
        self._steps_to_poll = min(steps, local_steps) - 1
        goes, took_part = self._who_goes(requests, launchers), numbers_before == numbers
        return PollResult(
            run_stops=bool(goes.all()),
            worker_leaves=bool(goes[group.rank]),
            numbers=rows[:, 4:],
            took_part=took_part,
            neighbours=set(numbers[launchers == self._launcher].tolist()),
            members=group.numbers,
            own_row=group.rank,
        )

    @property
    def _number(self) -> int:
        return self._group.numbers[self._group.rank] if self._group.is_member else -1

    def _who_goes(self, requests: Tensor, launchers: Tensor) -> Tensor:
        """All three are by rank."""
        group, numbers = self._group, torch.tensor(self._group.numbers)
        goes = (requests != Request.NONE) | torch.isin(launchers, launchers[requests == Request.LAUNCHER])
        unit = group.shards if isinstance(group, ElasticGroup) else group.size  # which leaves as one
        goes = goes.view(-1, unit).any(1).repeat_interleave(unit)
        return torch.isin(numbers, numbers[goes])  # and so do the workers of a machine


def _spare_forked_child() -> None:
    """torchrun signals a worker's whole process group, and a loader that lost its processes ends the run."""
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopSignal):
        system.leave_process_group()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # which is how a pool ends its processes


system.after_fork(_spare_forked_child)
