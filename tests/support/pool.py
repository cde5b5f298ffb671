"""Processes with a default process group, which FSDP2 and DTensor need. They last, since starting is slow."""

import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from thinwire.errors import ThinwireWarning

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
)
_pools = {}


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", ThinwireWarning)
    timeout = timedelta(seconds=60)
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, -1), rank=rank, world_size=size, timeout=timeout
    )
    while True:
        try:
            work, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            pipe.send((True, work(rank, *arguments)))
        except BaseException:
            pipe.send((False, f"on rank {rank}: {traceback.format_exc()}"))


class Pool:
    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (rank, size, f"{self._folder.name}/store", theirs)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def start(self, work, *arguments):
        for pipe in self.pipes:
            pipe.send((work, arguments))

    def results(self, ranks, seconds=120):
        waiting, results = {self.pipes[rank]: rank for rank in ranks}, {}
        while waiting:
            ready = multiprocessing.connection.wait(waiting, seconds)
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for pipe in ready:
                succeeded, results[waiting[pipe]] = pipe.recv()
                assert succeeded, results[waiting[pipe]]
                del waiting[pipe]
        return [results[rank] for rank in ranks]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def on_ranks(size, work, *arguments):
    """Returns `work(rank, *arguments)` for each rank. `work` is a function at the top of its module."""
    pool = _pools.pop(size, None) or Pool(size)
    try:
        pool.start(work, *arguments)
        results = pool.results(range(size))
    except BaseException:
        pool.close()  # its ranks may be out of step
        raise
    _pools[size] = pool
    return results
