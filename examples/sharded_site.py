"""Shards a model inside each site, where links are fast, and votes between the sites, where they are slow.

Two sites of two workers, on one computer:

    torchrun --nproc-per-node 4 examples/sharded_site.py --shards 2

On real sites, run torchrun on each with `--nnodes` and `--node-rank`, and set `--shards` to a site's GPUs.
The task is generated, so nothing is downloaded: the model learns to imitate a random network.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import thinwire

WIDTH = 32


def network(layers: int) -> nn.Module:
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*blocks, nn.Linear(WIDTH, WIDTH))


def main() -> dict[str, torch.Tensor]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shards", type=int, default=2, help="the workers in one site")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", default="runs/sharded", help="the folder for the checkpoint")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
    sites, rest = divmod(dist.get_world_size(), args.shards)
    if rest:
        parser.error(f"--shards must divide the {dist.get_world_size()} workers")
    mesh = init_device_mesh(device, (sites, args.shards), mesh_dim_names=("replica", "shard"))

    torch.manual_seed(0)
    teacher, model = network(1).to(device), network(2).to(device)
    # Gradients are averaged inside a site only. The optimizer votes along the mesh's "replica" axis.
    thinwire.shard(model, mesh, sync_replicas=False, blocks=list(model)[:-1])
    optimizer = thinwire.Muon(model, lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    torch.manual_seed(1 + dist.get_rank())  # each worker has its own batches
    for step in range(1, args.steps + 1):
        inputs = torch.randn(32, WIDTH, device=device)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), teacher(inputs).detach())
        loss.backward()
        optimizer.step()
        scheduler.step()
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step}: loss {loss.item():.4f}")

    thinwire.save(args.out, model, optimizer)  # all workers call it, and each writes its own shards
    weights = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
    dist.destroy_process_group()
    return weights


if __name__ == "__main__":
    main()
