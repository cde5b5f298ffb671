"""Starts the local workers of an elastic run, keeps the survivors going, and leaves none behind."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

from thinwire._utils.console import complain
from thinwire._utils.processes import INTERRUPTED, stop_requests
from thinwire.cli.witness import local_witness
from thinwire.elastic.settings import Endpoint, family_of, format_address, resolve
from thinwire.errors import InputError, warn
from thinwire.train.elastic_worker import FOUND_RUN, LEFT, Plan, new_terminal
from thinwire.train.launch import Process, ask_to_stop, local_workers, prepared_scratch
from thinwire.train.options import TrainOptions

_GRACE_SECONDS = 3.0  # for the others to leave, once the run is over


def launch_elastic(options: TrainOptions) -> int:
    """Checks everything that it can before it starts a worker. Returns the exit status."""
    for name, flag in (("JOIN", "--join"), ("LISTEN", "--listen"), ("PORT", "--listen")):
        if os.environ.get(f"THINWIRE_{name}"):
            warn(f"THINWIRE_{name} has no effect without torchrun's variables: use {flag}")
    count, limits = options.local_workers, options.limits
    _address_of_run(options)  # reading the data may take long, so it is checked first and chosen after
    with prepared_scratch(options) as scratch, contextlib.ExitStack() as stack:
        address = _address_of_run(options)
        Plan(address, new_terminal()).write(scratch)
        if not options.join:
            stack.enter_context(local_witness(address, count, limits.heartbeat_timeout, limits.timeout))
        workers = stack.enter_context(local_workers("thinwire.train.elastic_worker", scratch, options))
        return _supervise(workers, scratch, options)


def _address_of_run(options: TrainOptions) -> str:
    """Raises for a bad address, a missing secret or a port that is taken."""
    if options.join:
        endpoint = Endpoint.choose(options.join, options.listen, None, is_first=False)
        _free_address(endpoint.host, endpoint.port)
        return options.join
    address = _free_address(*resolve(options.listen or "127.0.0.1", needs_port=False))
    Endpoint.choose(address, None, None, is_first=True)
    return address


def _free_address(host: str, port: int) -> str:
    with socket.socket(family_of(host)) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            where = format_address(host, port) if port else host
            raise InputError(f"cannot listen on {where}: {error.strerror}") from None
        return format_address(host, probe.getsockname()[1])


def _supervise(workers: list[Process], scratch: Path, options: TrainOptions) -> int:
    running, statuses = list(workers), set[int]()
    asked, last_needed = False, time.monotonic()
    with stop_requests(always=[signal.SIGINT]) as requests:
        while running:
            has_begun = (scratch / FOUND_RUN).exists()
            if signal.SIGINT in requests[1:] or (requests and not has_begun):
                return INTERRUPTED
            if requests and not asked:
                asked = True
                complain("this machine's workers stop after this step; Ctrl-C again stops them at once")
                ask_to_stop(workers)
            for worker in [worker for worker in running if worker.poll() is not None]:
                running.remove(worker)
                statuses.add(worker.returncode)
                if worker.returncode < 0:
                    complain(f"process {worker.pid} was killed ({signal.strsignal(-worker.returncode)})")
            if statuses and not has_begun and (options.shard > 1 or not options.join):  # the rest would wait
                complain(f"error: a worker ended before {'joining' if options.join else 'the run began'}")
                return 1
            is_over = bool(statuses & {0, INTERRUPTED})
            if not is_over and not all(map(_is_frozen, running)):
                last_needed = time.monotonic()
            # Workers that are all frozen may yet wake and go on, but nothing waits for ever.
            patience = _GRACE_SECONDS if is_over or asked or 1 in statuses else options.timeout
            if running and time.monotonic() - last_needed > patience:
                complain(f"ending the workers that are frozen or have not rejoined: {len(running)}")
                break
            time.sleep(0.05)
    if 0 in statuses:
        return 0
    return INTERRUPTED if INTERRUPTED in statuses or (LEFT in statuses and 1 not in statuses) else 1


def _is_frozen(worker: Process) -> bool:
    if hasattr(os, "waitid"):  # macOS has it from Python 3.13
        with contextlib.suppress(ChildProcessError):
            return os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False
