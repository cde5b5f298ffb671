"""Under a memory limit that DDP exceeds, the peak resident memory of the strategy that is chosen."""

import argparse
import ctypes
import gc
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from harness.common import print_table, status_bytes

import thinwire
from thinwire.auto.search.candidates import label
from thinwire.train.gpt import ByteGPT

RANKS, CONTEXT = 4, 64
M_MMAP_THRESHOLD = -3  # from malloc.h


def loss_func(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def train(width: int, **options: Any) -> thinwire.Strategy:
    """The high-water mark is reset after the strategy is applied, so it leaves out the search."""
    torch.manual_seed(0)
    model, data = ByteGPT(layers=8, width=width, heads=4, context=CONTEXT), torch.randint(256, (12, CONTEXT))
    _, result, strategy = thinwire.auto_accelerate(
        model, torch.optim.AdamW, data, loss_func, batch_size=RANKS, **options
    )
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    for batch in result.dataloader:
        result.optim.zero_grad()
        result.loss_func(batch, result.model(batch)).backward()
        result.optim.step()
    return strategy


def work(rank: int, folder: str, width: int, options: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # or glibc would keep what is freed
    dist.init_process_group(
        "gloo", store=dist.FileStore(f"{folder}/store", RANKS), rank=rank, world_size=RANKS
    )
    train(16, load_strategy=["fsdp"], ignore_dryrun_on_load_strategy=False)  # pages in the libraries
    before = status_bytes("VmRSS")
    strategy = train(width, **options)
    peak = torch.tensor(status_bytes("VmHWM") - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        print(*strategy.notes, sep="\n")
        limit = f"{options['memory_limit'] / 1e6:.0f}" if "memory_limit" in options else "none"
        print_table(["limit, MB", "strategy", "peak, MB"], [(limit, label(strategy), f"{peak / 1e6:.0f}")])
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--limits", type=float, nargs="+", default=[300, 180], metavar="MB")
    args = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    for options in [{"load_strategy": []}, *({"memory_limit": 1e6 * limit} for limit in args.limits)]:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(work, (folder, args.width, options), RANKS)
