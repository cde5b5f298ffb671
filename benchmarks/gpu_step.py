"""One optimizer step on a GPU, beside the peers. Each of ours must first give the reference's bits.

It needs only torch and Triton, and runs from a checkout with nothing installed.

A step's time is from steps run back to back. For the GPU's time alone, the host gets a head start, so that
the card never waits for it.
"""

import argparse
import functools
import importlib.util
import itertools
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch
import triton
from harness.common import print_table


@contextmanager
def bare_checkout() -> Iterator[None]:
    """`import thinwire` wants small libraries for hashes and checkpoints, which nothing here uses."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "src"))
    wanted = ["numpy", "numpy.typing", "safetensors", "safetensors.torch", "xxhash"]
    missing = [name for name in wanted if importlib.util.find_spec(name.partition(".")[0]) is None]
    sys.modules.update(dict.fromkeys(missing, MagicMock()))
    yield
    for name in missing:
        del sys.modules[name]


with bare_checkout():
    from thinwire import FusedLion
    from thinwire.exchange.layout import Layout
    from thinwire.kernels import Kernels, TallyRule, Voter
    from thinwire.optim.voting.lion import LionDirection
    from thinwire.optim.voting.slots import Slots

Params = list[torch.nn.Parameter]
SETTINGS = {"lr": 1e-4, "weight_decay": 0.1}
BETAS = (0.9, 0.99)
VOTERS = 4
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
GPT2_LAYER = [768] * 4 + [768 * size for size in (2304, 3, 768, 1, 3072, 4, 3072, 1)]
LLAMA_LAYER = [2048 * size for size in (1, 1, 2048, 512, 512, 2048, 8192, 8192, 8192)]
MODELS = {
    "gpt2": [50257 * 768, 1024 * 768, *GPT2_LAYER * 12, 768, 768],
    "llama-1b": [128256 * 2048, *LLAMA_LAYER * 16, 2048],
}


def parameters(sizes: list[int], dtype: torch.dtype) -> Params:
    torch.manual_seed(0)
    weights = (torch.empty(size, dtype=dtype, device="cuda").uniform_(-0.05, 0.05) for size in sizes)
    params = list(map(torch.nn.Parameter, weights))
    for param in params:
        param.grad = torch.empty_like(param).uniform_(-1e-3, 1e-3)
    return params


class ForeachLion:
    """Lion as it is usually written, with momentum in the weights' dtype."""

    def __init__(self, params: Params, *, compiled: bool = False) -> None:
        weights = [param.detach() for param in params]
        update = torch.compile(self.update, fullgraph=True, dynamic=False) if compiled else self.update
        momenta = list(map(torch.zeros_like, weights))
        self.step = functools.partial(update, weights, [param.grad for param in params], momenta)

    @staticmethod
    def update(weights: Params, grads: Params, momenta: Params) -> None:
        directions = torch._foreach_lerp(momenta, grads, 1 - BETAS[0])
        torch._foreach_sign_(directions)
        torch._foreach_mul_(weights, 1 - SETTINGS["lr"] * SETTINGS["weight_decay"])
        torch._foreach_add_(weights, directions, alpha=-SETTINGS["lr"])
        torch._foreach_lerp_(momenta, grads, 1 - BETAS[1])


class ScheduledLion:
    """FusedLion with a new lr at every step, as under a schedule, so that it has to upload one."""

    def __init__(self, params: Params, **options: Any) -> None:
        self.optimizer = FusedLion(params, betas=BETAS, **SETTINGS, **options)

    def step(self) -> None:
        self.optimizer.param_groups[0]["lr"] *= 0.9999
        self.optimizer.step()


class VoteKernels:
    """All that one of four voters computes in a step, bucket by bucket. Its own ballots stand for theirs."""

    def __init__(self, params: Params, kernel: str | None = None, **options: Any) -> None:
        self.optimizer = FusedLion(params, betas=BETAS, **SETTINGS, kernel=kernel, **options)
        self.kernels, self.steps, self.buckets = Kernels(kernel), itertools.count(), []
        lion = LionDirection()
        coefficients = [lion.coefficients(group, 1.0) for group in self.optimizer.param_groups]
        slots = Slots(self.optimizer, lion, coefficients).columns(params)
        for bucket in Layout([param.numel() for param in params]).buckets:
            ballots = torch.zeros(VOTERS, -(-bucket.words // VOTERS), dtype=torch.int64, device="cuda")
            placed = slots.placed(bucket.starts)
            self.buckets.append((placed, bucket.position, ballots, ballots.view(-1), ballots.view(-1, 1)))

    def step(self) -> None:
        voter = Voter(next(self.steps), 0, VOTERS)
        for slots, position, _, outbox, _ in self.buckets:
            self.kernels.propose(slots, outbox, position, voter)
        self.tallies = [
            self.kernels.tally(inbox, position, voter.step, TallyRule.MAJORITY)
            for _, position, inbox, _, _ in self.buckets
        ]
        for slots, *_, levels in self.buckets:
            self.kernels.apply(slots, levels, 1)


def contenders(dtype: torch.dtype) -> dict[str, tuple[Callable[..., Any], float]]:
    """How to build each, and the fewest bytes that it must read and write for a parameter."""
    size, partial = dtype.itemsize, functools.partial
    weight = 8 + size  # with its residual if it has 16 bits, in and out, and its gradient
    code, bits = 1 + 4 / 64, (3 + 1 / VOTERS) / 8
    found = {
        "torch fused SGD with momentum": (
            partial(torch.optim.SGD, momentum=0.9, fused=True, **SETTINGS),
            5 * size,
        ),
        "torch fused AdamW": (partial(torch.optim.AdamW, fused=True, **SETTINGS), 7 * size),
        "foreach Lion": (ForeachLion, 5 * size),
        "torch.compile Lion": (partial(ForeachLion, compiled=True), 5 * size),
        "FusedLion": (ScheduledLion, weight + 8),
        "FusedLion, 8-bit momentum": (partial(ScheduledLion, momentum_bits=8), weight + 2 * code),
        "the vote's kernels": (VoteKernels, weight + size + 3 * 4 + bits),
        "the vote's kernels, 8-bit momentum": (
            partial(VoteKernels, momentum_bits=8),
            weight + size + 3 * code + bits,
        ),
    }
    if size == 2:
        found["FusedLion, compensate=False"] = (partial(ScheduledLion, compensate=False), 3 * size + 8)
    return found


def results(contender: Any) -> list[torch.Tensor]:
    for _ in range(2):
        contender.step()
    state = contender.optimizer.state
    values = [*state, *(value for entry in state.values() for value in entry.values())]
    return [value for value in (*values, *getattr(contender, "tallies", ())) if torch.is_tensor(value)]


def check(name: str, build: Callable[..., Any], sizes: list[int], dtype: torch.dtype) -> None:
    ours = build(parameters(sizes, dtype))
    actual, expected = results(ours), results(build(parameters(sizes, dtype), kernel="reference"))
    if ours.optimizer.kernel != "triton":
        sys.exit(f"{name} ran on the {ours.optimizer.kernel} kernels")
    if not all(itertools.starmap(torch.equal, zip(actual, expected, strict=True))):
        sys.exit(f"{name} differs from the reference")


def time_steps(step: Callable[[], Any], steps: int, head_start: float = 0.0) -> tuple[float, float]:
    """Milliseconds a step, on the GPU's clock and on the host's. With a head start neither waits."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(int(head_start * 2e6))  # cycles, at up to 2 GHz
    start.record()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    on_host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / steps, 1e3 * on_host / steps


def measure(step: Callable[[], Any], rounds: int) -> tuple[list[float], float, float]:
    """Each round's time for steps back to back, then the GPU's share alone and the host's."""
    time_steps(step, 3)
    whole, on_host = time_steps(step, 3)
    together = [time_steps(step, max(3, int(40 / whole)))[0] for _ in range(rounds)]
    apart = [time_steps(step, 3, head_start=6 * on_host) for _ in range(rounds)]
    on_gpu, on_host = map(statistics.median, zip(*apart, strict=True))
    return together, on_gpu, on_host


def copy_bandwidth(rounds: int) -> float:
    """GB read and written in a second."""
    source = torch.rand(2**28, device="cuda")
    times, *_ = measure(functools.partial(torch.empty_like(source).copy_, source), rounds)
    return 2 * source.nbytes / statistics.median(times) / 1e6


def compare(sizes: list[int], dtype: torch.dtype, only: str, rounds: int, bandwidth: float) -> None:
    rows = []
    for name, (build, bytes_each) in contenders(dtype).items():
        if not re.search(only, name):
            continue
        if name.startswith(("FusedLion", "the vote")):
            check(name, build, sizes, dtype)
        times, on_gpu, on_host = measure(build(parameters(sizes, dtype)).step, rounds)
        whole = statistics.median(times)
        share = bytes_each * sum(sizes) / whole / 1e6 / bandwidth
        figures = (f"{whole:.3f} ({min(times):.3f} to {max(times):.3f})", f"{on_gpu:.3f}", f"{on_host:.3f}")
        rows.append((name, *figures, f"{bytes_each:.1f}", f"{share:.0%}"))
    header = ["optimizer", "ms a step", "GPU alone", "host alone", "bytes a parameter", "of copy bandwidth"]
    print_table(header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--only", default="", help="a regular expression for the optimizers' names")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this needs an NVIDIA GPU")
    bandwidth = copy_bandwidth(args.rounds)
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}. A copy moves {bandwidth:.0f} GB/s.")
    for model, dtype in itertools.product(args.models, args.dtypes):
        sizes = MODELS[model]
        print(f"\n{model} in {dtype}: {len(sizes)} tensors, {sum(sizes) / 1e6:.0f}M parameters")
        compare(sizes, DTYPES[dtype], args.only, args.rounds, bandwidth)
