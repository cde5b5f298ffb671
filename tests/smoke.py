"""Checks an installed thinwire on any system: python smoke.py. Every wheel must pass it.

It needs only the package's own dependencies, since the test suite runs on Linux alone.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import thinwire
from thinwire.kernels import available_kernels

TINY = ["--layers", "1", "--width", "32", "--context", "16", "--device", "cpu", "--workers", "2"]


def weights_after_steps(kernel, dtype):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(
        torch.randn(2**20 + 3).to(dtype)
    )  # enough for two threads, and a part of a word
    optimizer = thinwire.FusedLion([weight], lr=0.01, weight_decay=0.1, kernel=kernel)
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        optimizer.step()
    return weight.detach()


def check_kernels():
    *compiled, reference = available_kernels()
    assert compiled, "the C kernels were not built"
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert "avx2" in compiled, "the CPU's vector instructions were not found"
    torch.set_num_threads(2)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        expected = weights_after_steps(reference, dtype)
        for kernel in compiled:
            assert torch.equal(weights_after_steps(kernel, dtype), expected), (kernel, dtype)
    print("equal to the reference:", *compiled, flush=True)


def check_training(*flags):
    """The second command resumes the first."""
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text.txt")).write_text("".join(f"{n} + {n} = {2 * n}\n" for n in range(999)))
        for steps in (4, 8):
            words = [*TINY, *flags, "--data", text, "--out", Path(folder, "run"), "--steps", str(steps)]
            subprocess.run([sys.executable, "-m", "thinwire", "train", *words], check=True)
            summary = json.loads(Path(folder, "run", "summary.json").read_text())
            assert summary["finished"] and summary["replicas_identical"], summary


if __name__ == "__main__":
    check_kernels()
    check_training("--optimizer", "vote")
    check_training("--optimizer", "streaming", "--elastic")
