"""A worker alone, or the fixed members of a torch process group."""

import contextlib
import json
import logging
import os
import struct
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d

from thinwire.comm.duplex import LEAST_ROW_BYTES, start_duplex
from thinwire.comm.lending import lend
from thinwire.comm.watchdog import Watchdog, watchdog_of
from thinwire.errors import ExchangeError, MismatchError, ThinwireError, first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")

Pending: TypeAlias = Callable[[], Tensor]
"""A collective under way. Calling it waits, and returns the result. It may be called again."""

GroupLike: TypeAlias = "Group | dist.ProcessGroup | dist.ProcessGroupGloo | None"

_LONG_WAIT_SECONDS = 60.0
_SHORT_VALUE_BYTES = 64
# A topic, the member's timeout, a value's length, and its start.
_ANNOUNCEMENT = struct.Struct(f"<56sfI{_SHORT_VALUE_BYTES}s")
_LARGEST_RING = 3  # Gloo's all-gather takes a round trip for each other member


class _Collective:
    def __init__(self, work: dist.Work, wait: Callable[[dist.Work], None], result: Tensor) -> None:
        self._work: dist.Work | None = work
        self._wait, self._result = wait, result

    def is_done(self) -> bool:
        # On a GPU it is a stream that waits, so the host need not care.
        return self._work is None or not self._result.is_cpu or self._work.is_completed()

    def __call__(self) -> Tensor:
        if self._work is not None:
            self._wait(self._work)
            if self._result.is_cpu:  # else the next caller's stream must wait too
                self._work = None
        return self._result


class _Columns:
    """An all-to-all that was sent as several, each with some columns of the rows."""

    def __init__(self, parts: list[Pending], result: Tensor) -> None:
        self._parts, self._result = parts, result

    def is_done(self) -> bool:
        return all(map(has_arrived, self._parts))

    def __call__(self) -> Tensor:
        if self._parts:
            torch.cat([part() for part in self._parts], dim=1, out=_byte_rows(self._result))
            self._parts = []
        return self._result


def has_arrived(pending: Pending) -> bool:
    """Whether calling it would return at once."""
    return getattr(pending, "is_done", lambda: True)()


class Group(ABC):
    """The workers that hold replicas of the same parameters.

    Attributes:
        device: where tensors travel from, and where results arrive.
        bytes_sent: payload that this worker has sent, without the transport's own headers.
        seconds_waited: time that it has spent blocked on the others.
    """

    rank = 0
    size = 1
    is_member = True
    shards: int | None = None  # the members to a replica, in a group that has all the shards of each
    device = torch.device("cpu")
    bytes_sent = 0
    seconds_waited = 0.0

    @abstractmethod
    def all_to_all(self, rows: Tensor, out: Tensor | None = None) -> Pending:
        """Sends row i to member i. In the result, which is `out` if given, row i came from member i.

        The rows must not change until the result has arrived.
        """

    def is_same(self, other: "Group") -> bool:
        """Whether the two groups' collectives share one queue."""
        return self is other

    def all_gather(self, tensor: Tensor) -> Pending:
        """Sends `tensor` straight to every member: the bytes of a ring, in one hop and not size - 1."""
        return self.all_to_all(tensor.expand(self.size, *tensor.shape))

    @abstractmethod
    def broadcast(self, data: Tensor, source: int = 0) -> Tensor:
        """Returns the `data` of member `source`. It is a flat uint8 tensor that may be overwritten."""

    @abstractmethod
    def share(self, topic: str, value: Any) -> list[Any]:
        """Returns every member's `value`, sent as JSON. Raises if one came with another topic."""

    def together(self, topic: str, action: "Callable[[Group], T]") -> T:
        """Runs `action`, which must be safe to repeat, on a group whose members do not change meanwhile."""
        return action(self)

    def across_replicas(self, topic: str, action: "Callable[[Group], T]") -> T:
        """`together`, among the members that hold the same shard."""
        return action(self)

    def note_model(self, model: nn.Module) -> None:  # noqa: B027 (only a group that admits workers cares)
        """Hears of a model that all members hold."""


class SoloGroup(Group):
    """A worker that talks to nobody, even inside a distributed job."""

    def is_same(self, other: Group) -> bool:
        return isinstance(other, SoloGroup)

    def all_to_all(self, rows: Tensor, out: Tensor | None = None) -> Pending:
        return rows.clone if out is None else lambda: out.copy_(rows)

    def broadcast(self, data: Tensor, source: int = 0) -> Tensor:
        return data

    def share(self, topic: str, value: Any) -> list[Any]:
        return [json.loads(json.dumps(value))]


class FixedGroup(Group):
    """The members of a torch process group, whose timeout bounds silence, or under NCCL a whole transfer.

    Tensors are staged on the host if the group has a CPU backend, and else on an accelerator: the
    group's own, or that of the tensor `near`, or the current one.
    """

    _wait_slice = timedelta(seconds=1)

    def __init__(
        self, process_group: "dist.ProcessGroup | dist.ProcessGroupGloo", near: Tensor | None = None
    ) -> None:
        self.rank, self.size = process_group.rank(), process_group.size()
        # Holding the default group would keep its sockets open after destroy_process_group(),
        # and the others would wait for a worker that has left.
        self._held = None if process_group is dist.group.WORLD else process_group
        self._reference = weakref.ref(process_group)
        self._watchdog = watchdog_of(process_group)
        devices = [device.type for device in getattr(process_group, "_device_types", [])]
        self.device = torch.device("cpu" if "cpu" in devices or not devices else devices[0])
        if self.device.type != "cpu":
            nearby = near.device if near is not None and near.device.type == self.device.type else self.device
            self.device = getattr(process_group, "bound_device_id", None) or nearby

    @property
    def process_group(self) -> Any:
        """The torch process group, or None once it is destroyed."""
        return self._reference()

    def is_same(self, other: Group) -> bool:
        return isinstance(other, FixedGroup) and other.process_group is self.process_group

    def all_to_all(self, rows: Tensor, out: Tensor | None = None) -> Pending:
        sent = rows.to(self.device)
        received = sent.new_empty(sent.shape) if out is None else out
        row_bytes, watchdog = sent[0].nbytes, self._watchdog
        if sent.is_cpu and not watchdog.is_duplex and row_bytes > watchdog.piece_bytes:
            columns = _byte_rows(sent.contiguous()).split(watchdog.piece_bytes, dim=1)
            return _Columns([self.all_to_all(part) for part in columns], received)

        def start(group: Any) -> dist.Work:
            options = dist.AllToAllOptions()
            pieces: list[dist.Work] = []
            if watchdog.is_duplex:  # a small one too, since a large one may overtake it
                options.timeout = watchdog.last_resort
            if watchdog.is_duplex and row_bytes >= LEAST_ROW_BYTES:
                work, pieces = start_duplex(group, sent, received, watchdog.piece_bytes, options)
            else:  # the group's own method, because torch.distributed's functions refuse a bare Gloo group
                work = group.alltoall_base(lend(received), lend(sent.contiguous()), [], [], options)
            if watchdog.is_duplex:
                watchdog.watch(work, pieces)
            return work

        work = self._start(start)
        self.bytes_sent += row_bytes * (self.size - 1)
        return _Collective(work, self._wait, received)

    def broadcast(self, data: Tensor, source: int = 0) -> Tensor:
        data = data.to(self.device)
        if data.is_cpu and data.nbytes > self._watchdog.piece_bytes and not self._watchdog.is_agreed:
            self._introduce("a broadcast", b"")
        # Gloo times each piece by itself, and no member gets more than a few pieces ahead of the slowest.
        pieces = data.split(self._watchdog.piece_bytes) if data.is_cpu else [data]
        for work in [self._start_broadcast(piece, source) for piece in pieces]:
            self._wait(work)
        if self.rank == source:
            self.bytes_sent += data.nbytes * (self.size - 1)
        return data

    def share(self, topic: str, value: Any) -> list[Any]:
        payload = json.dumps(value).encode()
        lengths, values = self._introduce(topic, payload)
        if max(lengths) > _SHORT_VALUE_BYTES:
            values = _rows_of(self.all_gather(_tensor_of(payload.ljust(max(lengths))))())
        return [json.loads(padded[:length]) for padded, length in zip(values, lengths, strict=True)]

    def _introduce(self, topic: str, payload: bytes) -> tuple[tuple[int, ...], tuple[bytes, ...]]:
        """Returns the length and the start of every member's payload."""
        own = _ANNOUNCEMENT.pack(topic.encode(), self._watchdog.seconds, len(payload), payload)
        topics, timeouts, lengths, starts = zip(*map(_ANNOUNCEMENT.unpack, self._announce(own)), strict=True)
        self._watchdog.agree(timeouts)
        require_same_activity([name.rstrip(b"\0").decode(errors="replace") for name in topics])
        return lengths, starts

    def _announce(self, announcement: bytes) -> tuple[bytes, ...]:
        # Not all_to_all: Gloo aborts the process when collectives of one kind meet with unequal
        # sizes, so a stray call here must not pair up with another worker's ballots.
        sent = _tensor_of(announcement).to(self.device)
        received = sent.new_empty(self.size, len(sent))
        if self.size <= _LARGEST_RING or not sent.is_cpu:
            boxes = [list(map(lend, received))], [lend(sent)]
            self._wait(self._start_in_turn("allgather", boxes, distributed_c10d.AllgatherOptions()))
        else:  # through member 0
            boxes = [] if self.rank else [list(map(lend, received))], [lend(sent)]
            self._wait(self._start_in_turn("gather", boxes, dist.GatherOptions()))
            self._wait(self._start_broadcast(received, 0))
        self.bytes_sent += len(announcement) * (self.size - 1)
        return _rows_of(received)

    def _start_broadcast(self, data: Tensor, source: int) -> dist.Work:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._start_in_turn("broadcast", ([lend(data)],), options)

    def _start_in_turn(self, method: str, tensors: tuple[Any, ...], options: Any) -> dist.Work:
        """For a collective that is waited for at once, so only earlier transfers can hold it up."""

        def start(group: Any) -> dist.Work:
            if is_queued := self._watchdog.is_busy:
                options.timeout = self._watchdog.last_resort
            work: dist.Work = getattr(group, method)(*tensors, options)
            if is_queued:
                self._watchdog.watch(work, [])
            return work

        return self._start(start)

    def _start(self, collective: Callable[[Any], dist.Work]) -> dist.Work:
        if (group := self.process_group) is None:
            raise ExchangeError("the process group was destroyed: call destroy_process_group() last")
        with _naming_the_cause(self._watchdog):
            return collective(group)

    def _still_waiting(self) -> None:
        """May raise, to abandon the wait."""

    def _wait(self, work: dist.Work) -> None:
        began, told = time.monotonic(), False
        try:
            # Slices let Ctrl-C through. Not on NCCL, which aborts its communicator when a wait expires.
            while self.device.type == "cpu" and not work.is_completed():
                try:
                    work.wait(self._wait_slice)
                    break
                except RuntimeError as error:
                    if "Operation timed out" not in str(error):
                        break  # the wait below raises a real failure again
                self._still_waiting()
                if self._watchdog.failure and not work.is_completed():
                    raise _lost(self._watchdog.failure)  # Gloo never wakes it if a message was cut short
                if not told and time.monotonic() - began > _LONG_WAIT_SECONDS:
                    told = True
                    logger.warning(
                        "worker %d has waited %.0f s for the others: is one slow, stopped, or out of "
                        "batches? It gives up at the group's timeout.",
                        self.rank,
                        _LONG_WAIT_SECONDS,
                    )
            with _naming_the_cause(self._watchdog):
                work.wait()
        finally:
            self._watchdog.release(work)
            self.seconds_waited += time.monotonic() - began


def _tensor_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _byte_rows(rows: Tensor) -> Tensor:
    return rows.view(len(rows), -1).view(torch.uint8)


def _rows_of(rows: Tensor) -> tuple[bytes, ...]:
    return tuple(row.tobytes() for row in rows.cpu().numpy())


@contextlib.contextmanager
def _naming_the_cause(watchdog: Watchdog) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _lost(watchdog.failure or first_line(error)) from error


def _lost(detail: str) -> ExchangeError:
    is_late = "timed out" in detail.lower() or "timeout caused" in detail
    what = "did not answer in time" if is_late else "has exited or was cut off"
    return ExchangeError(
        f"another worker {what}. It may have raised an error, or run out of batches: every worker "
        f"must take the same number of steps. The backend said: {detail}"
    )


def require_same_activity(activities: list[str]) -> None:
    """Raises unless all members are inside the same call."""
    for rank, activity in enumerate(activities):
        if activity != activities[0]:
            raise MismatchError(
                f"worker 0 is in {activities[0]} while worker {rank} is in {activity}. Every worker must "
                "make the same calls in the same order: has one run out of batches, or is a call inside "
                "`if rank == 0`?"
            )


def resolve_group(group: GroupLike, previous: Group | None = None, *, near: Tensor | None = None) -> Group:
    """Turns a `group=` argument into a Group. None means the default process group, or solo without one.

    Args:
        previous: the result of an earlier call, which is kept for as long as it is still right.
        near: a tensor of the model, which tells a GPU backend this worker's device.
    """
    if isinstance(group, Group):
        return group
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    if isinstance(group, dist.ProcessGroup | dist.ProcessGroupGloo):
        unchanged = isinstance(previous, FixedGroup) and previous.process_group is group
        return previous if previous and unchanged else FixedGroup(group, near)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this worker is not a member of the process group passed as group=")
    if group is not None:
        raise TypeError(
            f"group= takes a torch process group, an ElasticGroup or None, not a {type(group).__name__}"
        )
    if previous and previous.size > 1:
        raise ExchangeError("the process group was destroyed: call destroy_process_group() last")
    if (world_size := os.environ.get("WORLD_SIZE", "")).isdigit() and int(world_size) > 1:
        raise ThinwireError(
            f"WORLD_SIZE is {world_size} but there is no process group, so each worker would train alone. "
            "Call torch.distributed.init_process_group() first, or pass group=thinwire.SoloGroup()."
        )
    return previous or SoloGroup()
