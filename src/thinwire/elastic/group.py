"""The group that users pass to an optimizer."""

import atexit
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeVar

import torch
from torch import Tensor

from thinwire.comm.groups import Group, TorchGroup
from thinwire.comm.machine import Machine, MachineError
from thinwire.comm.site import Site
from thinwire.elastic import preemption
from thinwire.elastic.join.state import TrackedState
from thinwire.elastic.member import NO_COLLECTIVES, MemberGroup, closed_error
from thinwire.elastic.membership.lifecycle import create_membership
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Event, Member
from thinwire.elastic.news import News, Work
from thinwire.elastic.rounds import RoundRunner
from thinwire.elastic.settings import Limits, arguments_from_environment
from thinwire.elastic.workers import run_on_workers
from thinwire.errors import InputError

T = TypeVar("T")

_MAX_DESCRIPTION_BYTES = 2**18
_GATHER = "gather_with_step()"


class ElasticGroup(Group):
    """A group that goes on training when a worker dies, freezes or leaves, and that lets new workers join.

    Pass it as an optimizer's `group=`, one optimizer for each group. It replaces `init_process_group`.
    Under `thinwire run`, make it with `ElasticGroup.from_env()`.

    A worker that is new, or was dropped, joins inside its next `optimizer.step()`. It then has the run's
    weights, settings and `optimizer.steps`, so let that count or an `ElasticSampler` drive the loop. Build
    all parameter groups, schedulers and samplers before the first step. A worker leaves cleanly on SIGTERM
    and at the end of the program.

    Args:
        address: HOST:PORT, where rank 0 listens and the others connect. It may be a hub's. A worker that
            joins later may name any reachable member, or several with commas between them.
        rank: counts from 0 among the `world_size` workers that begin the run together. If the run has
            begun already, the worker joins it. With None it only ever joins.
        world_size: how many workers begin the run.
        min_workers: with fewer members, steps wait for others to join. Rank 0's value holds for all.
        heartbeat_timeout: seconds of silence after which a worker is dropped. Rank 0's value holds for all.
        straggler_timeout: seconds for which a worker that is alive may keep the others waiting before it
            is dropped. Rank 0's value holds for all.
        timeout: seconds to wait for the run to begin, for a quorum or for `min_workers`.
        secret: the run's key, which is required off loopback. None reads THINWIRE_SECRET.
        listen: the HOST or HOST:PORT at which this worker accepts connections. 0.0.0.0 and [::] are all
            interfaces. None takes a free port on the interface that leads to `address`.
        announce: the HOST or HOST:PORT that others connect to, if that differs from `listen`, as behind a
            forwarded port.
        mesh: the DeviceMesh of a sharded model. The workers that shard one replica then join and leave
            together, and `rank`, `world_size` and `min_workers` count replicas. Every replica must have
            the same number of shards.
        machine: a Gloo process group of workers on fast links. They average their gradients, share one
            vote, and join and leave together. Only the first uses the network, but all make the same
            calls. `rank`, `world_size` and `min_workers` then count machines.

    Attributes:
        members: one entry for each worker, oldest first. It changes only inside a step or another call
            that all workers make, and in the same way on all.
        is_member: False on a worker that is new or was dropped, until its next step. Until then `save`
            writes nothing, and `load` and `sync_model` involve no other worker.
        rank: this worker's place in `members`. Rank 0 is always a member, so let it write logs and results.
        size: the number of workers. A worker that is not a member yet counts itself last.
        address: the HOST:PORT at which others can join through this worker.
        machine: its `rank` and `size` give this worker's place among those that share its vote.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> with ElasticGroup(address, rank=0, world_size=1) as group:
        ...     optimizer = thinwire.Lion(model.parameters(), group=group)
        ...     while optimizer.steps < 3:
        ...         optimizer.zero_grad()
        ...         model(torch.ones(4)).backward()
        ...         optimizer.step()
    """

    is_elastic = True
    shards: int

    def __init__(
        self,
        address: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        min_workers: int = Limits.min_workers,
        heartbeat_timeout: float = Limits.heartbeat_timeout,
        straggler_timeout: float = Limits.straggler_timeout,
        timeout: float = Limits.timeout,
        secret: str | None = None,
        listen: str | None = None,
        announce: str | None = None,
        mesh: Any = None,
        machine: TorchGroup | Machine | None = None,
    ) -> None:
        limits = Limits(min_workers, heartbeat_timeout, straggler_timeout, timeout)
        self.machine = machine = machine if isinstance(machine, Machine) else Machine(machine)
        if mesh is not None and machine.size > 1:
            raise InputError(
                "mesh= cannot go with machine= or THINWIRE_MACHINE: the workers that shard a replica are one "
                "voter already. Start them with torchrun"
            )
        self.site = site = Site() if mesh is None else Site.of_mesh(mesh)
        self.shards, self._process = site.size, os.getpid()
        self._news = news = News()
        self.work = Work()
        machine.make_news, machine.on_news, machine.on_failure = news.make, news.take, self._leave

        def enter() -> None:
            membership = create_membership(address, rank, world_size, limits, secret, listen, announce, site)
            membership.status.workers = machine.size
            news.member = news.standing = MemberGroup(membership, site)
            if machine.size == 1:
                news.member.before_step = lambda: self.report_work([self.work.take()])

        machine.lead("ElasticGroup()", enter)
        self.tracked = TrackedState({}) if self._news.member is None else self._news.member.tracked
        if machine.size > 1:
            atexit.register(self.close)
            preemption.exit_on_sigterm(self)

    @classmethod
    def from_env(cls, **options: Any) -> Self:
        """Makes the group from the environment variables that `thinwire run` or torchrun has set.

        From torchrun it reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and uses the port above that
        one. With THINWIRE_JOIN=HOST:PORT the worker joins through that member, and needs none of those four.

        Args:
            **options: further arguments of `ElasticGroup`. With a `mesh`, the replicas on its "replica"
                axis begin the run together. If it has no such axis, this one replica begins the run.
        """
        return cls(**{**arguments_from_environment(**options), **options})

    @property
    def member(self) -> MemberGroup:
        """For optimizers and checkpoints. Of a machine's workers, only the first has it."""
        assert self._news.member is not None
        return self._news.member

    @property
    def members(self) -> tuple[Member, ...]:
        return tuple(member for member in self._news.standing.members for _ in range(member.workers))

    @property
    def numbers(self) -> list[int]:
        return [member.number for member in self.members]

    @property
    def rank(self) -> int:  # type: ignore[override]
        place, members = self._news.standing.rank, self._news.standing.members
        return int(place + sum(member.workers - 1 for member in members[:place]) + self.machine.rank)

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self.members) + (0 if self.is_member else self.shards * self.machine.size)

    @property
    def is_member(self) -> bool:  # type: ignore[override]
        return bool(self._news.standing.is_member)

    @property
    def address(self) -> str:
        return str(self._news.standing.address)

    @property
    def data_place(self) -> tuple[int, int]:
        """`rank` and `size` for batches, which the workers of a "tensor" axis share."""
        site = self.site
        replica, replicas = self.rank // site.size, self.size // site.size
        return replica * site.data_size + site.data_index, replicas * site.data_size

    @property
    def planned_data_size(self) -> int:
        """The size in `data_place` with which the run took its first step. It is the same on a joiner."""
        return int(self._news.standing.planned_workers // self.site.size * self.site.data_size)

    @property
    def bytes_sent(self) -> int:  # type: ignore[override]
        """To other machines, by this one."""
        return int(self._news.standing.bytes_sent)

    @property
    def seconds_waited(self) -> float:  # type: ignore[override]
        return float(self._news.standing.seconds_waited)

    @property
    def lineage(self) -> dict[str, Any]:
        """The run, the epoch of its member list, and a hash of every result that this worker has applied."""
        return dict(self._news.standing.lineage)

    def track(self, **objects: Any) -> None:
        """Sends more state to workers that join: a module, or anything with the two state dict methods.

        The optimizer's model, schedulers and GradScaler, an `ElasticSampler` and any model that went through
        `sync_model` are sent without this call. Every worker must track the same names.
        """
        self.tracked.add(objects)

    def track_numbered(self, kind: str, item: Any) -> str:
        return self.tracked.add_numbered(kind, item)

    def require(self, facts: Mapping[str, Any]) -> None:
        """Refuses a joining worker unless it requires the same JSON values, as in `{"data": checksum}`."""
        self.tracked.required.update(facts)

    def describe(self, description: Mapping[str, Any]) -> None:
        """Sets what any process of the run tells one that asks before it joins. It must be JSON."""
        if len(text := json.dumps(dict(description))) > _MAX_DESCRIPTION_BYTES:
            raise InputError(
                f"a run's description is at most {_MAX_DESCRIPTION_BYTES} bytes, not {len(text)}"
            )
        if self.machine.rank == 0:
            self._membership.description = json.loads(text)
            self._membership.announce()

    def report(self, *, loss: float | Tensor | None = None, samples: int | None = None) -> None:
        """Tells `thinwire status` this worker's loss, and the samples of the step that it has just taken."""
        self.work.note(loss, samples)
        if self.machine.size == 1:  # or else the next step gathers them
            self.report_work([self.work.take()])

    def report_work(self, everyones: Sequence[Sequence[Any]]) -> None:
        """On the first worker, with what each of the machine's has taken from its `work`."""
        if any(figure is not None for theirs in everyones for figure in theirs):
            self.member.reporter.note_step(**Work.combine(everyones))

    def take_events(self) -> list[Event]:
        """Returns the joins, leaves and losses since the last call."""
        if self.machine.size == 1:
            return self.member.take_events()
        events, self._news.events = self._news.events, []
        return events

    def close(self, reason: str = "") -> None:
        """Leaves the run, once the others have this worker's last result. They see `reason`."""
        if os.getpid() != self._process:
            return
        atexit.unregister(self.close)
        try:
            if self._news.member is not None:
                self._news.member.close(reason)
        finally:
            self.machine.close(closed_error(self.shards))
            preemption.release_sigterm(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def share(self, topic: str, value: Any) -> list[Any]:
        """Returns every worker's JSON `value`, by rank. All workers call it with the same `topic`.

        A worker that is not a member gets only the values of its own machine.
        """
        ours = self.machine.share(topic, value)
        everyones = self.machine.lead(topic, lambda: self.member.share(topic, ours))
        return [value for theirs in everyones for value in theirs]

    def together(self, topic: str, action: Callable[[Group], T]) -> T:
        """Starts `action` again if a member is lost. A machine that is not a member runs it alone."""
        return self._run(topic, MemberGroup.together, action)

    def across_replicas(self, topic: str, action: Callable[[Group], T]) -> T:
        return self._run(topic, MemberGroup.across_replicas, action)

    def gather_with_step(self, tensor: Tensor, *, is_due: bool = True) -> Callable[[], Tensor | None]:
        as_tensor = functools.partial(torch.tensor, dtype=tensor.dtype, device="cpu")
        rows = as_tensor(self.machine.share(_GATHER, tensor.tolist()))
        finish = None if self._news.member is None else self._news.member.gather_rows(rows, is_due=is_due)

        def fetch() -> Any:
            assert finish is not None
            return None if (gathered := finish()) is None else gathered.tolist()

        @functools.cache
        def result() -> Tensor | None:
            try:
                values = self.machine.lead(_GATHER, fetch)
            except MachineError:
                if finish is None:
                    raise
                return None  # it has left the run, but its loop must still count the step that it took
            return None if values is None else as_tensor(values)

        return result

    def all_to_all(self, rows: Tensor, out: Tensor | None = None) -> NoReturn:
        raise TypeError(NO_COLLECTIVES)

    def broadcast(self, data: Tensor, source: int = 0) -> NoReturn:
        raise TypeError(NO_COLLECTIVES)

    @property
    def _membership(self) -> Membership:
        return self.member._membership

    @property
    def _rounds(self) -> RoundRunner:
        return self.member._rounds

    def _run(self, topic: str, method: Callable[..., Any], action: Callable[[Group], T]) -> T:
        def run(attempt: Callable[[Group, list[int]], None]) -> None:
            method(self.member, topic, lambda members: attempt(members, self.member.workers_of(members)))

        return run_on_workers(self.machine, topic, run, action)

    def _leave(self, reason: str) -> None:
        """The machine has failed. A clean leave shrinks the quorum, so the launcher's SIGTERM must wait."""
        if self._news.member is not None:
            with preemption.uninterrupted():
                self._news.member.close("" if preemption.was_signalled else reason)
