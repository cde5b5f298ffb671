"""Memory and step time of `shard`, on 4 processes on loopback, in fp32 with AdamW. Needs Linux.

Memory: a GPT-NeoX is loaded from a folder and takes two steps. "Held" is the most that a rank has, as a
block starts or ends its forward or backward, in weights, gradients and optimizer state, sharded or gathered
or being prefetched. "Peak" is the rise in the kernel's high-water mark of resident memory from before
loading, so it also counts activations, Gloo's buffers and what the allocator keeps. By default glibc keeps
much of what FSDP frees, so memory is measured as under MALLOC_MMAP_THRESHOLD_=1048576, and also without.

Time: the 10M GPT-2 at stage 3, against `fully_shard` on the same blocks, in pairs of alternating order.
"""

import ctypes
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from harness.common import paired_ratio, print_table, small_gpt2, status_bytes
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import AutoConfig, GPTNeoXConfig, GPTNeoXForCausalLM
from transformers.utils import logging

from thinwire._utils.shards import local
from thinwire.sharding import shard
from thinwire.sharding.schedule import CAREFUL_PASSES

RANKS, PAIRS, VOCABULARY = 4, 20, 8192
M_MMAP_THRESHOLD = -3  # from malloc.h
logging.disable_progress_bar()


def step(model: Any, optimizer: torch.optim.Optimizer, rows: int) -> None:
    tokens = torch.randint(VOCABULARY, (rows, 64))
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()


def held_bytes(model: Any, optimizer: torch.optim.Optimizer) -> int:
    params = [*model.parameters(), *optimizer.param_groups[0]["params"]]
    tensors = params + [param.grad for param in params if param.grad is not None]
    tensors += [tensor for state in optimizer.state.values() for tensor in state.values()]
    for module in model.modules():
        if isinstance(module, FSDPModule):
            prefetched = module._get_fsdp_state()._fsdp_param_group._all_gather_result
            tensors += [prefetched.all_gather_output] if prefetched else []
    storages = [local(tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure_memory(folder: str, stage: int | None, tuned: bool) -> list[int]:
    if tuned:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status_bytes("VmRSS")
    if stage is None:
        inner = GPTNeoXForCausalLM.from_pretrained(folder)
        model = torch.nn.parallel.DistributedDataParallel(inner, gradient_as_bucket_view=True)
    else:
        with torch.device("meta"):
            inner = GPTNeoXForCausalLM(AutoConfig.from_pretrained(folder))
        model = shard(inner, stage=stage, pretrained=folder)
    loading = status_bytes("VmHWM") - before
    optimizer, held = torch.optim.AdamW(model.parameters()), []

    def sample(*_: object) -> None:
        held.append(held_bytes(model, optimizer))

    def watch(module: torch.nn.Module, args: object, output: torch.Tensor) -> None:
        sample()
        output.register_hook(sample)

    for block in inner.gpt_neox.layers:
        block.input_layernorm.register_forward_hook(watch)
        block.mlp.register_forward_hook(watch)
    for _ in range(2):
        step(model.train(), optimizer, rows=1)
        sample()
    return [max(held), loading, status_bytes("VmHWM") - before]


def measure_time() -> list[list[float]]:
    bare, mesh = small_gpt2(), init_device_mesh("cpu", (RANKS,))
    for module in (*bare.transformer.h, bare):
        fully_shard(module, mesh=mesh)
    runs = [(model, torch.optim.AdamW(model.parameters()), []) for model in (shard(small_gpt2(), mesh), bare)]
    for pair in range(CAREFUL_PASSES + PAIRS):
        for model, optimizer, seconds in runs[:: -1 if pair % 2 else 1]:
            dist.barrier()
            start = time.perf_counter()
            step(model, optimizer, rows=2)
            dist.barrier()
            seconds.append(time.perf_counter() - start)
    return [seconds[CAREFUL_PASSES:] for _, _, seconds in runs]


def work(rank: int, folder: str, measure: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    Path(folder, f"result{rank}").write_text(json.dumps(measure(*arguments)))
    dist.barrier()
    dist.destroy_process_group()


def on_fresh_ranks(measure: Callable[..., Any], *arguments: object) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            work, (folder, measure, arguments), nprocs=RANKS, start_method="forkserver"
        )
        return [json.loads(Path(folder, f"result{rank}").read_text()) for rank in range(RANKS)]


def report_memory(folder: str) -> None:
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 8}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(**sizes, vocab_size=VOCABULARY, use_cache=False))
    model.save_pretrained(folder)
    whole, blocks = model.num_parameters(), model.gpt_neox.layers
    block = sum(param.numel() for param in blocks[0].parameters())
    rest = whole - len(blocks) * block
    # A parameter takes 16 bytes with its gradient and two moments, and 4 in a gathered unit.
    target = 1.1 * 16 * whole / RANKS + 2 * 4 * max(block, rest)
    print(f"{whole / 1e6:.1f}M parameters: blocks of {block / 1e6:.1f}M, and {rest / 1e6:.1f}M outside them.")
    print(f"The target for stage 3 is to hold at most {target / 1e6:.0f} MB.\n")
    rows = []
    for stage, tuned in ((None, True), (1, True), (2, True), (3, True), (None, False), (3, False)):
        worst = map(max, zip(*on_fresh_ranks(measure_memory, folder, stage, tuned), strict=True))
        name = (f"stage {stage}" if stage else "DDP") + ("" if tuned else ", glibc's defaults")
        rows.append([name, *(f"{count / 1e6:.0f}" for count in worst)])
    print_table(["worst rank, MB", "held", "peak while loading", "peak"], rows)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    models = ["transformers.models.gpt2.modeling_gpt2", "transformers.models.gpt_neox.modeling_gpt_neox"]
    multiprocessing.set_forkserver_preload([*models, "torch._dynamo", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory() as checkpoint:
        report_memory(checkpoint)
    ours, bare = on_fresh_ranks(measure_time)[0]
    print()
    print_table(
        ["shard, ms a step", "fully_shard, ms a step", "ratio (target: at most 1.05)"],
        [
            [
                *(f"{1000 * statistics.median(times):.0f}" for times in (ours, bare)),
                paired_ratio(ours, bare, 3),
            ]
        ],
    )
