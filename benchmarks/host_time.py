"""The host's time for a step on 148 tiny tensors, GPT-2's count, beside torch's fused SGD.

The arithmetic takes next to nothing, so this is the time that Python spends on each tensor and each step.
The optimizers take turns, and the clock is the CPU time of their thread. Each has a model of its own, a new
`lr` at each step, and gradients that alternate between two sets of addresses.
"""

import argparse
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from harness.common import paired_ratio, print_table
from optimizer_step import BASELINE, DTYPES, SETTINGS, EchoGroup

import thinwire
from thinwire.kernels import Kernels

TENSORS, STEPS_A_TURN = 148, 10


def without_launches(build: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Takes the Triton path on CPU tensors, up to each launch. The driver's time is missing from it."""
    from thinwire.kernels.triton import TritonBackend

    backend: Any = TritonBackend(torch.device("cpu"), on_failure=print)
    backend._launch = lambda *_: True
    optimizer = build(*arguments, **options)
    optimizer._kernels = Kernels()
    optimizer._kernels._native = backend
    return optimizer


def contenders(with_triton: bool) -> dict[str, Callable[..., Any]]:
    partial = functools.partial
    found = {
        BASELINE: partial(torch.optim.SGD, momentum=0.9, fused=True),
        "FusedLion": thinwire.FusedLion,
        "FusedLion, 8-bit momentum": partial(thinwire.FusedLion, momentum_bits=8),
        "Lion, alone": thinwire.Lion,
        "Lion, one of 2 voters, less the network": partial(thinwire.Lion, group=EchoPair()),
        "Lion, one of 4 voters, less the network": partial(thinwire.Lion, group=EchoGroup()),
    }
    if with_triton:
        for name in ("FusedLion", "Lion, alone"):
            found[f"{name}, Triton's path less its launches"] = partial(without_launches, found[name])
    return found


class EchoPair(EchoGroup):
    size = 2


def timer(build: Callable[..., Any], dtype: torch.dtype, device: str) -> Callable[[], float]:
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(TENSORS // 2))).to(device, dtype)
    optimizer = build(model.parameters(), **SETTINGS)
    params = list(model.parameters())
    gradients = itertools.cycle([list(map(torch.randn_like, params)) for _ in range(2)])

    def turn(model: torch.nn.Module = model) -> float:  # the optimizer holds the model only weakly
        seconds = 0.0
        for _ in range(STEPS_A_TURN):
            for param, grad in zip(params, next(gradients), strict=True):
                param.grad = grad
            optimizer.param_groups[0]["lr"] *= 0.9999
            began = time.thread_time()
            optimizer.step()
            seconds += time.thread_time() - began
        return seconds / STEPS_A_TURN

    return turn


def measure(dtype: torch.dtype, rounds: int, device: str, with_triton: bool) -> None:
    turns = {name: timer(build, dtype, device) for name, build in contenders(with_triton).items()}
    times: dict[str, list[float]] = {name: [] for name in turns}
    names, shuffler = list(turns), random.Random(0)
    for number in range(-1, rounds):
        for name in shuffler.sample(names, len(names)):
            seconds = turns[name]()
            if number >= 0:
                times[name].append(seconds)
    print(f"\n{dtype} on {device}")
    rows = [
        (n, f"{1e6 * statistics.median(t):.0f}", paired_ratio(t, times[BASELINE])) for n, t in times.items()
    ]
    print_table(["optimizer", "microseconds", "time over SGD's"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--triton", action="store_true", help="on a CPU, also time the Triton path's Python")
    args = parser.parse_args()
    for dtype in DTYPES:
        measure(dtype, args.rounds, args.device, args.triton)
