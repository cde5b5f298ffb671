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
PADDING = "ROOM_FOR_VARIABLES"  # of a program that takes the place of a copy

# The server starts in whichever test needs it first, and must not take on that test's variables.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "THINWIRE_SECRET"}
ENVIRONMENT |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
ENVIRONMENT[PADDING] = " " * 8192

_context = multiprocessing.get_context("forkserver")


def ensure_running():
    """A process has one fork server, so whatever else uses it must come after this call."""
    _context.set_forkserver_preload(["tests.support.preload"])
    with contextlib.chdir(ROOT), mock.patch.dict(os.environ, ENVIRONMENT, clear=True):
        forkserver.ensure_running()


def start(function, *arguments):
    ensure_running()
    process = _context.Process(target=function, args=arguments)
    with contextlib.chdir(ROOT):
        process.start()
    return process


class WorkerProcess:
    """Runs `serve(pipe, *arguments)` with these variables. `pipe` is our end."""

    def __init__(self, variables, serve, *arguments):
        self.pipe, theirs = _context.Pipe()
        with theirs:
            self._process = start(_begin, variables, serve, theirs, *arguments)

    def kill(self):
        self._process.kill()
        self._process.join()


def _begin(variables, serve, *arguments):
    del os.environ[PADDING]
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
