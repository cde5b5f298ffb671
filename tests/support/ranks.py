"""Runs workers as threads, each with its own Gloo group on loopback."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist


def gloo_group(store, rank, size, timeout=30.0, devices=1):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1") for _ in range(devices)]
    options._timeout = timedelta(seconds=timeout)
    return dist.ProcessGroupGloo(store, rank, size, options)


def run_ranks(size, worker, timeout=30.0):
    """Returns `worker(rank, group)` for each rank. Groups stay open until all have returned."""
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        groups = list(pool.map(lambda rank: gloo_group(store, rank, size, timeout), range(size)))
        return list(pool.map(worker, range(size), groups))


def noise(*shape, seed):
    """Seeded without the global generator, which threads share."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(seed) % 2**63))


def make_params(*shapes, seed=0, dtype=torch.float32):
    return [torch.nn.Parameter(noise(*s, seed=(seed, i)).to(dtype)) for i, s in enumerate(shapes)]


def set_gradients(params, rank, step):
    for index, param in enumerate(params):
        param.grad = noise(*param.shape, seed=(rank, step, index)).to(param.dtype)


def raw_bytes(tensor):
    return (
        tensor.detach()
        .reshape(-1)
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


def same_bits(*tensor_lists):
    first, *others = ([(t.dtype, t.shape, raw_bytes(t)) for t in ts] for ts in tensor_lists)
    return all(other == first for other in others)


def clones(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def momenta(optimizer):
    return clones(state["exp_avg"] for state in optimizer.state.values())
