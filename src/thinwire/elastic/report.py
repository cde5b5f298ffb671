"""What a process tells `inquire` about its run. docs/how-to/watch-a-run.md explains the columns.

Each process measures its own figures, which ride in its heartbeats. So any one can answer for all.
"""

import os
import platform
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from thinwire.elastic.membership.heartbeats import Status
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Member

NAME_VARIABLE = "THINWIRE_NAME"
FIGURES = (
    "name",
    "device",
    "step",
    "loss",
    "samples_per_second",
    "bytes_per_second",
    "round_trip",
    "waiting",
    "fault",
)
_LONGEST_NAME = 64
_WINDOW_SECONDS = 30.0
_MARK_SECONDS = 1.0
_REFRESH_SECONDS = 0.25


class Rate:
    """How fast a total has grown lately. It is taken over whole steps, or it would swing within each."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, float, int]] = deque()  # a time, the total and the count of notes

    def note(self, now: float, total: float) -> None:
        marks = self._marks
        count = marks[-1][2] + 1 if marks else 0
        if len(marks) > 1 and marks[-1][0] - marks[-2][0] < _MARK_SECONDS:
            marks.pop()
        marks.append((now, total, count))
        while len(marks) > 2 and now - marks[1][0] >= _WINDOW_SECONDS:
            marks.popleft()

    def per_second(self, now: float, total: float) -> float | None:
        """None before the second note. Once a step is overdue, the time since then counts too."""
        if len(self._marks) < 2 or self._marks[0][0] == self._marks[-1][0]:
            return None
        (began, first, earlier), (ended, last, count) = self._marks[0], self._marks[-1]
        if now - ended > max(2 * (ended - began) / (count - earlier), _MARK_SECONDS):
            ended, last = now, total
        return (last - first) / (ended - began)


class Reporter:
    """Keeps this process's figures in its heartbeats, and answers inquiries.

    Args:
        seconds_waited: gives a worker's total for the rounds that have ended.
    """

    def __init__(self, membership: Membership, seconds_waited: Callable[[], float] = lambda: 0.0) -> None:
        self._membership, self._seconds_waited = membership, seconds_waited
        name = os.environ.get(NAME_VARIABLE, "").strip() or platform.node()
        self._noted: dict[str, Any] = {"name": name[:_LONGEST_NAME] or None}
        if membership.shards is None:
            self._noted["is_witness"] = True
        self._samples, self._sample_rate, self._waiting_rate = 0, Rate(), Rate()
        self._device: torch.device | None = None
        self._next_refresh = 0.0
        self._refresh()
        membership.router.answer = self.snapshot
        membership.router.tickers.append(self._tick)

    def note_progress(self, step: int, device: torch.device) -> None:
        """Comes before and after each of an optimizer's steps."""
        if device != self._device:
            name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
            self._device, self._noted["device"] = device, name
        if step != (earlier := self._noted.get("step")):
            with self._membership.changed:
                self._noted["step"] = step
                if earlier is not None:  # the first step also waits for the others to start
                    self._waiting_rate.note(self._membership.now(), self._seconds_waited())

    def note_fault(self, fault: str | None) -> None:
        with self._membership.changed:
            self._noted["fault"] = fault

    def note_step(self, *, loss: float | None = None, samples: int | None = None) -> None:
        with self._membership.changed:
            if loss is not None:
                self._noted["loss"] = loss
            if samples is not None:
                self._samples += samples
                self._sample_rate.note(self._membership.now(), self._samples)

    def snapshot(self) -> dict[str, Any]:
        """Hold the membership's lock."""
        self._refresh()
        membership, view = self._membership, self._membership.view
        members = (
            [self._entry(voter, is_reachable=voter.id not in view.unreachable) for voter in view.voters]
            if view
            else []
        )
        working = [entry for entry in members if not entry["is_lost"]]
        losses = [e["loss"] for e in working if e["loss"] is not None for _ in range(e["workers"])]
        return {
            "run": view.run if view else None,
            "began": view.began if view else None,
            "is_hub": membership.status.is_hub,
            "description": membership.description,
            "min_workers": view.limits.get("min_workers") if view else None,
            "step": max((entry["step"] for entry in working if entry["step"] is not None), default=None),
            "loss": sum(losses) / len(losses) if losses else None,
            "members": members,
            "joining": self._joining(),
            "events": [
                {"time": date, "kind": event.kind, "number": event.member.number, "text": str(event)}
                for date, event in membership.history
            ],
        }

    def _joining(self) -> list[dict[str, Any]]:
        membership, view, own = self._membership, self._membership.view, self._membership.status
        everyone = [(Member(membership.id, membership.address, workers=own.workers), own)]
        return [
            self._entry(member, is_reachable=membership.router.can_dial(member.id, member.address))
            | {"number": None, "is_receiving": status.request is not None}
            for member, status in everyone + membership.peers.healthy()
            if not (view and view.has_voter(member.id)) and not status.figures.get("is_witness")
        ]

    def _entry(self, member: Member, *, is_reachable: bool | None) -> dict[str, Any]:
        membership, peers = self._membership, self._membership.peers
        is_own, peer = member.id == membership.id, peers.known.get(member.id)
        status = membership.status if is_own else (peer and peer.status) or Status()
        is_silent = not is_own and not peers.is_in_touch(member.id)
        return {
            "number": member.number,
            "address": member.address,
            "workers": member.workers,
            **{name: status.figures.get(name) for name in FIGURES},
            "is_reachable": is_reachable,
            "is_lost": not is_own and peers.why_lost(member.id) is not None,
            "silent_for": membership.now() - peer.heard if peer and is_silent else None,
        }

    def _tick(self) -> None:
        if self._membership.now() >= self._next_refresh:
            self._refresh()

    def _refresh(self) -> None:
        membership, now = self._membership, self._membership.now()
        self._next_refresh, since = now + _REFRESH_SECONDS, membership.proposer.waiting_since
        waited = self._seconds_waited() + (0.0 if since is None else now - since)
        waiting = self._waiting_rate.per_second(now, waited)
        voters = membership.view.voters if membership.view else ()
        trips = [trip for voter in voters if (trip := membership.router.round_trip(voter.id)) is not None]
        measured = {
            "samples_per_second": self._sample_rate.per_second(now, self._samples),
            "bytes_per_second": membership.streams.uplink.speed or None,
            "round_trip": statistics.median_low(trips) if trips else None,
            "waiting": None if waiting is None else min(max(waiting, 0.0), 1.0),
        }
        short = {name: float(f"{value:.3g}") for name, value in measured.items() if value is not None}
        membership.status.figures = self._noted | short
