"""Each mix of optimizer, group, sharding and dtype works or is refused, as the manual says."""

import contextlib
import itertools
import math
import re
import warnings

import pytest
import torch
from torch import nn

import thinwire
from tests.support import ROOT
from tests.support.fleet import free_address
from tests.support.pool import on_ranks
from tests.support.ranks import noise, raw_bytes
from tests.support.sharded_votes import grid
from thinwire._utils.shards import local

RANKS, STEPS, SAVED_AT, POISONED_AT, LR = 4, 10, 3, 5, 4e-4
BITS = 200  # a flight of so small a model is mostly headers, and this gives it two steps or so
OPTIMIZERS = {
    "Lion": lambda model, group: thinwire.Lion(model.parameters(), LR, **group),
    "Muon": lambda model, group: thinwire.Muon(model, LR, **group),
    "VotingOptimizer": lambda model, group: thinwire.VotingOptimizer(
        model.parameters(), Signs(), LR, **group
    ),
    "LocalSGD": lambda model, group: thinwire.LocalSGD(
        thinwire.AdamFP16(model.parameters(), LR), sync_interval=2, **group
    ),
    "StreamingMuon": lambda model, group: thinwire.StreamingMuon(model, LR, bits=BITS, **group),
    "DistributedLamb": lambda model, group: thinwire.DistributedLamb(model.parameters(), 16 * LR, **group),
}
COLUMNS = list(itertools.product(["solo", "fixed", "elastic"], ["whole", "sharded"]))
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Signs:
    def init(self, param, settings):
        return {"last": torch.zeros_like(param)}

    def propose(self, param, grad, state, settings):
        return grad + state["last"]

    def commit(self, param, grad, state, settings):
        state["last"].copy_(grad)


def documented():
    text = (ROOT / "docs/reference/combinations.md").read_text()
    section = text.partition("## Optimizers, groups and sharding")[2].partition("\n## ")[0]
    assert "| " + " | ".join(f"{group}, {split}" for group, split in COLUMNS) + " |" in section
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", section, re.M))
    return {
        (name, *column): cell
        for name in OPTIMIZERS
        for column, cell in zip(COLUMNS, rows[name].split(" | "), strict=True)
    }


@contextlib.contextmanager
def training(rank, cell, dtype, address, seed):
    name, kind, split = cell
    shards = 1 if split == "whole" else RANKS if kind == "solo" else 2
    averages = name == "DistributedLamb"
    torch.manual_seed(seed + rank * (kind != "solo" or shards > 1))  # workers must be made equal
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    for param in model.parameters():
        param.detach().add_(0.3 * param.sign())  # so large that bf16 rounds a single step away
    forward, mesh = model.to(DTYPES[dtype]), grid(RANKS // shards, shards) if shards > 1 else None
    if mesh is not None:
        thinwire.shard(model, mesh, sync_replicas=averages or kind == "solo")
    elif averages and kind == "fixed":
        # Otherwise DDP reorders its buckets after one pass, so a resumed run's first sums round differently.
        forward = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    with contextlib.ExitStack() as stack:
        group = {"group": thinwire.SoloGroup()} if kind == "solo" and not (averages or mesh) else {}
        if kind == "elastic":
            seat = {"rank": rank // shards, "world_size": RANKS // shards, "mesh": mesh}
            group = {"group": stack.enter_context(thinwire.ElasticGroup(address, timeout=40, **seat))}
        yield model, forward, OPTIMIZERS[name](model, group)


def take_steps(forward, optimizer, dtype, worker, steps):
    for step in steps:
        optimizer.zero_grad()
        loss = (forward(noise(4, 6, seed=(worker, step)).to(DTYPES[dtype])).float() - 5).square().mean()
        (loss * (math.nan if (worker, step) == (0, POISONED_AT) else 1)).backward()
        optimizer.step()
    if steps[-1] == STEPS - 1 and isinstance(optimizer, thinwire.LocalSGD):
        optimizer.sync()


def whole(model):
    return [getattr(param, "full_tensor", param.detach)().detach().clone() for param in model.parameters()]


def run_cell(rank, cell, claim, dtype, addresses, folder):
    is_alone = cell[1:] == ("solo", "whole")
    worker, where = (0, {"group": thinwire.SoloGroup()}) if is_alone else (rank, {})
    folder, worker = folder / str(rank * is_alone), worker + ("NaN" in claim)  # only worker 0 meets one
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(differ|first worker).*")
        try:
            with training(rank, cell, dtype, addresses[0], seed=0) as (model, forward, optimizer):
                take_steps(forward, optimizer, dtype, worker, range(SAVED_AT))
                thinwire.save(folder, model, optimizer, **where)
                take_steps(forward, optimizer, dtype, worker, range(SAVED_AT, STEPS))
                straight, shards = whole(model), [raw_bytes(local(p)) for p in model.parameters()]
        except TypeError as refusal:
            return str(refusal)
        with training(rank, cell, dtype, addresses[1], seed=50) as (model, forward, optimizer):
            thinwire.load(folder, model, optimizer, **where)
            saved = whole(model)
            take_steps(forward, optimizer, dtype, worker, range(SAVED_AT, STEPS))
            return {
                "weights": list(map(raw_bytes, straight)),
                "resumes exactly": shards == [raw_bytes(local(p)) for p in model.parameters()],
                "is finite": all(weight.isfinite().all() for weight in straight),
                "learns": bool((straight[-1] - saved[-1]).sum() > 0),  # the last bias, towards the target
            }


def cases():
    """Dtypes take turns, so even without the exhaustive cases each optimizer has each, whole and sharded."""
    for number, (cell, claim) in enumerate(documented().items()):
        usual = list(DTYPES)[sum(divmod(number, len(COLUMNS))) % len(DTYPES)]
        for dtype in DTYPES:
            marks = () if dtype == usual else pytest.mark.exhaustive
            yield pytest.param(cell, claim, dtype, id="-".join([*cell, dtype]), marks=marks)


@pytest.mark.parametrize(("cell", "claim", "dtype"), list(cases()))
def test_cell(cell, claim, dtype, tmp_path):
    results = on_ranks(RANKS, run_cell, cell, claim, dtype, [free_address(), free_address()], tmp_path)
    assert results == [results[0]] * RANKS
    if claim == "refused":
        assert "does not average gradients" in results[0] and "LocalSGD" in results[0]
    else:
        del results[0]["weights"]
        assert results[0] == {"resumes exactly": True, "is finite": True, "learns": True}
