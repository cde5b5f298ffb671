"""Starts workers on this machine, watches over them, and leaves none behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from thinwire._utils.console import complain
from thinwire._utils.processes import FAILED, INTERRUPTED, MMAP_BYTES, MMAP_VARIABLE, REFUSED
from thinwire.comm.job import LOOPBACK_VARIABLES
from thinwire.comm.transport.addresses import Endpoint, reserve_address, resolve
from thinwire.errors import InputError, warn
from thinwire.train.launcher.notices import Notices
from thinwire.train.launcher.options import LaunchOptions
from thinwire.train.launcher.witness import local_witness
from thinwire.train.launcher.worker import HAS_GROUP, LAUNCHER_VARIABLE, Ending
from thinwire.train.stopping import StopSignal

MAX_LOCAL_WORKERS = 64
_SECONDS_TO_REPORT = 10.0  # for the other workers of a fixed run, once one has failed
_SECONDS_TO_LEAVE = 3.0  # for the other workers of an elastic run, once it is over


def run_local_workers(
    options: LaunchOptions, command: Sequence[str], scratch: Path, prepare: Callable[[Path], None]
) -> int:
    """Checks all that it can before it starts a worker. Returns the exit status."""
    _check_machine(options)
    Notices(scratch).install()
    is_preparing = True

    def interrupt() -> None:
        if is_preparing:  # there is no step to finish, and unwinding removes the scratch folder
            raise KeyboardInterrupt

    with StopSignal(interrupt, always=[signal.SIGINT]) as stop:
        prepare(scratch)
        is_preparing = False
        return _run_workers(options, command, scratch, stop)


def _run_workers(options: LaunchOptions, command: Sequence[str], scratch: Path, stop: StopSignal) -> int:
    count = options.local_workers
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(_address_of_run(options))
        environment = {  # the user's variables hold, but none takes a worker off loopback
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
            **({MMAP_VARIABLE: str(MMAP_BYTES)} if options.shards_on_cpu else {}),
            **os.environ,
            **LOOPBACK_VARIABLES,
            "WORLD_SIZE": str(count),
            LAUNCHER_VARIABLE: json.dumps([str(scratch), address]),
        }
        if options.is_elastic and not options.join:
            stack.enter_context(local_witness(address, count, options.limits, (scratch / HAS_GROUP).exists))
        workers: list[subprocess.Popen[bytes]] = []
        stack.callback(_kill, workers)
        for rank in map(str, range(count)):
            # -P keeps files in the current folder from shadowing modules. In its own session, a worker
            # does not get the terminal's Ctrl-C halfway through starting.
            worker = subprocess.Popen(
                [sys.executable, "-P", *command],
                env=environment | {"RANK": rank, "LOCAL_RANK": rank},
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            workers.append(worker)
        return _supervise(dict(enumerate(workers)), stop, scratch, options)


def _kill(workers: list[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.wait()


def _check_machine(options: LaunchOptions) -> None:
    count = options.local_workers
    if count > MAX_LOCAL_WORKERS:
        raise InputError(f"--workers is at most {MAX_LOCAL_WORKERS}: use torchrun for more")
    options.check_shards(count, count)
    if options.backend == "nccl" and count > (gpus := torch.cuda.device_count()):
        raise InputError(f"under NCCL {count} workers need a GPU each, and there are {gpus}: lower --workers")
    for name, flag in (("JOIN", "--join"), ("LISTEN", "--listen"), ("PORT", "--listen")):
        if options.is_elastic and os.environ.get(f"THINWIRE_{name}"):
            warn(f"THINWIRE_{name} has no effect without torchrun's variables: use {flag}")
    with _address_of_run(options):
        pass  # preparing may take long, so the address is checked first and chosen after


@contextlib.contextmanager
def _address_of_run(options: LaunchOptions) -> Iterator[str]:
    """A fixed run has none. Raises for a bad address, a missing secret or a port that is taken."""
    if not options.is_elastic:
        yield ""
    elif options.join:
        endpoint = Endpoint.choose(options.join, options.listen, None, is_first=False)
        with reserve_address(endpoint.host, endpoint.port):
            yield options.join
    else:
        with reserve_address(*resolve(options.listen or "127.0.0.1", needs_port=False)) as address:
            Endpoint.choose(address, None, None, is_first=True)
            yield address


def _supervise(
    running: dict[int, subprocess.Popen[bytes]], stop: StopSignal, scratch: Path, options: LaunchOptions
) -> int:
    """Waits for the workers, which are listed by rank, and passes a request to stop on to them."""
    statuses, has_asked, last_needed = set[int](), False, time.monotonic()
    while running:
        time.sleep(0.05)
        for rank in [rank for rank, worker in running.items() if worker.poll() is not None]:
            worker = running.pop(rank)
            statuses.add(worker.returncode)
            if worker.returncode < 0:
                killed = f"was killed ({signal.strsignal(-worker.returncode)})"
                if options.is_elastic:  # whose members have numbers of their own
                    complain(f"process {worker.pid} {killed}")
                else:
                    complain(f"error: worker {rank} {killed}; the same command resumes")
        if not (scratch / HAS_GROUP).exists():
            if stop.request:
                return INTERRUPTED
            if statuses and (options.shard > 1 or not options.join):  # the others would wait for it
                complain(f"error: a worker ended before {'joining' if options.join else 'the run began'}")
                return FAILED
        elif stop.request and not has_asked:
            has_asked = True
            complain("this machine's workers stop after this step; Ctrl-C again stops them at once")
            for worker in running.values():
                assert worker.stdin is not None
                worker.stdin.close()

        is_over = bool(statuses & {0, INTERRUPTED})
        if not options.is_elastic:
            is_needed = not statuses
            patience = _SECONDS_TO_REPORT if statuses - {0, INTERRUPTED} else options.timeout
        else:  # workers that are all frozen may yet wake and go on, but nothing waits for ever
            is_needed = not is_over and not all(map(_is_frozen, running.values()))
            patience = _SECONDS_TO_LEAVE if is_over or has_asked or FAILED in statuses else options.timeout
        if is_needed:
            last_needed = time.monotonic()
        elif running and time.monotonic() - last_needed > patience:
            complain(f"ending the workers that are frozen or still wait for the others: {len(running)}")
            break
    return _status_of_run(statuses, is_elastic=options.is_elastic)


def _status_of_run(statuses: set[int], *, is_elastic: bool) -> int:
    """An elastic run has ended well if it did so on any worker, and a fixed run if it did on all."""
    for status in (0, INTERRUPTED):
        if status in statuses and (is_elastic or len(statuses) == 1):
            return status
    if REFUSED in statuses:
        return REFUSED
    return INTERRUPTED if Ending.LEFT in statuses and FAILED not in statuses else FAILED


def _is_frozen(worker: subprocess.Popen[bytes]) -> bool:
    if hasattr(os, "waitid"):  # macOS has it from Python 3.13
        with contextlib.suppress(ChildProcessError):
            return os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False
