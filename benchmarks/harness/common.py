"""What the benchmarks share: two sizes of GPT-2, resident memory, and ratios with an interval."""

import itertools
import random
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch


def gpt2_parameters(dtype: torch.dtype = torch.float32, seed: int = 0) -> list[torch.nn.Parameter]:
    """GPT-2 small's 148 tensors, 124M values. The weights are fixed, and the gradients follow `seed`."""
    width = 768
    shapes = [(50257, width), (1024, width), (width,), (width,)]
    for _ in range(12):
        shapes += [(width,)] * 4
        for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1)):
            shapes += [(inputs * width, outputs * width), (outputs * width,)]
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype).uniform_(-0.05, 0.05)) for shape in shapes]
    torch.manual_seed(1 + seed)
    for param in params:
        param.grad = torch.empty_like(param).uniform_(-1e-3, 1e-3)
    return params


def small_gpt2() -> torch.nn.Module:
    """10.0M parameters, with a vocabulary of 8192 and a context of 64."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 8192, "n_embd": 320, "n_layer": 6, "n_head": 5, "n_positions": 64}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float], digits: int = 2) -> str:
    """The median of each round's own ratio, with its 95% bootstrap interval."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    generator = random.Random(0)
    medians = sorted(statistics.median(generator.choices(ratios, k=len(ratios))) for _ in range(2000))
    return f"{statistics.median(ratios):.{digits}f} ({medians[50]:.{digits}f} to {medians[-51]:.{digits}f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
