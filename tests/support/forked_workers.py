"""Worker processes that may be killed, forked from one that has imported the trainers."""

import multiprocessing
import os
import sys
import traceback
import warnings
from multiprocessing import forkserver
from unittest import mock

import torch

from tests.support.fleet import free_address
from thinwire.errors import ThinwireWarning

CONTEXT = multiprocessing.get_context("forkserver")
PATIENCE = 120

# The standard fork server is shared with other tests, which preload other modules. It cannot be
# restarted either, since it ends only after its last child, and the pools of tests/sharding last.
SERVER = forkserver.ForkServer()
SERVER.set_forkserver_preload(["tests.hf.test_elastic"])


def serve(pipe, environment, function, arguments):
    os.environ.update(environment, OMP_NUM_THREADS="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    os.environ.pop("THINWIRE_SECRET", None)
    torch.set_num_threads(1)
    warnings.simplefilter("error", ThinwireWarning)
    try:
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


class Crowd:
    def __init__(self):
        self.workers = []

    def found(self, size, function, *arguments):
        """With the variables that torchrun would set."""
        self.address, store = free_address(), free_address()
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
        shared |= {"MASTER_PORT": store.split(":")[1], "THINWIRE_PORT": self.address.split(":")[1]}
        for rank in range(size):
            self.start({**shared, "RANK": rank, "LOCAL_RANK": rank}, function, arguments)

    def join(self, function, *arguments):
        self.start({"THINWIRE_JOIN": self.address}, function, arguments)

    def start(self, environment, function, arguments):
        ours, theirs = CONTEXT.Pipe()
        environment = {name: str(value) for name, value in environment.items()}
        process = CONTEXT.Process(target=serve, args=(theirs, environment, function, arguments))
        with mock.patch.object(forkserver, "connect_to_new_process", SERVER.connect_to_new_process):
            process.start()
        theirs.close()
        self.workers.append((process, ours))

    def results(self):
        """In the order of starting, with None for a worker that was killed."""
        outcomes = []
        for _, pipe in self.workers:
            try:
                outcomes.append(pipe.recv() if pipe.poll(PATIENCE) else (None, "no answer"))
            except EOFError:
                outcomes.append((None, None))
        self.stop()
        results, errors = zip(*outcomes, strict=True)
        assert not any(errors), "\n".join(filter(None, errors))
        return results

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []
