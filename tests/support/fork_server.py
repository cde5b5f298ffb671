"""Starts worker processes in milliseconds, as forks of one that has imported the libraries."""

import contextlib
import multiprocessing
import os
import sys
import traceback
import warnings
from multiprocessing import forkserver
from unittest import mock

import torch

from tests.support import ROOT
from thinwire.errors import ThinwireWarning

PATIENCE = 180

# The server starts in whichever test needs it first, and must not take on that test's variables.
_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "THINWIRE_SECRET"}
_ENVIRONMENT |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class WorkerProcess:
    """Runs `serve(pipe, *arguments)` with these variables. `pipe` is our end."""

    def __init__(self, variables, serve, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["bitsandbytes", "tests.support.preload"])  # those that exist
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_begin, args=(variables, serve, theirs, *arguments))
        with contextlib.chdir(ROOT), theirs:
            with mock.patch.dict(os.environ, _ENVIRONMENT, clear=True):
                forkserver.ensure_running()
            self._process.start()

    def kill(self):
        self._process.kill()
        self._process.join()


def _begin(variables, serve, *arguments):
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("error", ThinwireWarning)
    serve(*arguments)


def answer(pipe, function, *arguments):
    """Sends the result and None, or None and the traceback."""
    try:
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def torchrun_variables(rank, size):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
