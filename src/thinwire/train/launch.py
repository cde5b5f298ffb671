"""Starts workers on this machine, on loopback only, and leaves none behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TypeAlias

import torch

from thinwire._utils.console import complain
from thinwire._utils.processes import INTERRUPTED, rank_variables, stop_requests, worker_environment
from thinwire.errors import InputError
from thinwire.train.inputs import Inputs, prepare_tokens
from thinwire.train.mesh import check_shards
from thinwire.train.models import family_of
from thinwire.train.notices import Notices
from thinwire.train.options import MAX_LOCAL_WORKERS, TrainOptions
from thinwire.train.run_folder import RunFolder

Process: TypeAlias = "subprocess.Popen[bytes]"

_GRACE_SECONDS = 10.0  # for the others to report, once a worker has failed


def launch(options: TrainOptions) -> int:
    """Checks everything that it can before it starts a worker. Returns the exit status."""
    with (
        prepared_scratch(options) as scratch,
        local_workers("thinwire.train.worker", scratch, options) as workers,
    ):
        return _supervise(workers)


@contextlib.contextmanager
def prepared_scratch(options: TrainOptions) -> Iterator[Path]:
    """A temporary folder with the tokens and the options, for the workers."""
    _check_capacity(options, options.local_workers)
    with tempfile.TemporaryDirectory(prefix="thinwire-") as name:
        scratch = Path(name)
        Notices(scratch).install()
        family = family_of(asdict(options))
        prepare_tokens(options, family, scratch)
        RunFolder(options.out).check(Inputs(options, family, scratch).required)
        (scratch / "options.json").write_text(json.dumps(asdict(options)))
        yield scratch


@contextlib.contextmanager
def local_workers(module: str, scratch: Path, options: TrainOptions) -> Iterator[list[Process]]:
    workers: list[Process] = []
    try:
        for rank in range(options.local_workers):
            workers.append(_start(module, scratch, rank, options))
        yield workers
    finally:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.wait()


def ask_to_stop(workers: list[Process]) -> None:
    for worker in workers:
        assert worker.stdin is not None
        worker.stdin.close()


def _check_capacity(options: TrainOptions, count: int) -> None:
    if count > MAX_LOCAL_WORKERS:
        raise InputError(f"--workers is at most {MAX_LOCAL_WORKERS}: use torchrun for more")
    check_shards(options, count, count)
    if options.backend == "nccl" and count > torch.cuda.device_count():
        raise InputError(f"--backend nccl needs {count} GPUs, and there are {torch.cuda.device_count()}")
    # A floor: 10 bytes a block parameter for weights, gradients and state, and the blocks' activations.
    activations = 16 * options.batch_size * options.context * options.width
    windows = 16 * options.batch_size * options.accumulation * options.context
    held = 10 * 12 * options.width**2 // options.shard
    needed = count * (options.layers * (held + 2 * activations) + windows)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if not options.uses_cuda and needed > memory:
        raise InputError(
            f"that needs over {needed / 2**30:,.0f} GiB, and this machine has {memory / 2**30:,.0f}: "
            "lower --workers, --layers, --width, --batch-size or --accumulation"
        )


def _start(module: str, scratch: Path, rank: int, options: TrainOptions) -> Process:
    count = options.local_workers
    environment = worker_environment(count, shards_on_cpu=options.shards_on_cpu) | rank_variables(rank, count)
    # -P keeps files in the current folder from shadowing modules. In its own session, a worker does
    # not get the terminal's Ctrl-C halfway through starting.
    command = [sys.executable, "-P", "-m", module, str(scratch)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)


def _supervise(workers: list[Process]) -> int:
    with stop_requests(always=[signal.SIGINT]) as requests:
        asked, deadline = False, float("inf")
        while any(worker.poll() is None for worker in workers) and time.monotonic() < deadline:
            if requests and not asked:
                asked = True
                complain("stopping after this step, with a checkpoint; Ctrl-C again stops at once")
                ask_to_stop(workers)
            if signal.SIGINT in requests[1:]:
                return INTERRUPTED
            if any(worker.poll() not in (None, 0, INTERRUPTED) for worker in workers):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            time.sleep(0.05)
    statuses = [worker.poll() for worker in workers]
    for rank, status in enumerate(statuses):
        if status is not None and status < 0:
            complain(
                f"error: worker {rank} was killed ({signal.strsignal(-status)}); the same command resumes"
            )
    return next((status for status in (0, INTERRUPTED) if set(statuses) == {status}), 1)
