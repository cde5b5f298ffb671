"""What a donor and a joiner say to each other, over a connection of their own.

    Transfer, on a thread of the donor      receive_state, on the joiner's training thread
    an offer: facts, and a hash a tensor    the names of those that it lacks, and a hash for
                                            each piece of its own versions. Or a refusal
    those tensors or pieces, and metadata   loads them, once all have come
    "steps", those taken since              replays them
    "drained"                               answers once it has got this far
    a last offer, while the donor holds     checks every hash, and takes the newest settings
    its next step back

If the replay was exact, the last offer sends no weights, so the others wait only for its round trips.
A joiner that is further behind than the state is large gets a first offer again, in place of the steps.
On both sides, what waits to be sent or loaded lies in a `Spool`.
"""

import contextlib
import logging
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from thinwire._utils.deferred import resolved
from thinwire._utils.hashing import hash_json, hash_tensors
from thinwire._utils.spool import Spool
from thinwire.comm.agreement import describe_tensor, first_difference
from thinwire.comm.groups import Group
from thinwire.comm.serialization import Payload
from thinwire.elastic.join.pieces import describe_pieces, patch_for, patched
from thinwire.elastic.join.state import TrackedState
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Member
from thinwire.elastic.network.collectives import ConnectedGroup
from thinwire.elastic.rounds import Ledger
from thinwire.elastic.settings import POLL_SECONDS
from thinwire.errors import ExchangeError, MismatchError, ThinwireError

logger = logging.getLogger(__name__)

_DONOR, _JOINER = 0, 1  # their ranks on the connection
_FREE_BYTES = 2**18  # of steps that never wait, which is all that a small model's join takes
_LABEL_BYTES = 2**10  # about what a step's settings add to its tensors
_MIN_BACKLOG_BYTES = 2**28
_BATCH_BYTES = 2**25
_NOTABLE_BYTES = 2**20  # less takes no time worth explaining


@dataclass(frozen=True)
class _Offer:
    facts: dict[str, Any]
    tensors: dict[str, Tensor]
    metadata: Payload
    epoch: int | None = None  # on a last offer: the joiner is proposed for the list after this one
    live: Collection[str] = ()  # the tensors that are not copies, and so might change while they are sent


class Transfer:
    """The training thread fills its queue, and `run` sends that. The membership's lock guards both.

    Steps share the link with the state. Each byte of state that leaves earns them `share` of a byte, and
    when that is spent the members wait. So a join takes at most 1 + `share` times as long as its state.

    Attributes:
        is_nearly_done: the joiner has caught up, and can be admitted.
        is_over: it takes nothing more.
        is_behind: its steps were dropped, since they had come to outweigh a new offer.
        progressed_at: when the joiner last took something.
    """

    def __init__(self, membership: Membership, name: str, joiner: Member, share: float) -> None:
        self._changed, self.name, self.joiner, self._share = membership.changed, name, joiner, share
        self.number, self._now = int(name, 16), membership.now
        self.connection = membership.connect(name, [membership.id, joiner.id])
        self._queue: deque[_Offer | Payload | str] = deque()  # offers, steps, and the reason for a refusal
        self._credit, self._backlog, self._most_backlog = float(_FREE_BYTES), 0, _MIN_BACKLOG_BYTES
        self._step_bytes = 0  # of the last one
        self._step_spool = Spool()
        self.is_nearly_done = self.is_over = self.is_behind = self._is_sending = False
        self.progressed_at = self._now()

    @property
    def holds_steps_back(self) -> bool:
        return self._credit < self._step_bytes and not (self.is_nearly_done or self.is_over or self.is_behind)

    @property
    def needs_offer(self) -> bool:
        return self.is_behind and not self._is_sending and not self._queue

    def offer_copy(self, state: TrackedState) -> None:
        """A first offer, which is sent while the training goes on."""
        with refusing_on_error(self):
            state.optimizer.begin_transfer()
            changing, frozen = state.tensors()
            spool = Spool()
            copies = {name: spool.keep(tensor) for name, tensor in changing.items()}
            metadata = Payload.of([state.metadata(with_own_state=True), None], spool=spool)
            self._offer(_Offer(state.facts(), {**copies, **frozen}, metadata, live=frozen.keys()))

    def offer_last(self, state: TrackedState, ledgers: list[Ledger], epoch: int) -> None:
        """Nothing is copied, so the donor must not step until the joiner has taken it."""
        with refusing_on_error(self):
            trees = [ledger.to_tree() for ledger in ledgers]
            metadata = Payload.of([state.metadata(with_own_state=False), trees], spool=Spool())
            changing, frozen = state.tensors()  # frozen ones too: an average of the weights changes them
            self._offer(_Offer(state.facts(), {**changing, **frozen}, metadata, epoch))

    def spool_for_steps(self) -> Spool:
        if not self._backlog:  # a spool only grows
            self._step_spool = Spool()
        return self._step_spool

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
                self._credit, self._backlog, self.is_behind, self.is_nearly_done = 0.0, 0, True, False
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
            group = ConnectedGroup(self.connection)
            while not self.connection.has_failed:
                if (item := self._take()) is not None:
                    self._send(group, item)
        except ExchangeError:
            pass  # the joiner has gone, or is in. If not, it asks again
        finally:
            self.connection.abort()
            with self._changed:
                self.is_over = True
                self._queue.clear()
                self._step_spool = Spool()
                self._changed.notify_all()

    def _offer(self, offer: _Offer) -> None:
        copied = sum(tensor.nbytes for name, tensor in offer.tensors.items() if name not in offer.live)
        with self._changed:
            self._most_backlog, self.is_behind = max(_MIN_BACKLOG_BYTES, 2 * copied), False
            self._queue.append(offer)
            self._changed.notify_all()

    def _take(self) -> _Offer | list[Payload] | str | None:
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

    def _send(self, group: Group, item: _Offer | list[Payload] | str) -> None:
        if isinstance(item, str):
            logger.warning("the worker at %s cannot join: %s", self.joiner.address, item)
            Payload.of({"refusal": item}).send(group)
            Payload.receive(group, _JOINER)
            raise ExchangeError(item)
        if isinstance(item, _Offer):
            self._send_offer(group, item)
        else:
            Payload.of({"steps": [step.open() for step in item]}, copy=False).send(group, self._note_progress)
        if not self.is_nearly_done and len(self._queue) <= 1:
            Payload.of({"drained": True}).send(group)
            Payload.receive(group, _JOINER)
            with self._changed:
                self.is_nearly_done = len(self._queue) <= 1 and not self.is_behind
                self._changed.notify_all()

    def _send_offer(self, group: Group, offer: _Offer) -> None:
        contents = {"hashes": _fingerprints(offer.tensors), "metadata bytes": offer.metadata.nbytes}
        contents["bytes"] = {name: tensor.nbytes for name, tensor in offer.tensors.items()}
        Payload.of({"facts": offer.facts, "epoch": offer.epoch, **contents}).send(group, self._note_progress)
        answer = Payload.receive(group, _JOINER).open()
        if isinstance(answer, str):
            logger.warning("refused the worker at %s: %s", self.joiner.address, answer)
            raise ExchangeError(answer)
        (lacking, held), spool = answer, Spool()
        tensors, patches = {}, {}
        for name in lacking:
            tensor = offer.tensors[name]
            if patch := patch_for(held.get(name), tensor, spool):
                patches[name] = patch
            else:
                tensors[name] = spool.keep(tensor) if name in offer.live else tensor
            self._note_progress(0)
        Payload.of([tensors, patches, offer.metadata.open()], copy=False).send(group, self._earn)

    def _earn(self, nbytes: int) -> None:
        with self._changed:
            self._credit += self._share * nbytes
        self._note_progress(nbytes)

    def _note_progress(self, _: int) -> None:
        with self._changed:
            self.progressed_at = self._now()
            self._changed.notify_all()


@contextlib.contextmanager
def refusing_on_error(*transfers: Transfer) -> Iterator[None]:
    """The run matters more than a joiner, whatever goes wrong in copying the user's state."""
    try:
        yield
    except Exception as error:
        for transfer in transfers:
            transfer.refuse(f"the run's state cannot be sent: {error}")


def receive_state(group: Group, state: TrackedState) -> tuple[list[Ledger], int]:
    """Follows the donor up to a last offer, and returns the donor's ledgers and epoch."""
    while True:
        message = Payload.receive(group, _DONOR).open()
        if "steps" in message:
            for record in message["steps"]:
                state.replay(record)
        elif "drained" in message:
            Payload.of(None).send(group)
        elif "refusal" in message:
            Payload.of(None).send(group)
            raise ThinwireError(f"this worker cannot join: {message['refusal']}")
        elif ledgers := _take_offer(group, message, state):
            return ledgers, message["epoch"]


def _take_offer(group: Group, offer: dict[str, Any], state: TrackedState) -> list[Ledger] | None:
    """Returns the ledgers that come with a last offer."""
    if difference := first_difference([offer["facts"], state.facts()], ["the members", "the new one"]):
        with contextlib.suppress(ExchangeError):
            Payload.of(difference).send(group)
            Payload.receive(group, _DONOR)  # the donor hangs up once it has read that
        raise MismatchError(f"this worker cannot join: {difference}")

    def own_tensors() -> dict[str, Tensor]:
        changing, frozen = state.tensors()
        return {name: tensor for name, tensor in {**changing, **frozen}.items() if name in offer["hashes"]}

    def lacking() -> list[str]:
        hashes = _fingerprints(own_tensors())
        return [name for name, fingerprint in offer["hashes"].items() if hashes.get(name) != fingerprint]

    wanted = lacking()
    if (nbytes := offer["metadata bytes"] + sum(offer["bytes"][name] for name in wanted)) > _NOTABLE_BYTES:
        logger.warning("joining: fetching %.1f MB of the run's state", nbytes / 1e6)
    own = own_tensors() if wanted else {}
    held = {name: own[name] for name in wanted if name in own}
    Payload.of([wanted, describe_pieces(held)], copy=False).send(group)
    payload = Payload.receive(group, _DONOR, Spool())
    if nbytes - payload.nbytes > _NOTABLE_BYTES:
        logger.warning("joining: only %.1f MB of that differed, and was sent", payload.nbytes / 1e6)
    tensors, patches, (metadata, ledgers) = payload.open()
    state.load(tensors | {name: patched(held[name], patch) for name, patch in patches.items()}, metadata)
    if offer["epoch"] is None:
        return None
    if wanted and (wrong := lacking()):
        raise MismatchError(f"this worker cannot join: {wrong[0]} does not keep the value that it was sent")
    return list(map(Ledger.from_tree, resolved(ledgers)))


def _fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: hash_json([describe_tensor(t), hash_tensors([t])]) for name, t in tensors.items()}
