"""One optimizer step on GPT-2 small's tensors, beside the peers, in interleaved rounds.

torch's fused SGD with momentum moves the same memory as fp32 Lion, so it is the practical limit.
With --against, thinwire's optimizers take turns with those of another revision instead.

A vote reads gradient and momentum twice. In bf16 the times follow the bytes that move for each parameter: 10
for SGD, 14 for DeepSpeed, and 18 for thinwire's default, whose momentum stays fp32 and whose weights have a
residual. 8-bit momentum moves 12. DeepSpeed's bf16 state cannot follow a beta of 0.999.
"""

import argparse
import functools
import os
import random
import statistics
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import revisions
from harness.common import gpt2_parameters, paired_ratio, print_table

import thinwire
from thinwire.kernels import Coefficients, Kernels, Slot, Voter, words_for

BASELINE = "torch fused SGD with momentum"
SETTINGS = {"lr": 1e-4, "weight_decay": 0.1}
DTYPES = (torch.float32, torch.bfloat16)
Builders = dict[str, Callable[[list[torch.nn.Parameter]], Any]]

warnings.filterwarnings("ignore", "every worker has the same gradients")


class EchoGroup(thinwire.SoloGroup):
    """Four members who all say what this one says: the whole voting step, less the network."""

    size = 4

    def all_to_all(self, rows: torch.Tensor, out: torch.Tensor | None = None) -> Callable[[], torch.Tensor]:
        return lambda: rows

    def share(self, topic: str, value: object) -> list[object]:
        return super().share(topic, value) * self.size


class ProposeAndApply:
    """The vote's two passes over the tensors, with the check for non-finite values and of every pointer."""

    def __init__(self, params: list[torch.nn.Parameter], kernel: str | None, momentum_bits: int = 32) -> None:
        coefficients = Coefficients.from_settings(1e-4, (0.9, 0.99), 0.1)
        self.kernels, self.slots, words = Kernels(kernel), [], 0
        owner = thinwire.FusedLion(params, lr=0, momentum_bits=momentum_bits)
        owner.step()  # which makes the state
        for param, state in owner.state.items():
            exp_avg = state["exp_avg" if momentum_bits == 32 else "exp_avg_codes"]
            residual, scales = state.get("residual"), state.get("exp_avg_scales")
            self.slots.append(Slot(param, param.grad, exp_avg, residual, coefficients, words, scales))
            words += words_for(param.numel())
        self.bits = torch.zeros(words, dtype=torch.int64)

    def step(self) -> None:
        self.kernels.propose(self.slots, self.bits, 0, Voter(0, 0, 4))
        self.kernels.apply(self.slots, self.bits[:, None], 1)


def ours(kernel: str | None) -> Builders:
    settings = {**SETTINGS, "kernel": kernel}
    return {
        "thinwire.FusedLion": lambda p: thinwire.FusedLion(p, **settings),
        "the vote's propose and apply": lambda p: ProposeAndApply(p, kernel),
        "thinwire.FusedLion, 8-bit momentum": lambda p: thinwire.FusedLion(p, momentum_bits=8, **settings),
        "the vote's propose and apply, 8-bit momentum": lambda p: ProposeAndApply(p, kernel, 8),
        "thinwire.Lion, whole step less the network": lambda p: thinwire.Lion(
            p, group=EchoGroup(), **settings
        ),
        "thinwire.Lion, alone": lambda p: thinwire.Lion(p, **settings),
    }


def contenders(kernel: str | None) -> Builders:
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # DeepSpeed builds with ninja
    import lion_pytorch
    import lion_pytorch.foreach
    from deepspeed.ops.lion import DeepSpeedCPULion

    return {
        BASELINE: lambda p: torch.optim.SGD(p, momentum=0.9, fused=True, **SETTINGS),
        **ours(kernel),
        "DeepSpeedCPULion": lambda p: DeepSpeedCPULion(p, **SETTINGS),
        "DeepSpeedCPULion, state in the weights' dtype": lambda p: DeepSpeedCPULion(
            p, fp32_optimizer_states=False, **SETTINGS
        ),
        "lion-pytorch": lambda p: lion_pytorch.Lion(p, **SETTINGS),
        "lion-pytorch, foreach": lambda p: lion_pytorch.foreach.Lion(p, **SETTINGS),
    }


def measure(dtype: torch.dtype, rounds: int, kernel: str | None) -> None:
    params = gpt2_parameters(dtype)
    optimizers = {name: build(params) for name, build in contenders(kernel).items()}
    if dtype == torch.float32:
        del optimizers["DeepSpeedCPULion, state in the weights' dtype"]
    else:
        optimizers["thinwire.FusedLion, compensate=False"] = thinwire.FusedLion(
            params, compensate=False, kernel=kernel, **SETTINGS
        )
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    names, shuffler = list(optimizers), random.Random(0)
    for number in range(-2, rounds):
        for name in shuffler.sample(names, len(names)):
            began = time.perf_counter()
            optimizers[name].step()
            if number >= 0:
                times[name].append(time.perf_counter() - began)
    print(f"\n{dtype}, {torch.get_num_threads()} threads, kernel {optimizers['thinwire.FusedLion'].kernel}")
    rows = [
        (n, f"{1e3 * statistics.median(t):.1f}", paired_ratio(t, times[BASELINE])) for n, t in times.items()
    ]
    print_table(["optimizer", "ms", "time over SGD's"], rows)


def timers(dtype: torch.dtype, kernel: str | None, side: int) -> revisions.Timers:
    params = gpt2_parameters(dtype)
    steps = {name: build(params).step for name, build in ours(kernel).items() if name.startswith("thinwire")}
    return {
        name: functools.partial(timeit.timeit, step, "gc.enable()", number=1) for name, step in steps.items()
    }


def compare(dtype: torch.dtype, rounds: int, kernel: str | None, other: Path) -> None:
    rows = revisions.interleave(other, functools.partial(timers, dtype, kernel), rounds)
    print(f"\n{dtype}, {torch.get_num_threads()} threads")
    print_table(revisions.HEADER, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--kernel")
    revisions.add_against(parser)
    args = parser.parse_args()
    if args.against is None:
        for dtype in DTYPES:
            measure(dtype, args.rounds, args.kernel)
    else:
        with revisions.checkout(args.against) as other:
            for dtype in DTYPES:
                compare(dtype, args.rounds, args.kernel, other)
