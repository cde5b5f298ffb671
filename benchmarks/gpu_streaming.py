"""A training step on a GPU under StreamingMuon, beside plain Muon's.

The other worker is a process on the host, which has no gradients and is reached over the loopback. That is
faster than any real link, so under "auto" fragments leave as often as they ever will.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from harness.common import paired_ratio, print_table
from torch.nn.functional import cross_entropy

import thinwire
from thinwire.optim.plain.muon import LocalMuon
from thinwire.train.gpt import VOCABULARY, ByteGPT

PLAIN, OFFLOADS = "plain Muon", {"streaming": True, "streaming, offload=False": False}


def make_model(args: argparse.Namespace, device: str) -> ByteGPT:
    torch.manual_seed(0)
    return ByteGPT(args.layers, args.width, args.width // 64, args.context).to(device)


def time_steps(model: ByteGPT, optimizer: torch.optim.Optimizer, args: argparse.Namespace) -> float:
    """Milliseconds a step, without the first third."""
    tokens = torch.randint(VOCABULARY, (args.batch, args.context + 1), device=args.device)

    def run(steps: int) -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
                loss = cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            optimizer.step()
        loss.item()
        return time.perf_counter()

    start = run(args.steps // 3)
    return 1e3 * (run(timed := args.steps - args.steps // 3) - start) / timed


def connect(path: str, rank: int) -> Callable[[], dist.ProcessGroupGloo]:
    """Each call gives a new group of the two workers."""
    store, names = dist.FileStore(path, 2), iter(map(str, range(2**31)))
    return lambda: dist.ProcessGroupGloo(dist.PrefixStore(next(names), store), rank, 2, timedelta(minutes=10))


def other_worker(_: int, path: str, args: argparse.Namespace) -> None:
    new_group = connect(path, 1)
    for _ in range(args.rounds * len(OFFLOADS)):
        optimizer = thinwire.StreamingMuon(make_model(args, "cpu"), bits=args.bits, group=new_group())
        for _ in range(args.steps):
            optimizer.step()
        optimizer.sync()


def compare(path: str, args: argparse.Namespace) -> None:
    new_group, times, bits = connect(path, 0), {name: [] for name in (PLAIN, *OFFLOADS)}, {PLAIN: 0.0}
    for _ in range(args.rounds):
        model = make_model(args, args.device)
        times[PLAIN].append(time_steps(model, LocalMuon(model), args))
        for name, offload in OFFLOADS.items():
            model = make_model(args, args.device)
            optimizer = thinwire.StreamingMuon(model, bits=args.bits, offload=offload, group=new_group())
            times[name].append(time_steps(model, optimizer, args))
            bits[name] = (
                8 * optimizer.stats.bytes_sent / args.steps / sum(map(torch.numel, model.parameters()))
            )
            optimizer.sync()
    rows = [
        [name, f"{statistics.median(own):.1f}", paired_ratio(own, times[PLAIN], 3), f"{bits[name]:.3f}"]
        for name, own in times.items()
    ]
    print_table(["optimizer", "ms a training step", "over plain Muon's", "bits a parameter a step"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=lambda text: text if text == "auto" else float(text), default="auto")
    parser.add_argument("--device", default="cuda")
    sizes = {"layers": 17, "width": 768, "context": 1024, "batch": 16, "steps": 150, "rounds": 3}  # 121M
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if args.steps < 3:
        parser.error("--steps must be at least 3")
    if torch.device(args.device).type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU here: pass --device cpu and a small model")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        other = torch.multiprocessing.spawn(other_worker, (f"{folder}/store", args), join=False, daemon=True)
        compare(f"{folder}/store", args)
        other.join()


if __name__ == "__main__":
    main()
