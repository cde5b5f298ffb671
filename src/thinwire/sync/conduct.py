"""Finds a worker whose gradients are far out of line.

Each member judges only itself, against the reports in the others' headers, and puts what it finds in its own.
So no two members need the same history or the same arithmetic, and a joiner needs no state. Who is left out
then follows from the headers alone.

Data that is merely different can give gradients that are unrelated to the others', or opposite to them. So
neither is a fault by itself. These are:

random    The others' gradients have a pattern: the rows of a matrix resemble each other, or a gradient
          resembles the last one. Its own have none, though most of their values are not zero.
flipped   For 20 steps the others' signs have agreed with each other, and its own have opposed them about as
          strongly. Either that began suddenly, or the changes in its gradients mirror theirs too.
huge      Its gradients point the others' way, and are over 50 times their recent peak. It counts again
          under 25 times.
stale     Its gradients stay the same, at any scale and but for a little noise, while the others' change.
a move    Under local steps, its weights have moved over 4 times as far as those of all the others together.

Huge gradients go unnoticed while the others' peak is over 64 times their usual size, since a sound worker's
rare hard batch is then as far out of line. Flipped ones go unnoticed where the others hardly agree. With over
4 steps between exchanges, a worker that is flipped from its start is found in its first 6 exchanges or never,
since other data can look the same later. Checkpoints and joiners carry no verdicts, so a faulty worker counts
in the first vote after the members change, and after a resume until it is found again.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from torch import Tensor

from thinwire.exchange.header import LEAST_TO_JUDGE, Header, Standing
from thinwire.sync.gradient_probe import NO_PATTERN, SIGNS, Floats, GradientProbe, Repeats, Report
from thinwire.sync.replica import Conduct

_HISTORY, _LEAST_HISTORY, _RECENT = 48, 4, 12  # comparisons with the others
_SIGNIFICANT = 4.0  # standard errors
_LEAST_DEVIATION = 0.035  # of one comparison, since the signs of a real gradient are not independent
_STEPS_OPPOSITE = 20  # workers with weights of their own may swing against each other for a while
_ALIKE = 0.6  # of the others' agreement with each other
_MIRRORED = 0.85  # likewise, for changes. Other data can come close while the model learns fast
# In rounds of more steps than this, workers with other data drift apart until their changes are opposite too.
_LONG_ROUND, _FIRST_ROUNDS = 4, 6
_UNRELATED = 0.3  # likewise
_PATTERN, _STRONG_PATTERN = 8.0, 20.0
_HUGE_GRADIENT = 50  # times the others' peak
_HUGE_MOVE = 4  # times that of all the others together
_STEPS_AFTER_HUGE_MOVE = 20


class Fault(IntEnum):
    NONE = 0
    HUGE = 1
    FLIPPED = 2
    RANDOM = 3
    STALE = 4
    HUGE_MOVE = 5

    def describe(self) -> str:
        return (
            "nothing is wrong",
            "its gradients are huge",
            "its gradients are flipped",
            "its gradients are random",
            "its gradients are stale",
            "the moves of its weights are huge",
        )[self]


_OF_GRADIENTS = (Fault.RANDOM, Fault.STALE, Fault.FLIPPED, Fault.HUGE)


def conduct_in(headers: Sequence[Header]) -> Conduct:
    """Who is left out. That is never half of the members or more."""
    reports = [Report.decode(header.report) for header in headers]
    are_huge = _huge_moves(headers, reports)
    faults = [int(Fault.HUGE_MOVE) if huge else r.fault for r, huge in zip(reports, are_huge, strict=True)]
    if 2 * sum(map(bool, faults)) >= len(faults):
        faults = [0] * len(faults)
    return Conduct(reports=[header.report for header in headers], faults=faults, huge_moves=are_huge)


def _huge_moves(headers: Sequence[Header], reports: list[Report]) -> list[bool]:
    """One such move would spoil the weights, so it is a fault at once.

    A member whose data pulls against all the others comes to move as far as they do together.
    """
    factor = _HUGE_MOVE * (len(headers) - 1)
    limits = [
        (factor * move, max(report.steps, 1))
        for header, report in zip(headers, reports, strict=True)
        if report.is_telling and (move := max(_move_in(header), report.usual_move))
    ]
    least = min(limits, default=(math.inf,))[0]

    def is_huge(move: float, steps: float) -> bool:
        exceeded = (move > limit * max(steps / theirs, 1) for limit, theirs in limits)
        return move > least and 2 * sum(exceeded) > len(headers)

    return [is_huge(_move_in(header), report.steps) for header, report in zip(headers, reports, strict=True)]


def _move_in(header: Header) -> float:
    return header.norm if header.standing is Standing.SOUND else 0.0


class Judge:
    """One worker's check of itself. Only the training thread changes it.

    Attributes:
        fault: what it has found. The worker is left out once an exchange has told the others.
    """

    def __init__(self) -> None:
        self.fault = Fault.NONE
        self._probe = GradientProbe()
        self._history: deque[tuple[int, Floats]] = deque(maxlen=_HISTORY)
        self._serial = self._huge_until = 0

    @property
    def _steps(self) -> int:
        return self._probe.steps

    def forget(self) -> None:
        self.fault, self._probe = Fault.NONE, GradientProbe()
        self._history.clear()

    @property
    def report(self) -> Report:
        """Any thread may ask. A run repeats bit for bit only if the training thread does."""
        return self._probe.report._replace(fault=self.fault)

    def observe(self, params: Sequence[Tensor], step: int | None, loss_scale: float) -> None:
        """Once in each step, while `params` have their gradients."""
        if self.fault is Fault.HUGE_MOVE and self._steps >= self._huge_until:
            self.fault = Fault.NONE
        self._probe.observe(params, self._steps if step is None else step, loss_scale)

    def hear(self, conduct: Conduct, rank: int) -> None:
        """Of an exchange in which this worker had `rank`."""
        self._probe.note_exchange()
        if conduct["huge_moves"][rank] and self.fault in (Fault.NONE, Fault.HUGE_MOVE):
            # It returns to the anchors, so its next few moves prove nothing.
            self.fault, self._huge_until = Fault.HUGE_MOVE, self._steps + _STEPS_AFTER_HUGE_MOVE
        if (own := Report.decode(conduct["reports"][rank])).serial == self._serial or not own.distinct:
            return
        self._serial = own.serial
        reports = (Report.decode(each) for other, each in enumerate(conduct["reports"]) if other != rank)
        others = [report for report in reports if report.distinct and not report.fault]
        if len(others) < LEAST_TO_JUDGE - 1:
            return
        self._history.append((self._steps, _agreements(own, others)))
        evidence = _Evidence(own, others, self._history)
        if self.fault in (Fault.NONE, Fault.HUGE_MOVE):
            if fault := next(filter(evidence.proves, _OF_GRADIENTS), None):
                self.fault = fault
                while len(self._history) > _LEAST_HISTORY:  # its sound past must not acquit it
                    self._history.popleft()
        elif not evidence.fits(self.fault):
            self.fault = Fault.NONE
            self._history.clear()


def _agreements(own: Report, others: list[Report]) -> Floats:
    """Mean correlations, as [the signs or their changes, ours with the others or theirs with each other].

    Through the others' sum, the work grows only as their number does.
    """
    packed = np.frombuffer(b"".join(report.bits for report in (own, *others)), np.uint8)
    signs, count = np.unpackbits(packed).reshape(-1, 2, SIGNS) * 2.0 - 1, len(others)
    total = signs[1:].sum(0)
    with_them, among_them = (signs[0] * total).mean(1), (total * total).mean(1) - count
    return np.stack([with_them / count, among_them / (count * (count - 1))], axis=1)


class _Evidence:
    """It takes more to prove a fault than for one to go on, so that a worker does not come and go."""

    def __init__(self, own: Report, others: list[Report], history: deque[tuple[int, Floats]]) -> None:
        steps, agreements = zip(*reversed(history), strict=True)
        self._own, self._history, self._ages = own, np.array(agreements), steps[0] - np.array(steps)
        self._peak = statistics.median_high(report.peak for report in others)
        self._size = statistics.median_low(report.size for report in others)
        self._pattern = statistics.median_low(report.pattern for report in others)
        self._change = statistics.median_low(report.change for report in others)
        self._do_others_repeat = any(report.repeats for report in others)

    def fits(self, fault: Fault) -> bool:
        own = self._own
        match fault:
            case Fault.HUGE:
                return own.size > _HUGE_GRADIENT / 2 * self._peak > 0
            case Fault.FLIPPED:
                return bool(self._history[:_RECENT, 0, 0].mean() < 0) and not self._are_changes_its_own()
            case Fault.RANDOM:
                return own.size > 0 and own.is_dense and own.pattern < NO_PATTERN
            case Fault.STALE:
                return own.size > 0 and bool(own.repeats)
        return False

    def proves(self, fault: Fault) -> bool:
        if fault is Fault.FLIPPED:
            return self._is_flipped()
        if not self.fits(fault) or self._pattern < NO_PATTERN:
            return False
        means, scores = self._trends()
        do_they_agree = scores[:, 0, 1] > _SIGNIFICANT
        if fault is Fault.STALE:
            # The gradient of a far larger batch may be as steady, but it agrees with theirs all the better.
            is_behind = do_they_agree & (means[:, 0, 0] < _UNRELATED * means[:, 0, 1])
            is_frozen = self._change > _PATTERN and bool(is_behind.any())
            return not self._do_others_repeat and (self._own.repeats == Repeats.EXACTLY or is_frozen)
        if fault is Fault.HUGE:  # other data may be harder by any factor, but would not also point their way
            is_alike = (scores[:, 0, 0] > _SIGNIFICANT) & (means[:, 0, 0] > _ALIKE * means[:, 0, 1])
            return self._own.size > _HUGE_GRADIENT * self._peak and bool(is_alike.any())
        is_unrelated = do_they_agree & (abs(means[:, 0, 0]) < _UNRELATED * means[:, 0, 1])
        if self._pattern > _PATTERN and is_unrelated.any():
            return True
        # At the optimum of a linear model, the gradient of a far larger batch is noise too, but smaller.
        return self._pattern > _STRONG_PATTERN and self._own.size > self._size / 2

    def _is_flipped(self) -> bool:
        """Other data can pull the other way too. But its changes do not, and it does not turn all at once."""
        if self._history[:_LEAST_HISTORY, 0, 0].sum() >= 0:
            return False
        means, scores = self._trends()
        is_opposite = means[..., 0] < -np.array([_ALIKE, _MIRRORED]) * means[..., 1]
        is_opposite &= (scores[..., 0] < -_SIGNIFICANT) & (scores[..., 1] > _SIGNIFICANT)
        if len(self._ages) > _FIRST_ROUNDS and self._ages[-1] > _LONG_ROUND * len(self._ages):
            is_opposite[:, 1] = False
        firsts = np.flatnonzero(is_opposite[:, 0] & (self._ages >= _STEPS_OPPOSITE))
        return any(is_opposite[first, 1] or self._turned_at(int(first)) for first in firsts)

    def _are_changes_its_own(self) -> bool:
        """Data that turns against the others passes for flipped, until its changes do not mirror theirs."""
        signs, changes = self._history[:, 0], self._history[:, 1]
        if len(changes) < _RECENT or changes[:, 1].mean() < _ALIKE * signs[:, 1].mean():
            return False  # workers with weights of their own have changes of their own
        margins = changes[:, 0] + _ALIKE * changes[:, 1]
        return bool(
            margins.mean() * math.sqrt(len(margins)) > _SIGNIFICANT * max(margins.std(), self._deviation)
        )

    def _turned_at(self, first: int) -> bool:
        """Whether it was like the others right up to that comparison, and opposite from that one on."""
        before, noise = self._history[first + 1 :][:_RECENT, 0], 2 * self._deviation
        own, theirs = before.sum(0)
        if own <= max(_ALIKE * theirs, _SIGNIFICANT * self._deviation * math.sqrt(len(before))):
            return False
        own, theirs = before[:2].mean(0)
        own_after, theirs_after = self._history[first - 1 : first + 1, 0].mean(0)
        return bool(own > _MIRRORED * theirs - noise and own_after < -_ALIKE * theirs_after + noise)

    @property
    def _deviation(self) -> float:
        return max(_LEAST_DEVIATION, 1 / math.sqrt(2 * self._own.distinct))

    def _trends(self) -> tuple[Floats, Floats]:
        """The means of the newest one, two, three... comparisons, and those in standard errors."""
        counts = np.arange(1, len(self._history) + 1)[:, None, None]
        means = self._history.cumsum(0) / counts
        variances = np.maximum((self._history**2).cumsum(0) / counts - means**2, self._deviation**2)
        return means, means * np.sqrt(counts / variances) * (counts >= _LEAST_HISTORY)
