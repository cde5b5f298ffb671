"""The numbers that ride on each flight: a member's timing, what calls for a meeting, and its note."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Iterable, Sequence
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
    """Why the members are to meet. Those that step together give only `JOINER` and `URGENT`."""

    NONE = 0
    CALL = auto()  # they have, in a call such as a save
    JOINER = auto()
    TOO_FEW = auto()
    URGENT = auto()  # a note is
    REPAIR = auto()  # states differ, or a loop has changed its model
    WAITING = auto()  # no reason, but an objection: it is in a call, and so cannot admit a joiner


class Report(NamedTuple):
    """All but `reasons` is only of members that step at their own pace."""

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
        is_checked = len({report.check_turn for report in reports}) == 1
        return reports[0]._replace(
            samples=min(report.samples for report in reports),
            reasons=_union(reports),
            check_turn=reports[0].check_turn if is_checked else -1,
            check_hash=sum(report.check_hash for report in reports) % 2**HASH_BITS,
        )


class Rider(NamedTuple):
    """One replica's. A header carries its fields one after another, as numbers.

    Attributes:
        entries: for each shard, its member's number and then its note.
    """

    timing: Timing
    report: Report
    entries: Sequence[Sequence[float]]

    @property
    def number(self) -> int:
        """Of its first shard."""
        return int(self.entries[0][0])

    def encode(self) -> tuple[float, ...]:
        return tuple(map(float, itertools.chain(self.timing, self.report, *self.entries)))

    @classmethod
    def decode(cls, numbers: Sequence[float]) -> "Rider":
        entries = [list(numbers[at : at + _ENTRY]) for at in range(_ENTRIES_AT, len(numbers), _ENTRY)]
        return cls(Timing(*numbers[:_REPORT_AT]), Report(*numbers[_REPORT_AT:_ENTRIES_AT]), entries)


HASH_BITS = 48  # which a rider holds exactly
NOTE_LENGTH = 12
_ENTRY = 1 + NOTE_LENGTH
_REPORT_AT = len(Timing._fields)
_ENTRIES_AT = _REPORT_AT + len(Report._fields)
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
    return Rider(Timing(step), Report(), [[0.0] * _ENTRY] * shards).encode()


def riders_in(outcome: Outcome) -> list[Rider]:
    """By rank."""
    return list(map(Rider.decode, outcome.get("riders", ())))


def samples_in(numbers: Sequence[float]) -> float:
    return Rider.decode(numbers).report.samples


def reasons_of(riders: Sequence[Rider]) -> Reason:
    """All that any of them gives."""
    return _union(rider.report for rider in riders)


def entries_of(riders: Sequence[Rider]) -> list[Sequence[float]]:
    return [entry for rider in riders for entry in rider.entries]


def disputed_turn(riders: Sequence[Rider]) -> int | None:
    """That of a check in which two members have found different hashes."""
    checks = {(rider.report.check_turn, rider.report.check_hash) for rider in riders}
    turns = sorted(int(turn) for turn, _ in checks if turn >= 0)
    return next((turn for turn in turns if turns.count(turn) > 1), None)


def reasons_to_meet(outcome: Outcome) -> Reason:
    """After a flight of members that step at their own pace."""
    if "standings" not in outcome:
        return Reason.REPAIR
    reasons = reasons_of(riders := riders_in(outcome))
    if disputed_turn(riders) is not None:
        reasons |= Reason.REPAIR
    if reasons & Reason.WAITING and not reasons & Reason.CALL:
        reasons &= ~Reason.JOINER
    return reasons & ~Reason.WAITING


def notes_in(entries: Sequence[Sequence[float]]) -> Notes:
    return Notes([int(entry[0]) for entry in entries], [list(entry[1:]) for entry in entries])


def _union(reports: Iterable[Report]) -> Reason:
    reasons = Reason.NONE
    for report in reports:
        reasons |= int(report.reasons)
    return reasons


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
