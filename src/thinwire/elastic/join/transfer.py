"""One transfer to a joiner, on a thread of its own: the state, and then the steps taken since."""

import logging
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from thinwire.comm.groups import Group
from thinwire.comm.serialization import Payload
from thinwire.elastic.connection import Connection
from thinwire.elastic.join.state import fingerprints
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Member
from thinwire.elastic.settings import POLL_SECONDS
from thinwire.errors import ExchangeError

logger = logging.getLogger(__name__)

DONOR, JOINER = 0, 1  # their ranks on the connection
_FREE_BYTES = 2**18  # of steps that never wait, which is all that a small model's join takes
_LABEL_BYTES = 2**10  # about what a step's settings add to its tensors
_MIN_BACKLOG_BYTES = 2**28
_BATCH_BYTES = 2**25


@dataclass(frozen=True)
class StateOffer:
    facts: dict[str, Any]
    tensors: dict[str, Tensor]
    rest: Payload
    epoch: int | None = None  # on a last offer: the joiner is proposed for the list after this one
    live: Collection[str] = ()  # the tensors that are not copies, and so might change while they are sent


class Transfer:
    """The training thread fills its queue, and `run` sends that. The membership's lock guards both.

    Steps share the link with the state. Each byte of state that leaves earns them `share` of a byte, and
    when that is spent the members wait. So a join takes at most 1 + `share` times as long as its state.

    Attributes:
        is_close: the joiner has caught up, and can be admitted.
        is_over: it takes nothing more.
        is_behind: its steps were dropped, since they had come to outweigh a new offer.
        progressed_at: when the joiner last took something.
    """

    def __init__(self, membership: Membership, name: str, joiner: Member, share: float) -> None:
        self._changed, self.name, self.joiner, self._share = membership.changed, name, joiner, share
        self.number = int(name, 16)
        self.connection = Connection(membership, name, [Member(membership.id, membership.address), joiner])
        self._queue: deque[StateOffer | Payload | str] = (
            deque()
        )  # a payload is a step, and a string a refusal
        self._credit, self._backlog, self._most_backlog = float(_FREE_BYTES), 0, _MIN_BACKLOG_BYTES
        self._step_bytes = 0  # of the last one
        self.is_close = self.is_over = self.is_behind = self._is_sending = False
        self.progressed_at = time.monotonic()

    @property
    def holds_steps_back(self) -> bool:
        return self._credit < self._step_bytes and not (self.is_close or self.is_over or self.is_behind)

    @property
    def needs_offer(self) -> bool:
        return self.is_behind and not self._is_sending and not self._queue

    def offer(self, offer: StateOffer) -> None:
        copied = sum(tensor.nbytes for name, tensor in offer.tensors.items() if name not in offer.live)
        with self._changed:
            self._most_backlog, self.is_behind = max(_MIN_BACKLOG_BYTES, 2 * copied), False
            self._queue.append(offer)
            self._changed.notify_all()

    def add_step(self, step: Payload) -> None:
        with self._changed:
            if self.is_behind:
                return
            self._step_bytes = step.nbytes + _LABEL_BYTES
            self._credit -= self._step_bytes
            self._backlog += self._step_bytes
            self._queue.append(step)
            if self._backlog > self._most_backlog:  # as while a large frozen base is on its way
                self._queue = deque(item for item in self._queue if not isinstance(item, Payload))
                self._credit, self._backlog, self.is_behind, self.is_close = 0.0, 0, True, False
            self._changed.notify_all()

    def refuse(self, reason: str) -> None:
        with self._changed:
            self.is_over = True
            self._queue.appendleft(reason)
            self._changed.notify_all()

    def cancel(self) -> None:
        self.is_over = True
        self.connection.abort()

    def run(self) -> None:
        try:
            group = self.connection.open()
            while not self.connection.is_aborted:
                if (item := self._take()) is not None:
                    self._send(group, item)
        except ExchangeError:
            pass  # the joiner has gone, or is in. If not, it asks again
        finally:
            self.connection.abort()
            with self._changed:
                self.is_over = True
                self._queue.clear()
                self._changed.notify_all()

    def _take(self) -> StateOffer | list[Payload] | str | None:
        """Steps go in batches, since each message costs round trips."""
        with self._changed:
            self._is_sending = bool(self._queue)
            if not self._queue:
                self._changed.wait(POLL_SECONDS)
                return None
            if not isinstance(item := self._queue.popleft(), Payload):
                return item
            steps, nbytes = [item], item.nbytes
            while nbytes < _BATCH_BYTES and self._queue and isinstance(item := self._queue[0], Payload):
                steps.append(item)
                nbytes += item.nbytes
                self._queue.popleft()
            self._backlog -= nbytes + len(steps) * _LABEL_BYTES
            return steps

    def _send(self, group: Group, item: StateOffer | list[Payload] | str) -> None:
        if isinstance(item, str):
            logger.warning("the worker at %s cannot join: %s", self.joiner.address, item)
            Payload.of({"refusal": item}).send(group)
            Payload.receive(group, JOINER)
            raise ExchangeError(item)
        if isinstance(item, StateOffer):
            self._send_offer(group, item)
        else:
            Payload.of({"steps": [step.open() for step in item]}, copy=False).send(group, self._note_progress)
        if not self.is_close and len(self._queue) <= 1:
            Payload.of({"drained": True}).send(group)
            Payload.receive(group, JOINER)
            with self._changed:
                self.is_close = len(self._queue) <= 1 and not self.is_behind
                self._changed.notify_all()

    def _send_offer(self, group: Group, offer: StateOffer) -> None:
        contents = {"hashes": fingerprints(offer.tensors), "rest bytes": offer.rest.nbytes}
        contents["bytes"] = {name: tensor.nbytes for name, tensor in offer.tensors.items()}
        Payload.of({"facts": offer.facts, "epoch": offer.epoch, **contents}).send(group, self._note_progress)
        lacking = Payload.receive(group, JOINER).open()
        if isinstance(lacking, str):
            logger.warning("refused the worker at %s: %s", self.joiner.address, lacking)
            raise ExchangeError(lacking)
        tensors = {name: offer.tensors[name] for name in lacking}
        tensors |= {
            name: tensors[name].detach().to("cpu", copy=True) for name in lacking if name in offer.live
        }
        Payload.of([tensors, offer.rest.open()], copy=False).send(group, self._earn)

    def _earn(self, nbytes: int) -> None:
        with self._changed:
            self._credit += self._share * nbytes
        self._note_progress(nbytes)

    def _note_progress(self, _: int) -> None:
        with self._changed:
            self.progressed_at = time.monotonic()
            self._changed.notify_all()
