"""One worker process of `thinwire train --elastic`. Only shards make a torch process group."""

import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils.console import say
from thinwire._utils.processes import INTERRUPTED, STOP_SIGNALS
from thinwire.comm.job import local_store
from thinwire.elastic import ElasticGroup
from thinwire.elastic.settings import split_address
from thinwire.errors import ExchangeError, InputError, ThinwireError, warn
from thinwire.train.inputs import Inputs, prepare_tokens
from thinwire.train.leader import TERMINALS, ElasticCrew, Post, Request
from thinwire.train.loop import Ending, Training
from thinwire.train.mesh import choose_device, form_mesh, process_group, replica_in
from thinwire.train.models import family_of
from thinwire.train.notices import Notices
from thinwire.train.options import TrainOptions
from thinwire.train.run_folder import RunFolder
from thinwire.train.worker import fit_torchrun

LEFT = 3  # tells the launcher that the run goes on. Users see INTERRUPTED
BEREFT = 4  # another shard of its replica is gone, which need not end the run. Users see 1
FOUND_RUN = "found-run"  # a file in the scratch folder
_STATUS = {Ending.FINISHED: 0, Ending.STOPPED: INTERRUPTED, Ending.LEFT: LEFT}


@dataclass(frozen=True)
class Plan:
    """What a launcher tells its workers."""

    address: str  # of the run
    terminal: int

    def write(self, scratch: Path) -> None:
        (scratch / "plan.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, scratch: Path) -> "Plan":
        return cls(**json.loads((scratch / "plan.json").read_text()))


def new_terminal() -> int:
    return random.SystemRandom().randrange(TERMINALS)


def work_under_torchrun(options: TrainOptions) -> int:
    fit_torchrun(options)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    Notices(show=local_rank == 0).install()
    if options.workers not in (None, int(os.environ["WORLD_SIZE"])):
        warn(f"--workers {options.workers} has no effect: torchrun started {os.environ['WORLD_SIZE']}")
    with tempfile.TemporaryDirectory(prefix="thinwire-") as scratch:
        post = Post(local_rank, new_terminal(), may_speak=local_rank == 0)
        status = _Worker(options, Path(scratch), post, None).run(Notices())  # an error may be ours alone
    return {LEFT: INTERRUPTED, BEREFT: 1}.get(status, status)


def _work_under_launcher(scratch: Path) -> int:
    notices, plan = Notices(scratch), Plan.read(scratch)
    notices.install()
    options = TrainOptions.from_values(json.loads((scratch / "options.json").read_text()))
    return _Worker(options, scratch, Post(int(os.environ["LOCAL_RANK"]), plan.terminal), plan).run(notices)


class _Worker:
    def __init__(self, options: TrainOptions, scratch: Path, post: Post, plan: Plan | None) -> None:
        self._options, self._scratch, self._post, self._plan = options, scratch, post, plan
        self._group: ElasticGroup | None = None
        self._mesh: DeviceMesh | None = None
        self._exits = contextlib.ExitStack()

    def run(self, errors: Notices) -> int:
        reason = "it met an error"
        asked = f"{'it' if self._options.shard == 1 else 'its replica'} was asked to stop"
        has_lost_a_shard = False
        try:
            with self._exits:  # it must see an error, to abort the process group
                try:
                    self._listen_for_requests()
                    ending = self._train()
                    reason = asked if ending is Ending.LEFT else ""
                except SystemExit as stop:
                    reason = asked
                    raise SystemExit(LEFT) from stop
                except ExchangeError:
                    if has_lost_a_shard := self._has_lost_a_shard():
                        reason = "its replica has lost a shard"
                    raise
                finally:
                    for number in STOP_SIGNALS:  # it is on its way
                        signal.signal(number, signal.SIG_IGN)
                    if self._group is not None:
                        self._group.close(reason)
        except SystemExit:
            return LEFT
        except (InputError, ThinwireError, OSError) as error:
            if not has_lost_a_shard:
                errors.complain(f"error: {error}")
                return 1
            errors.complain(
                f"process {os.getpid()} ends, since {reason}. Any other replicas go on, and --join adds one. "
                "If none is left, --elastic resumes from the last checkpoint"
            )
            return BEREFT
        return _STATUS[ending]

    def _has_lost_a_shard(self) -> bool:
        try:
            replica_in(self._mesh).share("an error", None)
        except ThinwireError as error:
            return isinstance(error, ExchangeError)
        return False

    def _train(self) -> Ending:
        options, scratch, post = self._options, self._scratch, self._post
        device, family = choose_device(options, post.local_rank), family_of(asdict(options))
        if options.shard > 1:  # of all these groups, only the replica's own is used once the run begins
            store = None if self._plan is None else local_store(scratch)
            self._exits.enter_context(process_group(options, device, store))
            self._mesh = form_mesh(options, device)
        if self._plan is None:  # a launcher does this for its own workers
            prepare_tokens(options, family, scratch)
        inputs = Inputs(options, family, scratch)
        if self._plan is None:
            RunFolder(options.out).check(inputs.required)
        self._group = group = self._find_run()
        (scratch / FOUND_RUN).touch()
        if post.local_rank == 0:
            addresses = ",".join(member.address for member in group.members)
            say(f"others can join with --join {addresses}" if group.is_member else f"joining {addresses}")
            if group.is_member and group.size < options.limits.min_workers:
                say(f"the first step waits for {options.limits.min_workers} workers")
        return Training(inputs, ElasticCrew(group, post), device, self._mesh).run()

    def _find_run(self) -> ElasticGroup:
        options, shards = self._options, self._options.shard
        least = -(-options.limits.min_workers // shards)  # the group counts replicas
        arguments: dict[str, Any] = {**asdict(options.limits), "min_workers": least, "mesh": self._mesh}
        own = options.listen if options.join or self._plan is None else self._plan.address
        if own is not None:  # only one worker of a machine can have the port
            has_port = split_address(own, needs_port=False)[1] > 0
            arguments["listen"] = own.rpartition(":")[0] if has_port and self._post.local_rank else own
        if options.join:
            return ElasticGroup(options.join, **arguments)
        if self._plan is None:
            return ElasticGroup.from_env(**arguments)
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return ElasticGroup(self._plan.address, rank=rank // shards, world_size=size // shards, **arguments)

    def _listen_for_requests(self) -> None:
        def on_signal(*_: object) -> None:
            self._post.request = max(self._post.request, Request.SIGNAL)
            if self._group is None or not self._group.is_member:  # it has no step to finish
                raise SystemExit

        def on_end_of_input() -> None:
            os.read(sys.stdin.fileno(), 1)
            self._post.request = Request.LAUNCHER
            os.kill(os.getpid(), signal.SIGINT)

        for number in STOP_SIGNALS:
            is_ours = number == signal.SIGINT and self._plan is not None
            if is_ours or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, on_signal)
        if self._plan is not None:  # the launcher closes our input, which also happens if it is killed
            threading.Thread(target=on_end_of_input, daemon=True).start()


if __name__ == "__main__":
    sys.exit(_work_under_launcher(Path(sys.argv[1])))
