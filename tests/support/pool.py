"""Worker processes with a default process group, which FSDP2, DTensor and the trainers need.

They last for one test, so nothing that it leaves in them can reach another.
"""

import tempfile
from datetime import timedelta
from multiprocessing import connection

import torch.distributed as dist

from tests.support.fork_server import PATIENCE, WorkerProcess, answer, torchrun_variables

_pools = {}


def _serve(pipe, rank, size, path):
    store, timeout = dist.FileStore(path, -1), timedelta(seconds=90)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            work, arguments = pipe.recv()
        except EOFError:
            return
        answer(pipe, work, rank, *arguments)


class Pool:
    """Its workers start at the first call. With `as_torchrun` they have RANK and the like."""

    def __init__(self, size, *, as_torchrun=False):
        self._size, self._as_torchrun, self._workers = size, as_torchrun, []

    def __call__(self, work, *arguments):
        """Returns `work(rank, *arguments)` for each rank. `work` is a function at the top of its module."""
        try:
            self.start(work, *arguments)
            return self.results(range(self._size))
        except BaseException:
            self.close()  # its ranks may be out of step
            raise

    def start(self, work, *arguments):
        if not self._workers:
            self._folder = tempfile.TemporaryDirectory()
            for rank in range(self._size):
                variables = torchrun_variables(rank, self._size) if self._as_torchrun else {}
                self._workers.append(
                    WorkerProcess(variables, _serve, rank, self._size, f"{self._folder.name}/store")
                )
        for worker in self._workers:
            worker.pipe.send((work, arguments))

    def results(self, ranks):
        waiting, results = {self._workers[rank].pipe: rank for rank in ranks}, {}
        while waiting:
            ready = connection.wait(waiting, PATIENCE)
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for pipe in ready:
                rank = waiting.pop(pipe)
                results[rank], error = pipe.recv()
                assert not error, f"on rank {rank}: {error}"
        return [results[rank] for rank in ranks]

    def close(self):
        if self._workers:
            while self._workers:
                self._workers.pop().kill()
            self._folder.cleanup()


def on_ranks(size, work, *arguments):
    """Calls this test's pool of that size."""
    return _pools.setdefault(size, Pool(size))(work, *arguments)


def close_pools():
    while _pools:
        _pools.popitem()[1].close()
