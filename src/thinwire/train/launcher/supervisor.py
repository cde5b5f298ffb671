"""Starts workers on this machine, watches over them, and leaves none behind."""

import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch

from thinwire._utils import system
from thinwire._utils.console import complain
from thinwire._utils.processes import FAILED, INTERRUPTED
from thinwire._utils.system import Process
from thinwire.comm.job import LOOPBACK_VARIABLES
from thinwire.train.launcher.options import LaunchOptions
from thinwire.train.launcher.worker import Ending
from thinwire.train.stopping import StopSignal

_SECONDS_TO_REPORT = 10.0  # for workers that depend on each other, once one has failed
_SECONDS_TO_LEAVE = 3.0  # for the other members of an elastic run, once it is over


class Supervisor:
    """Within its `with` block a signal asks the workers to stop, or raises KeyboardInterrupt if none runs.

    It asks by closing a worker's input, which also happens if this process is killed.

    Args:
        command: Python's arguments that start a worker.
    """

    def __init__(self, options: LaunchOptions, command: Sequence[str]) -> None:
        self.options, self._command = options, command
        self._stop = StopSignal(self._interrupt, always=[signal.SIGINT])
        self._has_workers = False

    def __enter__(self) -> Self:
        self._stop.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.__exit__()

    @property
    def is_stopping(self) -> bool:
        return bool(self._stop.request)

    def run(
        self, variables: Callable[[int], Mapping[str, str | None]], has_group: Callable[[], bool]
    ) -> list[int]:
        """Runs the workers once. Returns the statuses of those that ended by themselves, in that order.

        Args:
            variables: of the worker with that local rank. None removes one.
            has_group: whether the workers have met. Until then they have no step to finish.
        """
        options, count = self.options, self.options.local_workers
        shared = {  # the user's variables hold, but none takes torch's own groups off loopback
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
            **({system.MMAP_VARIABLE: str(system.MMAP_BYTES)} if options.shards_on_cpu else {}),
            **os.environ,
            **LOOPBACK_VARIABLES,
        }
        running: dict[int, Process] = {}
        self._has_workers = True
        try:
            for rank in range(count):
                environment = {**shared, "LOCAL_RANK": str(rank), **variables(rank)}
                running[rank] = system.start_worker(
                    [sys.executable, "-P", *self._command],  # -P: no file in this folder shadows a module
                    {name: value for name, value in environment.items() if value is not None},
                )
            return self._watch(running, has_group)
        finally:
            _end(list(running.values()))
            self._has_workers = False

    def _interrupt(self) -> None:
        if not self._has_workers:  # there is no step to finish, and unwinding removes the scratch folder
            raise KeyboardInterrupt

    def _watch(self, running: dict[int, Process], has_group: Callable[[], bool]) -> list[int]:
        options = self.options
        statuses: list[int] = []
        has_asked, last_needed = False, time.monotonic()
        while running:
            time.sleep(0.05)
            for rank in [rank for rank, worker in running.items() if worker.poll() is not None]:
                _end([worker := running.pop(rank)])
                statuses.append(status := system.status_of(worker))
                if status < 0 and not (has_asked and status == -signal.SIGTERM):
                    self._report_kill(rank, worker)
            if not has_group():
                if self.is_stopping:
                    return [INTERRUPTED]
                if statuses and (options.has_mesh or options.is_one_voter or not options.join):
                    # The others would wait for it.
                    complain(f"error: a worker ended before {'joining' if options.join else 'the run began'}")
                    return [FAILED]
            elif self.is_stopping and not has_asked:
                has_asked = True
                complain("this machine's workers are asked to stop; Ctrl-C again stops them at once")
                for worker in running.values():
                    assert worker.stdin is not None
                    worker.stdin.close()

            patience = self._patience(set(statuses), are_frozen=all(map(system.is_frozen, running.values())))
            if patience is None:
                last_needed = time.monotonic()
            elif running and time.monotonic() - last_needed > patience:
                complain(f"ending the workers that are frozen or still wait for the others: {len(running)}")
                break
        return statuses

    def _patience(self, statuses: set[int], *, are_frozen: bool) -> float | None:
        """The seconds that the remaining workers get, after others have ended so. None if they are needed."""
        options, has_failed = self.options, bool(statuses - {0, INTERRUPTED, Ending.LEFT})
        if not options.is_elastic:
            return (_SECONDS_TO_REPORT if has_failed else options.timeout) if statuses else None
        # Workers that are all frozen may yet wake and go on, but nothing waits for ever.
        if options.is_one_voter:  # one of them may go on writing results, or a checkpoint after a signal
            if has_failed and not self.is_stopping:
                return _SECONDS_TO_REPORT
            return options.timeout if are_frozen else None
        if statuses & {0, INTERRUPTED} or (are_frozen and (self.is_stopping or FAILED in statuses)):
            return _SECONDS_TO_LEAVE
        return options.timeout if are_frozen else None

    def _report_kill(self, rank: int, worker: Process) -> None:
        killed = f"was killed ({system.describe_kill(system.status_of(worker))})"
        if self.options.is_elastic:  # whose members have numbers of their own
            complain(f"process {worker.pid} {killed}")
        else:
            complain(f"error: worker {rank} {killed}; the same command resumes")


def _end(workers: Sequence[Process]) -> None:
    """Kills them, and the processes that they have started."""
    for worker in workers:
        system.kill_with_descendants(worker)
    for worker in workers:
        worker.wait()
        assert worker.stdin is not None
        worker.stdin.close()
