"""DistributedLamb's step on a 10M-parameter GPT-2 under ZeRO-3, on rate-limited test hosts. Needs root.

The peers compute the same formula in place on plain local tensors, with both norms of a tensor in one
all-reduce and no check for inf or NaN. Methods take turns in one run. Collectives are Gloo's own count.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import paired_ratio, print_table, small_gpt2
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from thinwire.optim import DistributedLamb

OURS = "thinwire.DistributedLamb"
PEERS = {"an all-reduce for each tensor": False, "the same, all under way at once": True}
LR, BETA1, BETA2, EPS, DECAY = 1e-3, 0.9, 0.999, 1e-6, 0.01


class PerTensorLamb:
    def __init__(self, params: list[Tensor], group: dist.ProcessGroup, overlap: bool) -> None:
        self.weights = [param.detach().to_local().clone() for param in params]
        self.grads = [param.grad.to_local() for param in params]
        self.buffers = [[torch.zeros_like(weight) for _ in range(3)] for weight in self.weights]
        self.group, self.overlap, self.steps = group, overlap, 0

    def step(self) -> None:
        self.steps += 1
        size = LR * math.sqrt(1 - BETA2**self.steps) / (1 - BETA1**self.steps)
        pending = []
        for p, g, (m, v, u) in zip(self.weights, self.grads, self.buffers, strict=True):
            m.lerp_(g, 1 - BETA1)
            v.mul_(BETA2).addcmul_(g, g, value=1 - BETA2)
            torch.div(m, torch.sqrt(v, out=u).add_(EPS), out=u).add_(p, alpha=DECAY)
            squares = torch.stack([p.view(-1).dot(p.view(-1)), u.view(-1).dot(u.view(-1))])
            pending.append((p, u, squares, dist.all_reduce(squares, group=self.group, async_op=True)))
            if not self.overlap:
                self.finish(size, *pending.pop())
        for entry in pending:
            self.finish(size, *entry)

    @staticmethod
    def finish(size: float, p: Tensor, u: Tensor, squares: Tensor, work: dist.Work) -> None:
        work.wait()
        of_p, of_u = squares.tolist()
        p.add_(u, alpha=-size * (math.sqrt(of_p / of_u) if of_p > 0 and of_u > 0 else 1))


def sharded_parameters(mesh: "dist.DeviceMesh") -> list[Tensor]:
    """With the gradients of one real batch, which every step then uses."""
    model = small_gpt2()
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    tokens = torch.randint(8192, (2, 65), generator=torch.Generator().manual_seed(dist.get_rank()))
    logits = model(tokens[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    return list(model.parameters())


def work(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (args.hosts,))
    params, group = sharded_parameters(mesh), mesh.get_group()
    peers = {name: PerTensorLamb(params, group, overlap) for name, overlap in PEERS.items()}
    steps: dict[str, Callable[[], None]] = {name: peer.step for name, peer in peers.items()}
    steps = {OURS: DistributedLamb(params, LR, (BETA1, BETA2), EPS, DECAY).step, **steps}
    for step in [*steps.values()] * 3:
        step()
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    collectives = {}
    for number in range(args.rounds):
        for name in list(steps)[:: 1 if number % 2 else -1]:
            dist.barrier()
            began, before = time.perf_counter(), group._get_sequence_number_for_group()
            for _ in range(args.steps):
                steps[name]()
            collectives[name] = (group._get_sequence_number_for_group() - before) / args.steps
            dist.barrier()
            seconds[name].append((time.perf_counter() - began) / args.steps)
    for peer in peers.values():
        torch.testing.assert_close([param.detach().to_local() for param in params], peer.weights)
    if dist.get_rank() == 0:
        size = sum(param.numel() for param in params)
        print(f"\n{args.hosts} hosts, {args.rate}, {size:,} parameters in {len(params)} tensors")
        rows = [
            (
                name,
                f"{collectives[name]:g}",
                f"{1000 * statistics.median(seconds[name]):.1f}",
                paired_ratio(seconds[name], seconds[OURS]),
            )
            for name in steps
        ]
        print_table(["method", "collectives a step", "ms a step", "time over thinwire's"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rate", default="1gbit")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=5, help="of each method in a round")
    args = parser.parse_args()
    slowlink.run_script(args.hosts, args.rate, lambda: work(args))
