"""The numbers that ride on each flight: a member's timing, what calls for a meeting, and its note."""

import statistics
import time
from collections import deque
from collections.abc import Sequence
from enum import IntFlag, auto
from typing import NamedTuple

from thinwire.sync import Outcome


class Timing(NamedTuple):
    """Each is 0 until it has been measured."""

    step: float = 0.0  # after which the flight left. At a member's own pace, its steps since the last flight
    step_seconds: float = 0.0
    seconds_a_byte: float = 0.0
    latency: float = 0.0


class Reason(IntFlag):
    """Why members that step at their own pace are to meet."""

    NONE = 0
    CALL = auto()  # they have, in a call such as a save
    JOINER = auto()
    TOO_FEW = auto()
    URGENT = auto()  # a note is
    REPAIR = auto()  # states differ, or a loop has changed its model
    WAITING = auto()  # no reason, but an objection: it is in a call, and so cannot admit a joiner


class Report(NamedTuple):
    """What a member that steps at its own pace adds at the end of its rider."""

    run_steps: float = 0  # by its own estimate
    fresh: float = 0  # its samples since the last flight
    rate: float = 0  # its samples a second, or 0 if it has paused
    samples: float = 0  # behind its move
    steps: float = 0  # likewise
    uplink: float = 0  # in bytes a second
    reasons: float = 0
    check_turn: float = -1
    check_hash: float = 0  # of the tensors that are not trained

    @staticmethod
    def of_shards(reports: Sequence["Report"]) -> "Report":
        """The replica has a move to send only if each of its shards has."""
        reasons = 0
        for report in reports:
            reasons |= int(report.reasons)
        is_checked = len({report.check_turn for report in reports}) == 1
        return reports[0]._replace(
            samples=min(report.samples for report in reports),
            reasons=reasons,
            check_turn=reports[0].check_turn if is_checked else -1,
            check_hash=sum(report.check_hash for report in reports) % 2**HASH_BITS,
        )


class Sender(NamedTuple):
    number: int
    timing: Timing
    report: Report


HASH_BITS = 48  # which a rider holds exactly
NOTE_LENGTH = 12
_PLACE = 1  # before each note: its member's number
_TIMING = len(Timing._fields)
_HAS_JOINER, _IS_URGENT, _ENTRIES = range(_TIMING, _TIMING + 3)  # where they are
_RECENT_STEPS = 9  # whose median is a step's time, so that an evaluation between two does not count
_RECENT_PROBES = 4
_SHORTEST_FLIGHT = 0.75  # of a step. So a flight is about five times as large as a measured one, at most


class Notes(NamedTuple):
    """Each member's `note`, padded with zeros, and the number under which the group knows that member."""

    numbers: list[int]
    rows: list[list[float]]


def padded(note: Sequence[float]) -> list[float]:
    if len(note) > NOTE_LENGTH:
        raise ValueError(f"a note is at most {NOTE_LENGTH} numbers, not {len(note)}")
    return [*map(float, note), *[0.0] * (NOTE_LENGTH - len(note))]


def blank_rider(step: int, shards: int) -> tuple[float, ...]:
    return (*Timing(step), 0.0, 0.0, *[0.0] * (shards * (_PLACE + NOTE_LENGTH)))


def timing_in(rider: Sequence[float]) -> Timing:
    return Timing(*rider[:_TIMING])


def tell_of_joiner(riders: Sequence[Sequence[float]]) -> bool:
    return any(rider[_HAS_JOINER] for rider in riders)


def are_urgent(riders: Sequence[Sequence[float]]) -> bool:
    return any(rider[_IS_URGENT] for rider in riders)


def entries_in(riders: Sequence[Sequence[float]]) -> list[list[float]]:
    """For each shard of each replica, its place and its note. A `Report` is shorter than those."""
    length = _PLACE + NOTE_LENGTH
    starts = range(_ENTRIES, len(riders[0]) - length + 1, length)
    return [list(rider[at : at + length]) for rider in riders for at in starts]


def with_report(
    report: Report, timing: Sequence[float], entries: Sequence[Sequence[float]]
) -> tuple[float, ...]:
    return (*timing, 0.0, 0.0, *(number for entry in entries for number in entry), *report)


def report_in(rider: Sequence[float]) -> Report:
    return Report(*rider[-len(Report._fields) :])


def samples_in(rider: Sequence[float]) -> float:
    return report_in(rider).samples


def senders_of(riders: Sequence[Sequence[float]]) -> list[Sender]:
    return [Sender(int(rider[_ENTRIES]), timing_in(rider), report_in(rider)) for rider in riders]


def disputed_turn(riders: Sequence[Sequence[float]]) -> int | None:
    """That of a check in which two members have found different hashes."""
    checks = {(report.check_turn, report.check_hash) for report in map(report_in, riders)}
    turns = sorted(int(turn) for turn, _ in checks if turn >= 0)
    return next((turn for turn in turns if turns.count(turn) > 1), None)


def reasons_in(outcome: Outcome) -> Reason:
    """Of a flight whose riders have reports."""
    if "standings" not in outcome:
        return Reason.REPAIR
    reasons = Reason.NONE if disputed_turn(outcome["riders"]) is None else Reason.REPAIR
    for rider in outcome["riders"]:
        reasons |= int(report_in(rider).reasons)
    if reasons & Reason.WAITING and not reasons & Reason.CALL:
        reasons &= ~Reason.JOINER
    return reasons & ~Reason.WAITING


def notes_in(entries: Sequence[Sequence[float]]) -> Notes:
    return Notes([int(entry[0]) for entry in entries], [list(entry[_PLACE:]) for entry in entries])


class Clock:
    """This worker's own measurements."""

    def __init__(self) -> None:
        self.seconds_a_byte = self.latency = 0.0
        self.step_seconds = 0.0
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._latencies: deque[float] = deque(maxlen=_RECENT_PROBES)
        self._last: float | None = None

    def tick(self, seconds_waited: float) -> None:
        """Once in each step. `seconds_waited` is the total so far, which is no part of a step's time."""
        now = time.monotonic() - seconds_waited
        if self._last is not None:
            self._steps.append(max(now - self._last, 0.0))
            self.step_seconds = statistics.median(self._steps)
        self._last = now

    def note_flight(self, seconds: float, nbytes: float, latency: float) -> None:
        """A short flight may have gone through in a link's burst, so it counts as most of a step."""
        if latency:
            self._latencies.append(latency)
            self.latency = min(self._latencies)  # a probe may have waited in a queue
        if seconds:  # else its result came from another member
            shortest = _SHORTEST_FLIGHT * self.step_seconds
            self.seconds_a_byte = max(seconds - self.latency, seconds / 2, shortest) / nbytes

    def timing(self, step: int) -> Timing:
        return Timing(step, self.step_seconds, self.seconds_a_byte, self.latency)
