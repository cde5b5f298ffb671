"""One optimizer step on GPT-2 small's tensors, beside the peers, in interleaved rounds.

torch's fused SGD with momentum moves the same memory as fp32 Lion, so it is the practical limit.
"""

import argparse
import os
import random
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import gpt2_parameters, paired_ratio, print_table

import thinwire
from thinwire.comm import Pending, SoloGroup
from thinwire.kernels import Coefficients, Kernels, Slot, Voter, words_for
from thinwire.optim.voting import momentum

BASELINE = "torch fused SGD with momentum"


class EchoGroup(SoloGroup):
    """Four members who all say what this one says: the whole voting step, less the network."""

    size = 4

    def all_to_all(self, rows: torch.Tensor, out: torch.Tensor | None = None) -> Pending:
        return lambda: rows

    def share(self, topic: str, value: object) -> list[object]:
        return super().share(topic, value) * self.size


class ProposeAndApply:
    """The vote's two passes over the tensors, with the check for non-finite values and of every pointer."""

    def __init__(self, params: list[torch.nn.Parameter], kernel: str | None, momentum_bits: int = 32) -> None:
        coefficients = Coefficients.from_settings(1e-4, (0.9, 0.99), 0.1)
        self.kernels, self.slots, words = Kernels(kernel), [], 0
        for param in params:
            residual = None if param.dtype == torch.float32 else torch.zeros_like(param, dtype=torch.int16)
            exp_avg, scales = momentum.tensors({}, param, momentum_bits)
            self.slots.append(Slot(param, param.grad, exp_avg, residual, coefficients, words, scales))
            words += words_for(param.numel())
        self.bits = torch.zeros(words, dtype=torch.int64)

    def step(self) -> None:
        self.kernels.propose(self.slots, self.bits, 0, Voter(0, 0, 4))
        self.kernels.apply(self.slots, self.bits[:, None], 1)


def contenders(kernel: str | None) -> dict[str, Callable[[list[torch.nn.Parameter]], Any]]:
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # DeepSpeed builds with ninja
    import lion_pytorch
    import lion_pytorch.foreach
    from deepspeed.ops.lion import DeepSpeedCPULion

    settings = {"lr": 1e-4, "weight_decay": 0.1}
    ours = {**settings, "kernel": kernel}
    return {
        BASELINE: lambda p: torch.optim.SGD(p, momentum=0.9, fused=True, **settings),
        "thinwire.FusedLion": lambda p: thinwire.FusedLion(p, **ours),
        "the vote's propose and apply": lambda p: ProposeAndApply(p, kernel),
        "thinwire.FusedLion, 8-bit momentum": lambda p: thinwire.FusedLion(p, momentum_bits=8, **ours),
        "the vote's propose and apply, 8-bit momentum": lambda p: ProposeAndApply(p, kernel, 8),
        "thinwire.Lion, whole step less the network": lambda p: thinwire.Lion(p, group=EchoGroup(), **ours),
        "thinwire.Lion, alone": lambda p: thinwire.Lion(p, **ours),
        "DeepSpeedCPULion": lambda p: DeepSpeedCPULion(p, **settings),
        "DeepSpeedCPULion, state in the weights' dtype": lambda p: DeepSpeedCPULion(
            p, fp32_optimizer_states=False, **settings
        ),
        "lion-pytorch": lambda p: lion_pytorch.Lion(p, **settings),
        "lion-pytorch, foreach": lambda p: lion_pytorch.foreach.Lion(p, **settings),
    }


def measure(dtype: torch.dtype, rounds: int, kernel: str | None) -> None:
    params = gpt2_parameters(dtype)
    optimizers = {name: build(params) for name, build in contenders(kernel).items()}
    if dtype == torch.float32:
        del optimizers["DeepSpeedCPULion, state in the weights' dtype"]
    else:
        optimizers["thinwire.FusedLion, compensate=False"] = thinwire.FusedLion(
            params, lr=1e-4, weight_decay=0.1, compensate=False, kernel=kernel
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--kernel")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "every worker has the same gradients")
    for dtype in (torch.float32, torch.bfloat16):
        measure(dtype, args.rounds, args.kernel)
