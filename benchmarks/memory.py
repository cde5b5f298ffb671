"""Peak memory of a step on GPT-2 small's tensors in fp32, beyond weights, gradients and momentum.

It is the rise in the kernel's high-water mark of resident memory, from before the optimizer's first
step, less the momentum. Workers are processes on loopback. Needs Linux.
"""

import json
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from harness.common import gpt2_parameters, print_table, status_bytes

import thinwire

CASES = {
    "thinwire.Lion, 4 workers": (4, lambda params: thinwire.Lion(params, check_every=2)),
    "thinwire.Lion, 2 workers": (2, lambda params: thinwire.Lion(params, check_every=2)),
    "thinwire.Lion, 4 workers, reference kernels": (
        4,
        lambda params: thinwire.Lion(params, kernel="reference"),
    ),
    "thinwire.FusedLion": (1, thinwire.FusedLion),
    "thinwire.Lion, 4 workers, 8-bit momentum": (
        4,
        lambda params: thinwire.Lion([{"params": params, "momentum_bits": 8}], check_every=2),
    ),
    "thinwire.FusedLion, 8-bit momentum": (1, lambda params: thinwire.FusedLion(params, momentum_bits=8)),
    "lion-pytorch": (1, lambda params: __import__("lion_pytorch").Lion(params)),
}


def work(rank: int, case: str, folder: str) -> None:
    size, build = CASES[case]
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    params = gpt2_parameters(seed=rank)
    optimizer = build(params)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status_bytes("VmRSS")
    for _ in range(3 if "reference" in case else 20):
        optimizer.step()
    rise, count = status_bytes("VmHWM") - before, sum(param.numel() for param in params)
    states = optimizer.state.values()
    momentum = sum(value.nbytes for state in states for name, value in state.items() if "exp_avg" in name)
    Path(folder, f"result{rank}").write_text(json.dumps([momentum / count, (rise - momentum) / count]))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    rows = []
    for case, (size, _) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(work, (case, folder), nprocs=size)
            momentum, extra = max(json.loads(path.read_text()) for path in Path(folder).glob("result*"))
            rows.append((case, f"{momentum:.2f}", f"{extra:.2f}"))
    print_table(["optimizer", "momentum, bytes a parameter", "extra bytes a parameter, worst worker"], rows)
