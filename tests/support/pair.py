"""Two long-lived worker processes, since importing the trainers takes longer than any test."""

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


def serve(rank, store, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    timeout = timedelta(seconds=90)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2, timeout=timeout)
    while True:
        function, arguments = pipe.recv()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", ThinwireWarning)
                pipe.send((function(rank, *arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
            os._exit(1)  # which also frees the other, if it waits


class Pair:
    def __init__(self):
        self.workers, self.pipes = [], []

    def __call__(self, function, *arguments):
        """Returns `function(rank, *arguments)` from both workers."""
        if not self.workers:
            self.start()
        try:
            for pipe in self.pipes:
                pipe.send((function, arguments))
            results, errors = zip(*(pipe.recv() for pipe in self.pipes), strict=True)
            assert not any(errors), "\n".join(filter(None, errors))
        except BaseException:
            self.stop()
            raise
        return results

    def start(self):
        context, self.folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        for rank in range(2):
            ours, theirs = context.Pipe()
            self.workers.append(
                context.Process(target=serve, args=(rank, f"{self.folder.name}/store", theirs))
            )
            self.workers[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def stop(self):
        for worker in self.workers:
            worker.kill()
            worker.join()
        self.workers, self.pipes = [], []
