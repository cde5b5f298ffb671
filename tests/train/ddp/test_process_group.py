"""Machines of several workers, which keep DDP and torch's collectives among themselves."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import thinwire
from tests.support.ranks import noise, raw_bytes
from thinwire.errors import InputError, ThinwireWarning


def ddp_script():
    os.environ |= {"THINWIRE_RESTARTS": "0", "THINWIRE_MIN_WORKERS": "2"}
    group, data = thinwire.init_process_group("gloo"), noise(96, 4, seed=0)
    sampler = thinwire.EpochSampler(data, 4, group, epochs=3)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
    optimizer, before = (
        thinwire.StreamingMuon(model, lr=0.03, group=group),
        model.module(data).square().mean(),
    )
    for _ in range(3):
        for batch in DataLoader(data, batch_size=4, sampler=sampler):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            dist.all_reduce(workers := torch.ones(()))
    assert model.module(data).square().mean() < before / 2
    result = (dist.get_rank(), int(workers)), list(map(raw_bytes, model.parameters()))
    dist.destroy_process_group()
    group.close()
    return result


@pytest.mark.slow
def test_ddp_stays_inside_each_machine_and_all_end_alike(crowd, tmp_path):
    crowd.start_machine(2, tmp_path / "first", ddp_script, begins=True)
    crowd.start_machine(1, tmp_path / "second", ddp_script)
    places, weights = zip(*crowd.results(), strict=True)
    assert places == ((0, 2), (1, 2), (0, 1)) and weights[0] == weights[1] == weights[2]


def half_moved_script(keeps_optimizer):
    os.environ["THINWIRE_RESTARTS"] = "0"
    with thinwire.init_process_group("gloo") as group:
        model, sampler = nn.Linear(4, 1), DistributedSampler(data := noise(8, 4, seed=0))
        optimizer = (torch.optim.AdamW if keeps_optimizer else partial(thinwire.Lion, group=group))(
            model.parameters()
        )
        with pytest.warns(ThinwireWarning) as warned:
            for index in sampler:
                model(data[index]).backward()
                optimizer.step()
    return [str(each.message) for each in warned]


@pytest.mark.parametrize(("keeps_optimizer", "cause"), [(True, "trains alone"), (False, "the same batches")])
def test_a_line_that_was_not_changed_gets_one_warning(crowd, tmp_path, keeps_optimizer, cause):
    crowd.start_machine(1, tmp_path / "machine", half_moved_script, keeps_optimizer, begins=True)
    [[message]] = crowd.results()
    assert cause in message


def test_bad_use_is_refused_before_any_wait(monkeypatch):
    with pytest.raises(InputError, match="started with `thinwire run`"):
        thinwire.init_process_group("gloo")
    monkeypatch.setenv("THINWIRE_RESTARTS", "0")
    with pytest.raises(InputError, match="remove world_size="):
        thinwire.init_process_group("gloo", world_size=2)
