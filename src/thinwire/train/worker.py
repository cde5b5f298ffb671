"""One worker process of `thinwire train`: it joins the job, trains and leaves."""

import json
import os
import signal
import sys
import tempfile
import threading
from dataclasses import asdict
from pathlib import Path

import torch.distributed as dist

from thinwire._utils.console import complain
from thinwire._utils.processes import INTERRUPTED, STOP_SIGNALS, tune_allocator
from thinwire.comm import resolve_group, run_on_all
from thinwire.comm.job import local_store
from thinwire.errors import InputError, ThinwireError, warn
from thinwire.train.inputs import Inputs, prepare_tokens
from thinwire.train.leader import Crew, Post, Request
from thinwire.train.loop import Ending, Training
from thinwire.train.mesh import check_shards, choose_device, form_mesh, process_group
from thinwire.train.models import family_of
from thinwire.train.notices import Notices
from thinwire.train.options import TrainOptions


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def fit_torchrun(options: TrainOptions) -> None:
    """Does for this worker what a launcher does before it starts any."""
    check_shards(options, int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if options.shards_on_cpu:
        tune_allocator()


def join_torchrun(options: TrainOptions) -> int:
    fit_torchrun(options)
    with tempfile.TemporaryDirectory(prefix="thinwire-") as scratch:
        return _work(options, Path(scratch), None, Post(int(os.environ.get("LOCAL_RANK", 0))))


def _join_launcher(scratch: Path) -> int:
    """The launcher asks for a stop by closing our input, which also happens if it is killed."""
    post = Post(int(os.environ["LOCAL_RANK"]))

    def stop_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        post.request = Request.LAUNCHER

    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    options = TrainOptions.from_values(json.loads((scratch / "options.json").read_text()))
    return _work(options, scratch, local_store(scratch), post)


def _work(options: TrainOptions, scratch: Path, store: dist.Store | None, post: Post) -> int:
    size = int(os.environ["WORLD_SIZE"])
    Notices(scratch, show=post.local_rank == 0).install()
    if options.workers not in (None, size):
        warn(f"--workers {options.workers} has no effect: torchrun started {size}")
    device = choose_device(options, post.local_rank)
    try:
        with process_group(options, device, store):
            for number in STOP_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, lambda *_: setattr(post, "request", Request.SIGNAL))
            group, mesh, families = resolve_group(None), form_mesh(options, device), []

            def prepare() -> None:
                families.append(family_of(asdict(options)))
                if store is None:  # the launcher has done it for its own workers
                    prepare_tokens(options, families[0], scratch)

            run_on_all(group, "reading the data", prepare, InputError)
            ending = Training(Inputs(options, families[0], scratch), Crew(group, post), device, mesh).run()
        return 0 if ending is Ending.FINISHED else INTERRUPTED
    except (InputError, ThinwireError, OSError) as error:
        if post.local_rank == 0 or isinstance(error, OSError):  # the others reach every worker
            complain(f"error: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(_join_launcher(Path(sys.argv[1])))
