"""Savers that assume that all workers have the same optimizer state."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import thinwire
from tests.support.pool import on_ranks
from tests.support.ranks import clones, noise, run_ranks, same_bits
from thinwire.errors import CheckpointError, ThinwireWarning

every_kind = pytest.mark.parametrize("kind", ["Lion", "Muon", "LocalSGD"])


def trained(kind, rank, steps, group=None):
    model = torch.nn.Linear(4, 4, bias=False)
    model.weight.data = noise(4, 4, seed=0)
    if kind == "LocalSGD":
        optimizer = thinwire.LocalSGD(torch.optim.AdamW(model.parameters()), sync_interval=3, group=group)
    else:
        optimizer = getattr(thinwire, kind)([{"params": [model.weight], "orthogonalize": True}], group=group)
    for step in range(steps):
        model.weight.grad = noise(4, 4, seed=(rank, step))
        optimizer.step()
    return model, optimizer


def momentum(model, optimizer):
    return clones([optimizer.state[model.weight]["exp_avg"]])


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def saved_by_two(kind):
    def worker(rank, group):
        model, optimizer = trained(kind, rank, 2, group)
        return through_a_file(optimizer.state_dict()), momentum(model, optimizer)

    return run_ranks(2, worker)


@every_kind
def test_each_worker_takes_its_own_state_dict_and_refuses_the_first_ones(kind):
    saved = saved_by_two(kind)

    def worker(rank, group):
        model, optimizer = trained(kind, rank, 0, group)
        other, others_momentum = saved[1 - rank]
        with pytest.raises(CheckpointError, match=f"state of worker {1 - rank}.*thinwire.save"):
            optimizer.load_state_dict(other)
        assert not optimizer.state
        optimizer.load_state_dict(saved[rank][0])
        assert same_bits(momentum(model, optimizer), saved[rank][1])
        assert "worker" not in optimizer.param_groups[0]
        other = through_a_file(other)
        del other["param_groups"][0]["worker"]  # as the error says, and as earlier releases wrote it
        optimizer.load_state_dict(other)
        assert same_bits(momentum(model, optimizer), others_momentum)

    run_ranks(2, worker)


def test_another_number_of_workers_is_warned_and_one_alone_just_loads():
    [(first, _), (second, wanted)] = saved_by_two("Lion")
    with pytest.warns(ThinwireWarning, match="worker 0 of 2, and there are 3"):
        run_ranks(3, lambda rank, group: trained("Lion", rank, 0, group)[1].load_state_dict(first))
    model, optimizer = trained("Lion", 0, 0)
    optimizer.load_state_dict(second)
    assert same_bits(momentum(model, optimizer), wanted)


def on_distributed_checkpoint(rank, kind, folder):
    model, optimizer = trained(kind, rank, 2)
    for state in (optimizer.state_dict(), get_optimizer_state_dict(model, optimizer)):
        with pytest.raises(dcp.CheckpointException, match="would keep a mix"):
            dcp.save({"optimizer": state}, checkpoint_id=folder)
    assert not (folder / ".metadata").exists()
    dcp.save({f"optimizer{rank}": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)
    twin, loaded = trained(kind, 5 + rank, 1)
    state = {f"optimizer{rank}": get_optimizer_state_dict(twin, loaded)}
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(twin, loaded, state[f"optimizer{rank}"])
    assert same_bits(momentum(twin, loaded), momentum(model, optimizer)) and loaded.steps == 2


@every_kind
def test_distributed_checkpoint_refuses_to_save_unless_each_worker_has_a_key(kind, tmp_path):
    on_ranks(2, on_distributed_checkpoint, kind, tmp_path)


def on_a_folder_without_marks(rank, kind, folder):
    model, optimizer = trained(kind, rank, 2)
    state = get_optimizer_state_dict(model, optimizer)
    with pytest.raises(dcp.CheckpointException, match="would keep a mix"):
        dcp.async_save({"optimizer": state}, checkpoint_id=folder).result()
    del state["param_groups"][0]["worker"]
    dcp.save({f"optimizer{rank}": state}, checkpoint_id=folder)
    twin, loaded = trained(kind, 5 + rank, 1)
    state = {f"optimizer{rank}": get_optimizer_state_dict(twin, loaded)}
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(twin, loaded, state[f"optimizer{rank}"])
    assert same_bits(momentum(twin, loaded), momentum(model, optimizer)) and loaded.steps == 2
    assert "worker" not in loaded.param_groups[0]


@pytest.mark.parametrize("kind", ["Lion", "LocalSGD"])
def test_distributed_checkpoint_loads_a_folder_from_before_the_mark(kind, tmp_path):
    on_ranks(2, on_a_folder_without_marks, kind, tmp_path)
