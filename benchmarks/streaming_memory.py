"""The bytes a parameter that StreamingMuon holds between steps, beside the weights and their gradients.

No GPU is needed. It counts every tensor that a worker's process holds after each step, and reports the most.
Those of the inner optimizer are made beside their parameters, and so would be on the device. The others are
made on the host. What a step or a flight allocates and frees again is not counted.
"""

import gc
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from harness.common import print_table
from torch import Tensor

import thinwire
from thinwire.train.gpt import ByteGPT

WORKERS, BITS, STEPS = 4, 0.2, 24  # each fragment lands twice


def bytes_in(tensors: Iterable[object]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors if issubclass(type(tensor), Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(dtype: torch.dtype) -> list[str]:
    torch.manual_seed(0)
    params = list((model := ByteGPT(8, 64, 2, 64).to(dtype)).parameters())
    torch.manual_seed(dist.get_rank())
    for param in params:
        param.grad = torch.randn_like(param)
    gradients = [param.grad for param in params]  # so that Python knows of them
    optimizer, device, host = thinwire.StreamingMuon(model, bits=BITS), 0, 0
    for _ in range(STEPS):
        optimizer.step()
        held = bytes_in(gc.get_objects()) - bytes_in(params + gradients)
        beside = bytes_in(tensor for state in optimizer.state.values() for tensor in state.values())
        beside += bytes_in(optimizer._worker.inner.masters.values())
        device, host = max(device, beside), max(host, held - beside)
    optimizer.sync()
    count = sum(param.numel() for param in params)
    return [str(dtype).removeprefix("torch."), f"{device / count:.2f}", f"{host / count:.2f}"]


def work(rank: int, folder: str, dtype: torch.dtype) -> None:
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", WORKERS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORKERS)
    gc.freeze()  # the imports' objects would make each count slow
    Path(folder, str(rank)).write_text(" ".join(measure(dtype)))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"], rows = "lo", []
    torch.optim.SGD([torch.nn.Parameter()])  # its imports take seconds, which each worker would repeat
    for dtype in (torch.float32, torch.bfloat16):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(work, (folder, dtype), WORKERS, start_method="fork")
            rows.append(Path(folder, "0").read_text().split())
    print_table(["weights", "on the device", "on the host"], rows)
