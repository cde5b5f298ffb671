"""One worker process: it takes its device, finds its group, works, and leaves."""

import os
import signal
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils import system
from thinwire._utils.console import say
from thinwire._utils.hashing import hash_json
from thinwire._utils.processes import FAILED, INTERRUPTED, exit_status
from thinwire._utils.shards import SHARD
from thinwire.comm import FixedGroup, Group, SoloGroup, resolve_group, run_on_all
from thinwire.comm.job import job_scope, local_store, start_default_group, take_gpu
from thinwire.comm.transport.addresses import format_address, split_address
from thinwire.elastic import ElasticGroup
from thinwire.errors import ExchangeError, InputError, ThinwireError, warn
from thinwire.train.launcher.meeting import Meeting, invite
from thinwire.train.launcher.mesh import form_mesh, naming_lost_workers
from thinwire.train.launcher.notices import Notices
from thinwire.train.launcher.options import LaunchOptions, leaves_this_machine
from thinwire.train.stopping import Request, StopSignal

LAUNCHER_VARIABLE = "THINWIRE_LAUNCHER"  # tells a worker its launcher's scratch folder and `Meeting`
HAS_GROUP = "has-group"  # a file in the scratch folder, once a worker has met the others


class Ending(IntEnum):
    """How a worker's work has ended. The value is the exit status that its launcher sees."""

    FINISHED = 0
    STOPPED = INTERRUPTED  # with a checkpoint
    LEFT = 3  # and the others may go on. Users see INTERRUPTED
    LOST_A_SHARD = 4  # of its replica, which need not end an elastic run. Users see FAILED
    CRASHED = 5  # with an error that nothing foresaw, so another start may help. Users see FAILED
    TOO_LATE = 6  # to begin the run at a hub, where another machine has begun one with other options


def under_torchrun() -> bool:
    """Whether something else has started the workers."""
    return dist.is_initialized() or all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


class Worker:
    """A worker's place in the run.

    Args:
        scratch: a temporary folder, which the workers of one launcher share.
        meeting: from the launcher of an elastic run.

    Attributes:
        group: all workers, the shards of each replica included.
        replica: the workers that hold this one's model between them.
        mesh: of replicas by shards, if `options.has_mesh`.
        stop: holds this worker's request to stop.
        launcher_id: a random number that the workers of one launcher share.
        has_stepped: whether it has trained since it started, and so has something to save.
        may_print: whether it may be the one that prints the progress on its terminal.
    """

    group: Group

    def __init__(
        self,
        options: LaunchOptions,
        scratch: Path,
        *,
        has_launcher: bool = False,
        meeting: Meeting | None = None,
    ) -> None:
        self.options, self.scratch = options, scratch
        self._has_launcher, self._meeting = has_launcher, meeting
        self._is_one_voter = has_launcher and options.is_one_voter
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.launcher_id = hash_json(str(scratch)) % 2**48  # it must be exact in a float64
        self.may_print = self._has_launcher or self.local_rank == 0
        self.device = torch.device("cpu")
        self.replica: Group = SoloGroup()
        self.mesh: DeviceMesh | None = None
        self.stop = StopSignal(self._leave_unless_training)
        self.has_stepped = self._has_group = self._is_leaving = False

    @property
    def number(self) -> int:
        """Among the members. A worker that joins again gets a new one."""
        return self.group.numbers[self.group.rank] if self.group.is_member else -1

    def run(self, work: Callable[["Worker"], Ending], prepare: Callable[[Path], None]) -> int:
        """Returns the exit status."""
        shared = self.scratch if self._has_launcher else None
        Notices(shared, show=self.may_print).install()
        errors = Notices(shared)  # under torchrun every worker shows its own: all are ended once one exits
        try:
            status = exit_status(lambda: self._run(work, prepare), errors.complain)
        except _EndNow as end:
            if (status := end.args[0]) is Ending.LOST_A_SHARD:
                errors.complain(
                    f"process {os.getpid()} ends, since its replica has lost a shard. Any other replicas go "
                    "on, and --join adds one. If none is left, --elastic resumes from the last checkpoint"
                )
        except Exception:
            if not self._is_one_voter:
                raise
            traceback.print_exc()
            status = Ending.CRASHED
        for_users: dict[int, int] = {Ending.LEFT: INTERRUPTED, Ending.LOST_A_SHARD: FAILED}
        return int(status if self._has_launcher else for_users.get(status, status))

    def introduce_run(self, command: str, words: Sequence[str]) -> None:
        """Says how others can join this elastic run: with `thinwire COMMAND --join ADDRESS WORDS`."""
        group, options, meeting = self.group, self.options, self._meeting
        if not isinstance(group, ElasticGroup) or self.local_rank:
            return
        if not group.is_member:
            say(f"joining {options.join or group.members[0].address}")
            if options.join:
                return
        address = meeting.address if meeting else options.join or group.members[0].address
        if meeting and not options.join and not leaves_this_machine(options.listen, options.announce):
            # On loopback every worker can be reached, and the first may be gone when a joiner comes.
            address = ",".join(dict.fromkeys([address, *(member.address for member in group.members)]))
        invite([[command, "--join", address, *words]], shows_secret=bool(meeting and meeting.made_secret))
        if group.is_member and self._lacks_workers():
            unit = "machines" if self._is_one_voter else "workers"
            say(f"the first step waits for {options.limits.min_workers} {unit}")

    def _lacks_workers(self) -> bool:
        group = self.group
        return isinstance(group, ElasticGroup) and len(set(group.members)) < self.options.limits.min_workers

    def _run(self, work: Callable[["Worker"], Ending], prepare: Callable[[Path], None]) -> Ending:
        ending = None
        with job_scope():  # which must see an error, to abort the process group
            self._start_process_group()  # a signal's handler could not run while torch waits for the others
            if self._has_launcher:  # whose request may also come as this worker exits
                signal.signal(signal.SIGTERM, lambda *_: None)
            with self.stop:
                try:
                    with naming_lost_workers():
                        self._join(prepare)
                        ending = work(self)
                except ExchangeError as error:
                    if not self._has_lost_a_shard():
                        raise
                    raise _EndNow(ending := Ending.LOST_A_SHARD) from error
                finally:
                    self._leave(Ending.LEFT if self._is_leaving else ending)
        return ending

    def _start_process_group(self) -> None:
        options, size = self.options, int(os.environ.get("WORLD_SIZE") or 1)
        if not self._has_launcher:  # what the launcher does for its own workers
            options.check_shards(size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
            if options.shards_on_cpu:
                system.tune_allocator()
            if options.workers not in (None, size):
                warn(f"--workers {options.workers} has no effect: torchrun started {size}")
        if options.uses_cuda:
            self.device = take_gpu(self.local_rank)
        elif options.device == "mps":
            self.device = torch.device("mps", 0)
        # An elastic run needs a process group only to form the one among a replica's shards.
        if (self._has_launcher or under_torchrun()) and (options.has_mesh or not options.is_elastic):
            if not dist.is_initialized():
                store = local_store(self.scratch) if self._has_launcher else None
                start_default_group(options.backend, options.timeout, store, device_id=self.device)
            self.mesh = form_mesh(options, self.device)
        if self.mesh is not None:
            self.replica = FixedGroup(self.mesh.get_group(SHARD))

    def _leave(self, ending: Ending | None) -> None:
        """Tells the other members of an elastic run why this worker goes. None stands for an error."""
        self._is_leaving = True
        if self._has_group and isinstance(self.group, ElasticGroup):
            reasons = {
                None: "it met an error",
                Ending.TOO_LATE: "it has other options",
                Ending.LEFT: f"{'it' if self.options.shard == 1 else 'its replica'} was asked to stop",
                Ending.LOST_A_SHARD: "its replica has lost a shard",
            }
            self.group.close(reasons.get(ending, ""))

    def _join(self, prepare: Callable[[Path], None]) -> None:
        options = self.options
        if self._has_launcher:
            system.follow_launcher(self._stop_for_launcher)
        if options.is_elastic:
            prepare(self.scratch)
            self.group = self._find_elastic_run()
        else:
            self.group = resolve_group(None)
            run_on_all(self.group, "reading the inputs", lambda: prepare(self.scratch), InputError)
        self._has_group = True
        (self.scratch / HAS_GROUP).touch()

    def _find_elastic_run(self) -> ElasticGroup:
        options, shards, meeting = self.options, self.options.shard, self._meeting
        least = -(-options.limits.min_workers // shards)  # the group counts replicas
        arguments: dict[str, Any] = {**asdict(options.limits), "min_workers": least, "mesh": self.mesh}
        if self._is_one_voter:
            return ElasticGroup.from_env(**arguments)
        listen, announce = (meeting or options).listen, (meeting or options).announce
        for name, address in (("listen", listen), ("announce", announce)):
            if address is not None:  # only one worker of a machine can have the port
                arguments[name] = _without_port(address) if self.local_rank else address
        if options.join:
            return ElasticGroup(options.join, **arguments)
        if meeting is None:
            return ElasticGroup.from_env(**arguments)
        rank, size = int(os.environ["RANK"]) // shards, int(os.environ["WORLD_SIZE"]) // shards
        return ElasticGroup(str(meeting.begin), rank=rank, world_size=size, **arguments)

    def _has_lost_a_shard(self) -> bool:
        """In an elastic run, whose other replicas go on."""
        try:
            if self.options.is_elastic:
                self.replica.share("an error", None)
        except ThinwireError as error:
            return isinstance(error, ExchangeError)
        return False

    def _leave_unless_training(self) -> None:
        """Runs in a signal's handler. A joiner has no step to finish, nor has a run that waits to begin."""
        is_member = self._has_group and self.group.is_member
        if not self._is_leaving and not (is_member and (self.has_stepped or not self._lacks_workers())):
            self._is_leaving = True
            raise StopRequest(Ending.LEFT)

    def _stop_for_launcher(self) -> None:
        self.stop.ask(Request.LAUNCHER)
        system.raise_sigterm()  # for the main thread, which may be waiting to join


def _without_port(address: str) -> str:
    return format_address(split_address(address, needs_port=False)[0], 0).removesuffix(":0")


class _EndNow(BaseException):
    """Carries an `Ending`. No `except Exception` on its way may catch it."""


class StopRequest(_EndNow):
    """The other members see this name, if it interrupts a step."""
