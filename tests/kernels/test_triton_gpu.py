"""What only a real GPU can show: streams, a host that runs ahead, and offsets beyond 32 bits."""

import contextlib
from itertools import chain

import pytest
import torch

from tests.kernels.interpreter import NEEDS_A_GPU
from tests.kernels.slots import assert_same_bits, make_slots, random_words
from tests.kernels.steps import BF16, COMMON_KINDS, FP32, REFERENCE, VOTER, compare_steps, moved
from thinwire import FusedLion, Lion
from thinwire.errors import ThinwireWarning
from thinwire.kernels import Coefficients, Kernels, Slot, TallyRule, dispatch, words_for

pytestmark = NEEDS_A_GPU


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def twins(optimizer_class, dtype, **options):
    torch.manual_seed(0)
    weights = [torch.randn(shape).to(dtype) for shape in [(300, 70), (5,), (0,), (8, 6, 3, 3)]]
    weights[-1] = weights[-1].contiguous(memory_format=torch.channels_last)
    models = [[torch.nn.Parameter(w.to(device, copy=True)) for w in weights] for device in ("cuda", "cpu")]
    return [(model, optimizer_class(model, weight_decay=0.1, **options)) for model in models]


def train(model, optimizer, gradients):
    for step, its_gradients in enumerate(gradients):
        for param, grad in zip(model, its_gradients, strict=True):
            param.grad = grad
        optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("optimizer_class", [FusedLion, Lion])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("bits", [32, 8])
def test_an_optimizer_trains_as_on_the_cpu(optimizer_class, dtype, bits):
    (ours, optimizer), (theirs, on_cpu) = twins(optimizer_class, dtype, momentum_bits=bits)
    gradients = [[torch.randn_like(param) for param in theirs] for _ in range(5)]
    train(theirs, on_cpu, gradients)
    train(ours, optimizer, [[grad.cuda() for grad in step] for step in gradients])
    assert optimizer.kernel == "triton"
    assert all(torch.equal(a.cpu(), b) for a, b in zip(ours, theirs, strict=True))


def test_the_host_runs_far_ahead_on_a_side_stream(monkeypatch):
    """More steps are queued, each with new tables, than the caches of tables hold."""
    monkeypatch.setattr("thinwire.kernels.triton.tables.KEPT_TABLES", 8)
    (ours, optimizer), (theirs, on_cpu) = twins(FusedLion, FP32)
    gradients = [[torch.randn_like(param) for param in theirs] for _ in range(50)]
    train(theirs, on_cpu, gradients[:1])
    train(theirs, on_cpu, gradients[1:])
    first, *rest = [[grad.cuda() for grad in step] for step in gradients]
    train(ours, optimizer, [first])  # loading a kernel may wait
    late = [[torch.zeros_like(grad) for grad in step] for step in rest]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), no_waiting():
        torch.cuda._sleep(4 * 10**9)  # cycles
        for blank, grad in zip(chain(*late), chain(*rest), strict=True):
            blank.copy_(grad)
        train(ours, optimizer, late)
        is_ahead = not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert is_ahead and all(torch.equal(a.cpu(), b) for a, b in zip(ours, theirs, strict=True))


def test_a_vote_never_waits():
    slots, words = make_slots([5000, 70], COMMON_KINDS)
    kernels, slots, ballots = Kernels(), moved(slots, "cuda"), random_words(4, words).cuda()
    with no_waiting():
        finite = kernels.propose(slots, ballots[0], 0, VOTER)
        kernels.apply(slots, kernels.tally(ballots, 0, 0, TallyRule.MAJORITY), 1)
    assert (finite.device.type, finite.dtype, finite.shape, finite.item()) == ("cuda", torch.bool, (), True)


@pytest.mark.parametrize("wire", ["cpu", "cuda"])
def test_tensors_on_several_devices_share_a_ballot(wire):
    expected, words = make_slots([5000, 70, 3], COMMON_KINDS)
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    slots = [moved([slot], devices[index % len(devices)])[0] for index, slot in enumerate(expected)]
    compare_steps(Kernels(), wire, expected, words, slots)


def test_a_cuda_graph_gets_the_reference():
    expected, _ = make_slots([5000], COMMON_KINDS)
    slots, graph = moved(expected, "cuda"), torch.cuda.CUDAGraph()
    dispatch._warn_of_fallback.cache_clear()
    with pytest.warns(ThinwireWarning, match="CUDA graph"), torch.cuda.graph(graph):
        Kernels().local_step(slots)
    for _ in range(2):
        graph.replay()
        REFERENCE.local_step(expected)
    assert_same_bits(moved(slots, "cpu"), expected)


def test_a_tensor_of_more_than_2_to_the_31_elements():
    size, tail = 2**31 + 2**16 + 3, 2**17 + 3
    if torch.cuda.mem_get_info()[0] < 9 * size:
        pytest.skip("needs 19 GB of GPU memory")
    coefficients = Coefficients.from_settings(0.1, (0.9, 0.99), 0.1)
    param, grad, exp_avg = (torch.empty(size, dtype=t, device="cuda").normal_() for t in (BF16, BF16, FP32))
    large, word = Slot(param, grad, exp_avg, None, coefficients), (size - tail) // 64
    end = Slot(param[-tail:], grad[-tail:], exp_avg[-tail:], None, coefficients)
    expected, bits = moved([end], "cpu"), random_words(words_for(tail))
    kernels, ballots = Kernels(), torch.zeros(words_for(size), dtype=torch.int64, device="cuda")
    assert kernels.propose([large], ballots, 0, VOTER) and REFERENCE.propose(expected, bits, word, VOTER)
    assert torch.equal(ballots[word:].cpu(), bits)
    kernels.apply([large], ballots[:, None], 1)
    kernels.local_step([large])
    REFERENCE.apply(expected, bits[:, None], 1)
    REFERENCE.local_step(expected)
    assert_same_bits(moved([end], "cpu"), expected)
    grad[-1] = float("nan")
    assert not kernels.gradients_finite([large])
