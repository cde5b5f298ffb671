"""Do this checkout and another reach the same weights, bit for bit? Exits with 1 if not.

Both take 50 seeded steps through the public API, with each optimizer in each kind of group. Every run has a
schedule, a layer that only some batches use, and one step in which a worker's loss is NaN.

With --resume, both finish a copy of each run that the last release stopped, from tests/released/stopped-runs.
"""

import argparse
import contextlib
import gc
import itertools
import json
import logging
import math
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # which optimizers import: once here, and not in each worker
import torch.distributed as dist
import xxhash
from harness import revisions
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.multiprocessing import start_processes

import thinwire

STOPPED = revisions.ROOT / "tests/released/stopped-runs"
COMMANDS = json.loads((STOPPED / "commands.json").read_text())
WORKERS, STEPS, POISONED_AT, LEAVES_AT = 4, 50, 17, 24
OUTER = {"outer_optim_class": torch.optim.SGD, "outer_optim_kwargs": {"lr": 0.8, "momentum": 0.6}}
VOTES: dict[str, dict[str, Any]] = {
    "Lion": {},
    "Lion, 8-bit momentum": {"momentum_bits": 8},
    "Lion, stochastic signs": {"max_grad_norm": 1.0},
    "Lion, averaged": {"aggregate": "average"},
    "Lion, one round": {"rounds": 1, "ties": "zero"},
    "Lion, overlapped": {},
    "Muon": {},
    "Muon, 8-bit momentum": {"momentum_bits": 8},
}
LOCAL: dict[str, dict[str, Any]] = {
    "LocalSGD": {"warmup_steps": 3},
    "LocalSGD, sparse and streamed": {**OUTER, "compress": "sparse", "fragments": 2, "delay": 2},
    "LocalSGD, int4 and weighted": {**OUTER, "compress": "int4", "norm_temperature": 1.0},
}
MAIN = ["Lion", "Lion, 8-bit momentum", "Muon", "LocalSGD", "LocalSGD, sparse and streamed"]


class Case(NamedTuple):
    method: str
    group: str
    dtype: str

    def __str__(self) -> str:
        return " / ".join(self)


CASES = [
    Case(*case)
    for cases in (
        itertools.product(MAIN, ["alone", "fixed", "elastic"], ["float32", "bfloat16"]),
        itertools.product([m for m in VOTES | LOCAL if m not in MAIN], ["fixed", "elastic"], ["float32"]),
        itertools.product(["Lion, stochastic signs"], ["alone"], ["float32"]),
        itertools.product(["Lion", "LocalSGD"], ["elastic, one leaves"], ["float32"]),
        itertools.product(["Lion", "Muon", "LocalSGD"], ["fixed, sharded"], ["float32"]),
        itertools.product(["Lion"], ["elastic, sharded"], ["bfloat16"]),
    )
    for case in cases
]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 24), nn.Linear(24, 11)
        self.hidden, self.rare = nn.Linear(24, 24), nn.Linear(24, 24)

    def forward(self, tokens: torch.Tensor, uses_rare: bool) -> torch.Tensor:
        x = self.hidden(self.embed(tokens[:-1])).tanh()
        return nn.functional.cross_entropy(self.head(self.rare(x) if uses_rare else x).float(), tokens[1:])


def build_optimizer(method: str, model: nn.Module, group: Any) -> Any:
    settings = {"lr": 3e-3, "weight_decay": 0.1}
    if method in LOCAL:
        inner = torch.optim.AdamW(model.parameters(), **settings)
        return thinwire.LocalSGD(inner, sync_interval=6, group=group, **LOCAL[method])
    if method.startswith("Muon"):
        return thinwire.Muon(model, group=group, **settings, **VOTES[method])
    return thinwire.Lion(model.parameters(), group=group, **settings, **VOTES[method])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def elastic_group(mesh: DeviceMesh | None) -> thinwire.ElasticGroup:
    address = [f"127.0.0.1:{free_port()}"]
    dist.broadcast_object_list(address)
    shards = 1 if mesh is None else mesh["shard"].size()
    place = {"rank": dist.get_rank() // shards, "world_size": WORKERS // shards, "mesh": mesh}
    return thinwire.ElasticGroup(address[0], heartbeat_timeout=60, timeout=120, **place)


def hash_of(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.flatten().view(torch.uint8).numpy())


def train(case: Case, rank: int, mesh: DeviceMesh | None) -> str:
    """Returns a hash of this worker's weights."""
    torch.manual_seed(rank)  # so the optimizer has to make the workers equal
    model = Model().to(getattr(torch, case.dtype))
    if mesh is not None:
        thinwire.shard(model, mesh, sync_replicas=False)
    with contextlib.ExitStack() as stack:
        group = thinwire.SoloGroup() if case.group == "alone" else None
        if "elastic" in case.group:
            group = stack.enter_context(elastic_group(mesh))
        optimizer = build_optimizer(case.method, model, group)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS + 10)
        leaves = "leaves" in case.group and rank == WORKERS - 1
        for step in range(LEAVES_AT if leaves else STEPS):
            optimizer.zero_grad()
            tokens = torch.randint(11, (9,), generator=torch.Generator().manual_seed(WORKERS * step + rank))
            loss = model(tokens, uses_rare=rank < step % 5)  # on no worker, on some, and on all
            with optimizer.overlap() if "overlapped" in case.method else contextlib.nullcontext():
                (loss * (math.nan if (rank, step) == (0, POISONED_AT) else 1)).backward()
            optimizer.step()
            schedule.step()
        if case.method in LOCAL and not leaves:
            optimizer.sync()
    weights = [(p if mesh is None else p.to_local()).detach().flatten() for p in model.parameters()]
    assert torch.cat(weights).isfinite().all(), f"{case} diverged, so equal bits would prove nothing"
    return hash_of(torch.cat(weights))


def train_all(rank: int, cases: list[Case], folder: Path) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    store, timeout = dist.FileStore(str(folder / "store"), WORKERS), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORKERS, timeout=timeout)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    hashes = {
        str(case): train(case, rank, mesh if "sharded" in case.group else None)
        for case in cases
        if rank == 0 or case.group != "alone"
    }
    (folder / f"hashes-{rank}.json").write_text(json.dumps(hashes))
    dist.barrier()


def run_command(rank: int, command: str) -> None:
    """As one of torchrun's two workers."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    sys.argv = command.split()
    runpy.run_module(sys.argv[0], run_name="__main__")


def resume_all(names: list[str], folder: Path) -> None:
    if any("recipes" in COMMANDS[name] for name in names):
        from trl import SFTTrainer  # noqa: F401  (once here, and not in each worker)
    os.chdir(shutil.copytree(STOPPED, folder / "runs"))
    hashes = {}
    for name in names:
        os.environ.update(
            MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), THINWIRE_PORT=str(free_port())
        )
        start_processes(run_command, (COMMANDS[name],), 2, start_method="fork")
        results = [p for p in Path(name).rglob("*model.safetensors") if "checkpoint-" not in str(p)]
        assert results, f"{name} wrote no model"
        hashes[name] = {f"{p} {key}": hash_of(t) for p in results for key, t in load_file(p).items()}
    (folder / "hashes-0.json").write_text(json.dumps(hashes))


def hashes_from(root: Path) -> dict[str, list[Any]]:
    """Runs this script again on the source at `root`. Returns each run's hashes."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, *sys.argv[1:], "--against", str(root), "--work-in", folder]
        variables = revisions.environment(root) | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        variables |= {"HF_HOME": folder, "XDG_STATE_HOME": folder}
        variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        done = subprocess.run(
            command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if done.returncode:
            sys.exit(f"{done.stdout[-8000:]}\ntraining failed with the source in {root}")
        workers = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("hashes-*.json"))]
    return {name: [worker[name] for worker in workers if name in worker] for name in workers[0]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    revisions.add_against(parser, required=True)
    parser.add_argument("--resume", action="store_true", help="finish the release's stopped runs")
    parser.add_argument("--only", default="", help="a regular expression, such as 'Muon.*elastic'")
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not (runs := [run for run in (COMMANDS if args.resume else CASES) if re.search(args.only, str(run))]):
        parser.error(f"no run matches {args.only!r}")
    if args.work_in:
        revisions.require_source(Path(args.against))
        gc.freeze()  # optimizers search all objects for their model, and most are torch's
        if args.resume:
            resume_all(runs, args.work_in)
        else:
            start_processes(train_all, (runs, args.work_in), WORKERS, start_method="fork")
        return 0
    with revisions.checkout(args.against) as other, ThreadPoolExecutor() as threads:
        ours, theirs = threads.map(hashes_from, [revisions.ROOT, other])
    for name in ours:
        print("same     " if ours[name] == theirs[name] else "DIFFERENT", name)
    print(f"{sum(ours[name] == theirs[name] for name in ours)} of {len(ours)} runs end with the same bits")
    return int(ours != theirs)


if __name__ == "__main__":
    sys.exit(main())
