"""The phrases by which Gloo's errors are told apart, against errors that Gloo really raises."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import gloo_group, run_ranks
from thinwire.comm.job import is_backend_error
from thinwire.comm.transport.gloo import cut, errors
from thinwire.errors import ExchangeError


def error_of(action):
    with pytest.raises(RuntimeError) as caught:
        action()
    return caught.value


def test_a_timeout_and_what_follows_it_on_the_same_group():
    ours, _theirs = run_ranks(2, lambda rank, gloo: gloo)
    ours.set_timeout(timedelta(milliseconds=50))
    for _ in range(2):
        error = error_of(lambda: ours.allreduce([torch.ones(1)]).wait())
        assert is_backend_error(error) and "did not answer in time" in errors.explain(error)


def test_a_peer_that_has_closed_its_connections():
    ours, theirs = run_ranks(2, lambda rank, gloo: gloo)
    cut(theirs, "it exits")
    error = error_of(lambda: ours.recv([torch.ones(1)], 1, 0).wait())
    assert is_backend_error(error) and "has exited or was cut off" in errors.explain(error)
    assert not is_backend_error(ExchangeError(errors.explain(error)))


def test_a_peer_that_never_comes():
    assert is_backend_error(error_of(lambda: gloo_group(dist.HashStore(), 0, 2, timeout=0.05)))


def test_other_errors_are_not_taken_for_those_of_gloo():
    assert not is_backend_error(error_of(lambda: torch.ones(2) @ torch.ones(3)))
    assert not is_backend_error(RuntimeError("cannot open runs/gloo/config.json"))
