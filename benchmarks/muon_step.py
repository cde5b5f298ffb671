"""Muon's step on GPT-2 124M's hidden matrices, beside torch.optim.Muon and Dion's.

All have fp32 weights and take turns, and a ratio is the median of each round's own. It runs on a GPU if there
is one. For Dion's, install https://github.com/microsoft/dion or put a checkout on PYTHONPATH.

With --shards, it counts each shard's arithmetic in so many CPU processes instead.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from harness.common import paired_ratio, print_table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.multiprocessing import start_processes
from torch.utils.flop_counter import FlopCounterMode

import thinwire
from thinwire.optim.newton_schulz import CPU_HAS_BF16

BASELINE, DION, LR, DECAY = "torch.optim.Muon", "Dion's Muon", 1e-3, 0.1
Params = list[torch.nn.Parameter]


def ours(kind: type) -> Callable[..., torch.optim.Optimizer]:
    return lambda params, group=None: kind(
        [{"params": params, "orthogonalize": True}], LR, weight_decay=DECAY, group=group
    )


def dion_muon(params: Params) -> torch.optim.Optimizer:
    import dion

    return dion.Muon(params, lr=LR, weight_decay=DECAY, nesterov=True, use_triton=params[0].is_cuda)


OURS = {"StreamingMuon, alone": ours(thinwire.StreamingMuon), "Muon vote, alone": ours(thinwire.Muon)}
OPTIMIZERS = {BASELINE: lambda params: torch.optim.Muon(params, LR, DECAY), DION: dion_muon, **OURS}


def hidden_matrices(args: argparse.Namespace, place: Callable[[torch.Tensor], torch.Tensor]) -> Params:
    torch.manual_seed(0)
    shapes = [(args.width * rows, args.width * columns) for rows, columns in ((3, 1), (1, 1), (4, 1), (1, 4))]
    params = [torch.nn.Parameter(place(0.02 * torch.randn(shape))) for shape in shapes * args.layers]
    for param in params:
        param.grad = place(1e-3 * torch.randn(param.shape))
    return params


def count_flops(optimizer: torch.optim.Optimizer) -> int:
    with FlopCounterMode(display=False) as counter, torch.compiler.set_stance("force_eager"):
        optimizer.step()
    return counter.get_total_flops()


def time_steps(args: argparse.Namespace) -> None:
    device, optimizers = torch.device(args.device), {}
    clock = time.process_time if args.cpu_time else time.perf_counter

    def seconds_for(optimizer: torch.optim.Optimizer) -> float:
        start = clock()
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return clock() - start

    for name, build in OPTIMIZERS.items():
        if name == DION and args.no_dion:
            continue
        try:
            seconds_for(optimizer := build(hidden_matrices(args, lambda tensor: tensor.to(device))))
        except Exception as error:
            if name != DION:
                raise
            print(f"{name} is left out: {type(error).__name__}: {str(error).partition(chr(10))[0]}")
        else:
            optimizers[name] = optimizer
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(args.rounds):
        for name, optimizer in optimizers.items():
            times[name].append(seconds_for(optimizer))
    where = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    )
    print(f"{args.layers} layers of width {args.width}, {where}, torch {torch.__version__}")
    if device.type == "cpu" and not CPU_HAS_BF16:
        print("This CPU is slow in bf16, so thinwire iterates in fp32. The others iterate in bf16.")
    rows = [
        (
            name,
            f"{1e3 * statistics.median(times[name]):,.1f}",
            paired_ratio(times[BASELINE], times[name]),
            # Dion's Triton kernels are hidden from the counter.
            "" if name == DION and device.type == "cuda" else f"{count_flops(optimizer) / 1e9:,.0f}",
        )
        for name, optimizer in optimizers.items()
    ]
    print_table(["optimizer", "ms a step", "times as quick as torch's", "GFLOP"], rows)


def count_on_shard(rank: int, args: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(f"{folder}/store", -1), rank=rank, world_size=args.shards
    )
    mesh, rows = init_device_mesh("cpu", (args.shards,), mesh_dim_names=("shard",)), []
    for name, build in OURS.items():
        params = hidden_matrices(args, lambda t: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None))
        counts = torch.zeros(args.shards, dtype=torch.int64)
        counts[rank] = count_flops(build(params))
        dist.all_reduce(counts)
        if rank == 0:
            params = hidden_matrices(args, lambda tensor: tensor)
            whole = count_flops(build(params, group=thinwire.SoloGroup()))
            rows.append((name, f"{whole / 1e9:,.0f}", ", ".join(f"{n / whole:.1%}" for n in counts.tolist())))
    if rank == 0:
        print_table(["optimizer", "GFLOP without shards", "each shard's share of that"], rows)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, help="GPT-2 has 12, the default on a GPU. On a CPU it is 4")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shards", type=int)
    parser.add_argument("--no-dion", action="store_true", help="saves the time that it takes to compile")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    args = parser.parse_args()
    args.layers = args.layers or (4 if args.device == "cpu" or args.shards else 12)
    if args.shards:
        with tempfile.TemporaryDirectory() as folder:
            start_processes(count_on_shard, (args, folder), args.shards)
    else:
        time_steps(args)


if __name__ == "__main__":
    main()
