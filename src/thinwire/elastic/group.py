"""The group that users pass to an optimizer."""

import atexit
import os
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from torch import nn

from thinwire.comm.shards import REPLICA
from thinwire.comm.site import Site
from thinwire.elastic import node, preemption
from thinwire.elastic.member import Seat
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Event, Member
from thinwire.elastic.settings import Endpoint, Limits, arguments_from_environment
from thinwire.errors import InputError, ThinwireError


class ElasticGroup(Seat):
    """Workers that go on training when one dies, freezes or leaves, and that let new ones join.

    Pass it as an optimizer's `group=`. It needs no process group, and no worker is special once the run
    has begun. A worker that is not a member, because it is new or was dropped, joins inside its next
    `optimizer.step()`. It comes back with the run's weights, settings and `optimizer.steps`, so let
    that count drive the loop. SIGTERM and the end of the program are a clean leave.

    Args:
        address: HOST:PORT. Rank 0 listens there, and the others call it. A joiner may call any member,
            or several, with commas between them.
        rank: from 0, for the `world_size` workers that begin the run together. If the run has begun
            already, the worker joins it. None only joins.
        world_size: how many workers begin the run.
        min_workers: with fewer, steps wait for others to join. Rank 0's value holds for all, as with
            the next two.
        heartbeat_timeout: seconds of silence after which a worker counts as frozen or cut off.
        straggler_timeout: seconds for which a worker that is alive may keep the others waiting.
        timeout: seconds to wait for the run to begin, for a quorum or for `min_workers`.
        secret: needed off loopback. None reads THINWIRE_SECRET.
        listen: this worker's own HOST or HOST:PORT. None is a free port on the interface that leads
            to `address`.
        mesh: the DeviceMesh of a sharded model. The workers on its axes other than "replica" then come
            and go as one, and `rank`, `world_size` and `min_workers` count such replicas.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> with ElasticGroup(address, rank=0, world_size=1) as group:
        ...     optimizer = thinwire.Lion(model.parameters(), group=group)
        ...     while optimizer.steps < 3:
        ...         optimizer.zero_grad()
        ...         model(torch.ones(4)).backward()
        ...         optimizer.step()
    """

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
        mesh: Any = None,
    ) -> None:
        limits, founder = Limits(min_workers, heartbeat_timeout, straggler_timeout, timeout), None
        site = Site() if mesh is None else Site.of_mesh(mesh)
        if rank is not None or world_size is not None:
            if not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
                raise InputError(f"rank must be from 0 to world_size - 1, not {rank!r} of {world_size!r}")
            founder = [rank * site.size + site.index, world_size * site.size]
        leads = site.index == 0  # the other shards may be on the same machine
        endpoint = Endpoint.choose(address, listen, secret, is_first=leads and rank == 0, takes_port=leads)
        membership = Membership(endpoint, limits, founder, site.size)
        super().__init__(membership, site)
        membership.status.shard = site.index
        replica = [
            Member(*entry) for entry in site.share("ElasticGroup()", [membership.id, membership.address])
        ]
        membership.siblings = [member for member in replica if member.id != membership.id]
        self._process = os.getpid()
        node.find_run(membership)
        self._take_seat()
        atexit.register(self.close)
        preemption.exit_on_sigterm(self)

    @classmethod
    def from_env(cls, **options: Any) -> Self:
        """Reads torchrun's RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and uses the port above that one.

        THINWIRE_PORT gives another port, and THINWIRE_LISTEN gives `listen`. With THINWIRE_JOIN=HOST:PORT
        the worker joins through that member, and needs none of the others. `options` go to the constructor.
        With a `mesh`, its "replica" axis begins the run, or if it has none this one replica does.
        """
        arguments, mesh = arguments_from_environment(), options.get("mesh")
        if mesh is not None and "rank" in arguments:
            arguments.update(rank=0, world_size=1)
            if REPLICA in (getattr(mesh, "mesh_dim_names", None) or ()):
                arguments.update(rank=mesh.get_local_rank(REPLICA), world_size=mesh[REPLICA].size())
        return cls(**{**arguments, **options})

    @property
    def address(self) -> str:
        """The HOST:PORT at which others can join through this worker."""
        return self._membership.address

    @property
    def lineage(self) -> dict[str, Any]:
        """The run, the epoch of its member list, and a hash of every result that this worker has applied."""
        status, history = self._membership.status, self._rounds.ledger.history
        return {"run": status.run, "epoch": status.epoch, "history": f"{history:016x}"}

    def track(self, **objects: Any) -> None:
        """Gives joiners more state: modules, or anything with `state_dict` and `load_state_dict`.

        The optimizer's schedulers and GradScaler, an `ElasticSampler` and a model that went through
        `sync_model` need no such call. Every worker must track the same names.
        """
        for name, item in objects.items():
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise TypeError(
                    f"{name} is a {type(item).__name__}, which has no state_dict and load_state_dict"
                )
        self._tracked.objects.update(objects)

    def require(self, facts: Mapping[str, Any]) -> None:
        """Refuses joiners that do not require the same values under these names. They must be JSON."""
        self._tracked.required.update(facts)

    def take_events(self) -> list[Event]:
        """The changes of members since the last call."""
        return self._membership.take_events()

    def close(self, reason: str = "") -> None:
        """Leaves the run, once the others have this worker's last result. They see `reason`."""
        if os.getpid() != self._process:
            return
        atexit.unregister(self.close)
        savers = "group=thinwire.SoloGroup()"
        if self.shards > 1:
            savers = 'as group= all the workers of its replica, such as mesh.get_group("shard")'
        closed = f"this worker has left the run. Its state is intact: to save it, pass {savers}"
        try:
            node.leave(
                self._membership, str(reason) or ("it got SIGTERM" if preemption.was_signalled else "")
            )
            if self._rounds.session is None:  # its thread may need the channel to finish connecting
                self._rounds.join_threads()
        finally:
            self._membership.stop(ThinwireError(closed))
            preemption.release_sigterm(self)
        self._rounds.join_threads()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def note_model(self, model: nn.Module) -> None:
        self._track_as("model", model)

    def _track_as(self, kind: str, item: Any) -> str:
        """Names objects by their order, which is the same on workers that run the same program."""
        objects = self._tracked.objects
        names = (kind if count == 1 else f"{kind} {count}" for count in range(1, len(objects) + 2))
        name = next(name for name in names if objects.get(name, item) is item)
        objects[name] = item
        return name
