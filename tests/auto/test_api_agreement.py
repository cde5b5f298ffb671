"""Ranks with unlike arguments, hardware or speed take the same decisions, or are all told."""

from unittest import mock

import pytest

from tests.auto.runs import Net, accelerate
from tests.support.pool import on_ranks
from thinwire.auto.apply import precision
from thinwire.errors import MismatchError, ThinwireWarning


def disagreeing(rank, options, fact):
    with pytest.raises(MismatchError, match=fact):
        accelerate(**{"load_strategy": [], **(options if rank else {})})


@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ({"load_strategy": ["fsdp"]}, "load_strategy"),
        ({"sampler_seed": 1}, "sampler_seed"),
        ({"model": Net(depth=4)}, "the parameter blocks.3"),
        ({"sample_batch": 0}, "the arguments given"),
    ],
)
def test_ranks_that_ask_for_different_things_are_told(options, fact):
    on_ranks(2, disagreeing, options, fact)


def with_a_function(rank):
    backends = [lambda graph, _: graph.forward for _ in range(2)]
    return accelerate(load_strategy=[("native_dynamo", {"backend": backends[rank]})])[0]


def test_the_address_of_a_function_is_no_difference():
    assert all(on_ranks(2, with_a_function))


def on_unlike_hardware(rank):
    with (
        mock.patch.object(precision, "missing_features", lambda _: ["bf16", "fp8"] * rank),
        pytest.warns(ThinwireWarning, match="sm 8.9") if rank == 0 else mock.MagicMock(),
    ):
        return list(accelerate(load_strategy=["amp_native", "fp8"])[2])[1:]


def test_the_least_capable_rank_decides_for_all():
    assert on_ranks(2, on_unlike_hardware) == [[("amp_native", {"dtype": "fp16"})]] * 2
