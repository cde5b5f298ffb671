"""A worker alone, or the fixed members of a torch process group."""

import functools
import json
import os
import struct
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.comm.reductions import Reducing, Reduction
from thinwire.comm.roll_call import roll_call_of, share_roll_call
from thinwire.comm.transport import gloo
from thinwire.comm.transport.collectives import DESTROYED, Collective, Transport, describe_loss
from thinwire.errors import ExchangeError, MismatchError, ThinwireError, first_line

T = TypeVar("T")

Pending: TypeAlias = Callable[[], Tensor]
"""A collective under way. Calling it waits, and returns the result. It may be called again."""

TorchGroup: TypeAlias = dist.ProcessGroup | gloo.BareGroup
GroupLike: TypeAlias = "Group | TorchGroup | None"

_WATCH_SECONDS = 0.1
_SHORT_VALUE_BYTES = 64
# A topic, the member's timeout, a value's length, and its start.
_ANNOUNCEMENT = struct.Struct(f"<56sfI{_SHORT_VALUE_BYTES}s")


class _PendingRows:
    def __init__(self, collective: Collective, wait: Callable[[dist.Work], None], result: Tensor) -> None:
        self._collective, self._wait, self._result = collective, wait, result

    def is_done(self) -> bool:
        # On a GPU it is a stream that waits, so the host need not care.
        return not self._result.is_cpu or all(work.is_completed() for work in self._collective.works)

    def __call__(self) -> Tensor:
        for work in self._collective.works:
            self._wait(work)
        self._collective.finish()
        if self._result.is_cpu:  # else the next caller's stream must wait too
            self._collective = Collective([])
        return self._result


def has_arrived(pending: Pending) -> bool:
    """Whether calling it would return at once."""
    return getattr(pending, "is_done", lambda: True)()


class Group(ABC):
    """The workers that hold replicas of the same parameters.

    Attributes:
        is_elastic: whether its members can change.
        has_owners: whether some members cannot meet, so that other processes `reduce` their values for them.
        device: where tensors travel from, and where results arrive.
        bytes_sent: payload that this worker has sent, without the transport's own headers.
        seconds_waited: time that it has spent blocked on the others.
    """

    rank = 0
    size = 1
    is_member = True
    is_elastic = False
    has_owners = False
    shards: int | None = None  # the members to a replica, in a group that has all the shards of each
    device = torch.device("cpu")
    bytes_sent = 0
    seconds_waited = 0.0

    @property
    def numbers(self) -> list[int]:
        """By rank, the number under which each member is known for the whole run."""
        return list(range(self.size))

    @property
    def lineage(self) -> dict[str, Any] | None:
        """What tells apart two histories of an elastic run. Other groups have only one."""
        return None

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

    def reduce(self, values: Tensor, reduction: Reduction | None) -> Reducing:
        """Sends each slice of `values` to its owner. Without a `reduction`, they wait there for one."""
        raise TypeError("only a group that has owners can reduce")

    def swap(self, parts: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """`all_to_all` for flat uint8 tensors of any lengths."""
        raise TypeError(f"a {type(self).__name__} sends only equal parts")

    def gather_unequal(self, data: Tensor, lengths: Sequence[int]) -> Pending:
        """Joins the members' flat uint8 tensors, which have these `lengths`."""
        pending = self.swap([data] * self.size)
        return lambda: torch.cat(pending())

    def gather_with_step(self, tensor: Tensor, *, is_due: bool = True) -> Callable[[], Tensor | None]:
        """`all_gather` for a few numbers, such as a loss. Call it before a step, and its result after.

        The result is None on a worker that is not a member. Unless all say that it `is_due`, it may be None
        on all, so that a step which exchanges nothing waits for nobody.
        """
        return self.all_gather(tensor) if is_due else lambda: None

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

    def twin(self, *, may_idle: bool = False) -> "Group":
        """The same members, on connections of their own that carry host tensors. All must call it.

        Args:
            may_idle: its timeout counts only during `outwait`.
        """
        raise TypeError(f"a {type(self).__name__} has no twin")

    def outwait(self, has_ended: Callable[[float], bool]) -> None:  # noqa: B027 (only a twin has to watch)
        """For a thread that needs another's work on a twin. `has_ended` waits for up to so many seconds."""

    def cut(self, reason: str) -> None:  # noqa: B027 (a worker alone has nothing to cut)
        """Makes a twin's collectives fail at once, on all members. For any thread."""

    def track(self, **objects: Any) -> None:  # noqa: B027 (only a group that admits workers cares)
        """Names more state for workers that join."""

    def track_numbered(self, kind: str, item: Any) -> str:
        """As `track`, under the first free name of "KIND", "KIND 2" and so on, which it returns."""
        return kind

    def require(self, facts: Mapping[str, Any]) -> None:  # noqa: B027
        """Sets conditions on workers that join."""


class SoloGroup(Group):
    """A group of this worker alone, which never communicates, even inside a distributed job.

    Give it to an optimizer to train alone, or to `save` and `load` to involve no other worker.

    Examples:
        >>> optimizer = thinwire.Lion(torch.nn.Linear(4, 1).parameters(), group=SoloGroup())
    """

    def is_same(self, other: Group) -> bool:
        return isinstance(other, SoloGroup)

    def twin(self, *, may_idle: bool = False) -> Group:
        return SoloGroup()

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

    def __init__(self, process_group: TorchGroup, near: Tensor | None = None) -> None:
        self.rank, self.size = process_group.rank(), process_group.size()
        # Holding the default group would keep its sockets open after destroy_process_group(),
        # and the others would wait for a worker that has left.
        self._held = None if process_group is dist.group.WORLD else process_group
        self._reference = weakref.ref(process_group)
        self._transport = gloo.transport_of(process_group) or Transport(process_group)
        self._roll_call = roll_call_of(process_group)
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

    def twin(self, *, may_idle: bool = False) -> Group:
        if self.size == 1:
            return SoloGroup()
        share = functools.partial(self.share, "opening more connections")
        try:
            twin, timeout = gloo.connect_twin(self.process_group, share, may_idle=may_idle)
        except ThinwireError:
            raise
        except RuntimeError as error:
            raise ExchangeError(
                f"the workers could not connect for exchanges in the background: set "
                f"{gloo.INTERFACE_VARIABLE} to the interface that leads to the others. {first_line(error)}"
            ) from error
        share_roll_call(self.process_group, twin)
        return _IdlingTwin(twin, timeout) if may_idle else FixedGroup(twin)

    def cut(self, reason: str) -> None:
        gloo.cut(self.process_group, reason)

    def all_to_all(self, rows: Tensor, out: Tensor | None = None) -> Pending:
        sent = rows.to(self.device)
        received = sent.new_empty(sent.shape) if out is None else out
        collective = self._transport.all_to_all(sent, received)
        self.bytes_sent += sent[0].nbytes * (self.size - 1)
        return _PendingRows(collective, self._wait, received)

    def broadcast(self, data: Tensor, source: int = 0) -> Tensor:
        data = data.to(self.device)
        if self._transport.needs_timeouts(data):
            self._announce("a broadcast", b"")
        for work in self._transport.broadcast(data, source):
            self._wait(work)
        if self.rank == source:
            self.bytes_sent += data.nbytes * (self.size - 1)
        return data

    def share(self, topic: str, value: Any) -> list[Any]:
        payload = json.dumps(value).encode()
        lengths, values = self._announce(topic, payload)
        if max(lengths) > _SHORT_VALUE_BYTES:
            values = _rows_of(self.all_gather(_tensor_of(payload.ljust(max(lengths))))())
        return [json.loads(padded[:length]) for padded, length in zip(values, lengths, strict=True)]

    def _announce(self, topic: str, payload: bytes) -> tuple[tuple[int, ...], tuple[bytes, ...]]:
        """Returns the length and the start of every member's payload, in a message of a fixed size."""
        own = _ANNOUNCEMENT.pack(topic.encode(), self._transport.timeout, len(payload), payload)
        sent = _tensor_of(own).to(self.device)
        received = sent.new_empty(self.size, len(sent))
        for work in self._transport.announce(sent, received):
            self._wait(work)
        self.bytes_sent += len(own) * (self.size - 1)
        topics, timeouts, lengths, starts = zip(*map(_ANNOUNCEMENT.unpack, _rows_of(received)), strict=True)
        self._transport.agree(timeouts)
        require_same_activity([name.rstrip(b"\0").decode(errors="replace") for name in topics])
        return lengths, starts

    def _wait(self, work: dist.Work) -> None:
        began = time.monotonic()
        try:
            while not self._transport.wait(work):
                self._roll_call.note_wait(max(began, gloo.moved_at(self.process_group)))
        finally:
            self.seconds_waited += time.monotonic() - began
            self._roll_call.note_exchange()


class _IdlingTwin(FixedGroup):
    """One member may begin an exchange just before all pause, as to evaluate, and another just after."""

    def __init__(self, process_group: TorchGroup, timeout: float) -> None:
        super().__init__(process_group)
        self._timeout, self._moved_at = timeout, 0.0

    def outwait(self, has_ended: Callable[[float], bool]) -> None:
        began = time.monotonic()
        while not has_ended(_WATCH_SECONDS):
            silent_since = max(began, self._moved_at, gloo.moved_at(self.process_group))
            if time.monotonic() - silent_since > self._timeout:
                detail = f"timed out after {self._timeout:g} s of silence"
                self.cut(describe_loss("did not answer in time", detail))
                return
            self._roll_call.note_wait(silent_since)
        self._roll_call.note_exchange()

    def _wait(self, work: dist.Work) -> None:
        while not self._transport.wait(work):
            pass
        self._moved_at = time.monotonic()


def _tensor_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _rows_of(rows: Tensor) -> tuple[bytes, ...]:
    return tuple(row.tobytes() for row in rows.cpu().numpy())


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
    if isinstance(group, TorchGroup):
        unchanged = isinstance(previous, FixedGroup) and previous.process_group is group
        return previous if previous and unchanged else FixedGroup(group, near)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this worker is not a member of the process group passed as group=")
    if group is not None:
        raise TypeError(
            f"group= takes a torch process group, an ElasticGroup or None, not a {type(group).__name__}"
        )
    if previous and previous.size > 1:
        raise ExchangeError(DESTROYED)
    if (world_size := os.environ.get("WORLD_SIZE", "")).isdigit() and int(world_size) > 1:
        raise ThinwireError(
            f"WORLD_SIZE is {world_size} but there is no process group, so each worker would train alone. "
            "Call torch.distributed.init_process_group() first, or pass group=thinwire.SoloGroup()."
        )
    return previous or SoloGroup()
