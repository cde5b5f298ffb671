"""The bytes between two replicas of two shards each, under the vote and under hybrid sharding. Needs root.

Each replica is a test host with two processes. Their own traffic stays inside the host, so its interface
carries only what passes between replicas. Both shards' bytes are counted, over both shards' parameters.
"""

import os
import time

import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import print_table, small_gpt2
from torch.distributed.device_mesh import init_device_mesh

import thinwire

SHARDS, STEPS = 2, 5


def measure(votes: bool) -> list[str]:
    mesh = init_device_mesh("cpu", (2, SHARDS), mesh_dim_names=("replica", "shard"))
    model = thinwire.shard(small_gpt2(), mesh, sync_replicas=not votes)
    optimizer = (thinwire.Lion if votes else thinwire.FusedLion)(model.parameters(), lr=1e-4)
    torch.manual_seed(dist.get_rank())

    def train(steps: int) -> None:
        for _ in range(steps):
            tokens = torch.randint(8192, (2, 64))
            optimizer.zero_grad()
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
        dist.barrier()

    train(1)
    sent, began = slowlink.own_sent_bytes(), time.monotonic()
    train(STEPS)
    bits = 8 * (slowlink.own_sent_bytes() - sent) / STEPS / sum(p.numel() for p in model.parameters())
    method = "the vote" if votes else "hybrid sharding, fp32"
    return [method, f"{bits:.3f}", f"{(time.monotonic() - began) / STEPS:.2f}"]


def work_as_shard(shard: int, host: int) -> None:
    os.environ.update(RANK=str(host * SHARDS + shard), WORLD_SIZE=str(2 * SHARDS))
    dist.init_process_group("gloo")
    rows = [measure(votes=True), measure(votes=False)]
    if dist.get_rank() == 0:
        print_table(["between replicas, 100 Mbit/s", "bits a parameter a step", "seconds a step"], rows)
    dist.destroy_process_group()


def work_as_host() -> None:
    torch.multiprocessing.spawn(work_as_shard, (int(os.environ["RANK"]),), nprocs=SHARDS)


if __name__ == "__main__":
    slowlink.run_script(2, "100mbit", work_as_host)
