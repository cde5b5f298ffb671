"""Every test begins in the same state, whichever tests ran before it in this process."""

import contextlib
import gc
import os
import random
import signal
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support import ROOT
from tests.support.pool import close_pools


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It imports the libraries, which makes many objects and little garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _freeze_old_objects():
    """The libraries have half a million, which every collection and every search for a model would visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolate():
    gc.collect()  # an earlier test's optimizer or scheduler would still be found
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.dict(os.environ))
        undo.enter_context(contextlib.chdir(ROOT))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            undo.callback(signal.signal, number, signal.getsignal(number))
        if not dist.is_initialized():
            undo.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        undo.callback(_reset_accelerate)
        undo.callback(close_pools)
        yield


def _reset_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
