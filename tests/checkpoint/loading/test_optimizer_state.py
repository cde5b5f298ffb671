"""Optimizer state that is not simply shaped like a weight, as the workers or the shards change."""

import re
import warnings

import pytest
import torch
from torch import nn

import thinwire
from tests.checkpoint.sharded_runs import assert_same, build, mesh_of, on, train, whole, wholes
from tests.support.pool import on_ranks
from tests.support.ranks import noise, run_ranks
from thinwire._utils.shards import local
from thinwire.comm import SoloGroup
from thinwire.errors import CheckpointError, ThinwireWarning


class Scaled(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return (super().forward(x) * self.scale).square().mean()


def step(model, optimizer):
    optimizer.zero_grad()
    model(noise(5, 4, seed=0)).backward()
    optimizer.step()


def resume_sharded(rank, folder, kind):
    model = thinwire.shard(Scaled(), blocks=[])
    thinwire.load(folder, model, optimizer := kind(model.parameters()))
    step(model, optimizer)
    return [whole(param.detach()) for param in model.parameters()]


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [(torch.optim.AdamW,) * 2, (torch.optim.NAdam,) * 2, (thinwire.Lamb, thinwire.DistributedLamb)],
)
def test_the_state_of_a_0_dim_parameter_goes_from_a_whole_model_to_a_sharded_one(tmp_path, saved, resumed):
    model = Scaled()
    step(model, optimizer := saved(model.parameters()))
    thinwire.save(tmp_path, model, optimizer)
    step(model, optimizer)
    torch.testing.assert_close(on_ranks(2, resume_quietly, tmp_path, resumed)[0], list(model.parameters()))


def resume_quietly(*arguments):
    with pytest.warns(ThinwireWarning, match="workers"):
        return resume_sharded(*arguments)


def fill_state(optimizer, rank, per_shard):
    """A worker's values tell its replica, and with `per_shard` its shard too."""
    replica, shard = divmod(rank, 2)
    for param in optimizer.param_groups[0]["params"]:
        optimizer.state[param] = {
            "scalar": torch.tensor(10.0 * replica + shard),
            "whole": torch.full([3], 4.0 * replica),
            "like the whole": torch.full(param.shape, 2.0 * replica),
        }
        if per_shard:
            optimizer.state[param]["rows"] = torch.full(local(param).shape[:1], 10.0 * replica + shard)


def save_state(rank, layout, folder, per_shard):
    model, _ = build(layout)
    fill_state(optimizer := torch.optim.SGD(model.parameters()), rank, per_shard)
    thinwire.save(folder, model, optimizer)


def load_state(rank, layout, folder):
    model, _ = build(layout, seed=1)
    optimizer, before = torch.optim.SGD(model.parameters()), whole(model.up.weight)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ThinwireWarning)
        try:
            thinwire.load(folder, model, optimizer)
        except CheckpointError as error:
            assert not optimizer.state and whole(model.up.weight).equal(before)
            return str(error)
    states = [optimizer.state[param] for param in (model.up.weight, model.gain)]
    assert {type(value) for state in states for value in state.values()} == {torch.Tensor}
    return [{name: value.tolist() for name, value in state.items()} for state in states]


def expected(replica, shard, rows=None):
    """For the 10 rows of `up.weight`, and the one of `gain`."""
    scalar = 10.0 * replica + shard
    return [
        {"scalar": scalar, "whole": [4.0 * replica] * 3, "like the whole": [[2.0 * replica] * 6] * height}
        | ({} if rows is None else {"rows": [scalar] * rows[index]})
        for index, height in enumerate([10, 1])
    ]


def test_each_shards_own_state_returns_to_it_and_is_refused_by_other_shards(tmp_path):
    on("replicas", save_state, tmp_path, True)
    rows = [(5, 1), (5, 0)]
    own = [expected(replica, shard, rows[shard]) for replica in (0, 1) for shard in (0, 1)]
    assert on("replicas", load_state, tmp_path) == own
    assert on("2", load_state, tmp_path) == [expected(0.5, shard, rows[shard]) for shard in (0, 1)]
    for problem in [*on("4", load_state, tmp_path), *on("plain", load_state, tmp_path)]:
        assert re.search(r"rows of [\w.]+ differs between shards", problem)
        assert "optimizer=None" in problem


def test_scalars_and_what_all_shards_had_alike_are_averaged_for_other_shards(tmp_path):
    on("replicas", save_state, tmp_path, False)
    [[split, on_first_shard]] = on("plain", load_state, tmp_path)
    assert split == expected(0.5, 0.5)[0] and on_first_shard == expected(0.5, 0)[1]


class RowScaled:
    """A direction with state of every sort."""

    def init(self, param, settings):
        rows, count = torch.zeros(len(param), dtype=torch.float64), torch.tensor(0, dtype=torch.int8)
        return {"step": torch.zeros_like(param), "rows/squares": rows, "count": count}

    def propose(self, param, grad, state, settings):
        return grad + state["step"]

    def commit(self, param, grad, state, settings):
        state["step"].lerp_(grad, 0.5)
        state["rows/squares"] += whole(grad).reshape(len(grad), -1).square().sum(1)
        state["count"] += 1


class Stateful(RowScaled):
    def init(self, param, settings):
        return {"other": torch.zeros_like(param)}


def with_direction(layout, seed, direction):
    model, _ = build(layout, seed)
    group = mesh_of("replica", "shard").get_group("replica") if layout == "replicas" else None
    return model, thinwire.VotingOptimizer(model.parameters(), direction, lr=0.01, group=group)


def save_direction(rank, layout, folder):
    model, optimizer = with_direction(layout, 0, RowScaled())
    torch.manual_seed(rank)
    train(model, optimizer, 2)
    thinwire.save(folder, model, optimizer)
    return wholes(model, optimizer)


def load_direction(rank, layout, folder):
    model, optimizer = with_direction(layout, 1, RowScaled())
    with pytest.warns(ThinwireWarning, match="split anew"):
        thinwire.load(folder, model, optimizer)
    loaded = wholes(model, optimizer)
    train(model, optimizer, 1)
    return loaded


@pytest.mark.parametrize(("before", "after"), [("replicas", "3"), ("replicas", "plain"), ("plain", "2")])
def test_a_directions_state_becomes_the_mean_of_the_replicas_on_any_mesh(tmp_path, before, after):
    first, *_, last = on(before, save_direction, tmp_path) * 2
    mean = {
        name: ((value.double() + last[name].double()) / 2).to(value.dtype) for name, value in first.items()
    }
    for loaded in on(after, load_direction, tmp_path):
        assert_same(loaded, mean)


def test_a_direction_that_refuses_the_state_leaves_the_model_as_it_was(tmp_path):
    save_direction(0, "plain", tmp_path)
    model, optimizer = with_direction("plain", 1, Stateful())
    before = wholes(model, optimizer)
    with pytest.raises(CheckpointError, match="not the state of Stateful"):
        thinwire.load(tmp_path, model, optimizer)
    assert_same(wholes(model, optimizer), before)


def test_a_direction_resumes_into_a_model_whose_shapes_are_not_known_yet(tmp_path):
    model = nn.Linear(4, 3)
    optimizer = thinwire.VotingOptimizer(model.parameters(), RowScaled())
    model(noise(5, 4, seed=0)).sum().backward()
    optimizer.step()
    thinwire.save(tmp_path, model, optimizer)
    lazy = nn.LazyLinear(3)
    thinwire.load(tmp_path, lazy, resumed := thinwire.VotingOptimizer(lazy.parameters(), RowScaled()))
    assert_same(wholes(lazy, resumed), wholes(model, optimizer))


def test_a_worker_with_no_momentum_does_not_count_in_the_mean_of_8_bit_momenta(tmp_path):
    """As under LocalSGD, where one whose steps were all skipped has only the anchor."""

    def save(rank, group):
        model = nn.ParameterList([torch.zeros(4)])
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.state[model[0]]["anchor"] = torch.ones(4)
        if rank:
            lion = thinwire.Lion(model.parameters(), betas=(0, 0), lr=0, momentum_bits=8, group=SoloGroup())
            model[0].grad = torch.full([4], 2.0**rank)
            lion.step()
            optimizer.state[model[0]].update(lion.state[model[0]])
        thinwire.save(tmp_path, model, optimizer, group=group)

    run_ranks(3, save)
    model = nn.ParameterList([torch.zeros(4)])
    with pytest.warns(ThinwireWarning, match="loaded by 1"):
        thinwire.load(tmp_path, model, optimizer := torch.optim.SGD(model.parameters()))
    assert optimizer.state[model[0]]["exp_avg"].tolist() == pytest.approx([3.0] * 4)


def test_a_direction_inside_local_sgd_resumes_bit_for_bit(tmp_path):
    def fresh():
        model = nn.Linear(4, 3)
        inner = thinwire.VotingOptimizer(model.parameters(), RowScaled(), lr=0.01, group=SoloGroup())
        return model, thinwire.LocalSGD(inner, sync_interval=2)

    def run(model, optimizer, steps):
        for index in steps:
            optimizer.zero_grad()
            model(noise(5, 4, seed=index)).sin().sum().backward()
            optimizer.step()
        return model.state_dict()

    unbroken, resumed = fresh(), fresh()
    run(*unbroken, range(3))
    thinwire.save(tmp_path, *unbroken)
    thinwire.load(tmp_path, *resumed)
    assert_same(run(*resumed, range(3, 8)), run(*unbroken, range(3, 8)))
