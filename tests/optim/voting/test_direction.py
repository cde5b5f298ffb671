"""Directions written outside the package. The oracle is the vote's formula, for all workers in one loop."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import thinwire
from tests.docs.blocks import example, under
from tests.support import fleet as elastic
from tests.support.joining import has_members, pace
from tests.support.pool import on_ranks
from tests.support.ranks import clones, make_params, noise, run_ranks, same_bits, set_gradients
from thinwire import Lion, Muon, VotingOptimizer
from thinwire.errors import CheckpointError, MismatchError, ThinwireWarning
from thinwire.exchange import layout

SHAPES, LR, DECAY, BETA = elastic.SHAPES, 0.01, 0.1, 0.9
PLACE = "tutorials/voting-optimizer.md", "Write the direction"


def signum():
    return under(*PLACE, "python")[0].run()["Signum"]()


class Centred:
    """Its state has three shapes, one of them named as torch's count, and it needs the whole tensor."""

    def init(self, param, settings):
        rows = param.shape[0] if param.dim() else 1
        return {"exp_avg": torch.zeros(rows), "last": torch.zeros_like(param), "step": torch.tensor(100)}

    def propose(self, param, grad, state, settings):
        rows = state["exp_avg"].view(-1, *[1] * (grad.dim() - 1))
        return grad - grad.mean() + state["last"] / (state["step"] - 99) + rows

    def commit(self, param, grad, state, settings):
        state["exp_avg"].div_(2).add_((grad.sum(1) if grad.dim() > 1 else grad) / 8)
        state["last"] = grad
        state["step"] += 1


class Signs:
    def init(self, param, settings):
        return {}

    def propose(self, param, grad, state, settings):
        return grad.sign()

    def commit(self, param, grad, state, settings):
        pass


DIRECTIONS = {"documented": (signum, {"beta": BETA}), "centred": (Centred, {}), "stateless": (Signs, {})}
every_direction = pytest.mark.parametrize("kind", DIRECTIONS)


def build(kind, params, group=None, **options):
    make, settings = DIRECTIONS[kind]
    return VotingOptimizer(params, make(), LR, DECAY, group=group, **{"ties": "zero", **settings, **options})


def train(optimizer, params, rank, steps):
    while optimizer.steps < steps:
        set_gradients(params, rank, optimizer.steps)
        optimizer.step()
    return params


def expected(kind, voters, shapes=SHAPES):
    """`voters` lists the workers that took each step."""
    direction, settings = DIRECTIONS[kind][0](), DIRECTIONS[kind][1]
    weights = clones(make_params(*shapes))
    for index, weight in enumerate(weights):
        states = {rank: direction.init(weight, settings) for rank in voters[0]}
        for step in range(len(voters)):
            grads = {rank: noise(*weight.shape, seed=(rank, step, index)) for rank in voters[step]}
            votes = sum(direction.propose(weight, grads[r], states[r], settings).sign() for r in grads)
            weight.mul_(1 - LR * DECAY).sub_(LR * votes.sign())
            for rank, grad in grads.items():
                direction.commit(weight, grad, states[rank], settings)
    return weights


@example(*PLACE)
def test_the_documented_optimizer_is_about_ten_lines_and_learns(block):
    model, inputs = nn.Linear(4, 1), noise(64, 4, seed=0)
    optimizer, losses = VotingOptimizer(model.parameters(), signum(), lr=1e-3, beta=0.9), []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append((model(inputs) - 3).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert len(block.text.splitlines()) <= 12 and losses[-1] < losses[0] - 0.3


@every_direction
@pytest.mark.parametrize("size", [1, 2, 3])
def test_it_follows_the_formula(kind, size):
    def worker(rank, group):
        params = make_params(*SHAPES)
        return clones(train(build(kind, params, group), params, rank, 6))

    results = run_ranks(size, worker)
    assert same_bits(*results)
    torch.testing.assert_close(results[0], expected(kind, [range(size)] * 6))


class ThreeMethodsOf:
    """Hides a direction's faster hook."""

    def __init__(self, direction):
        self.init, self.propose, self.commit = direction.init, direction.propose, direction.commit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("kind", [Lion, Muon])
def test_the_fused_kernels_reach_the_bits_of_the_three_methods(kind, size, dtype):
    def worker(rank, group, is_fused):
        params = make_params(*SHAPES, dtype=dtype)
        # Muon fuses one multiply-add, which gives the same bits if the product is exact.
        options = {"lr": LR, "weight_decay": DECAY, "betas": (0.75, 0.95), "group": group}
        optimizer = kind([{"params": params, "orthogonalize": True}], **options)
        if not is_fused:
            optimizer = VotingOptimizer(params, ThreeMethodsOf(optimizer.direction), **options)
        for step in range(8):
            set_gradients(params, rank, step)
            params[1].grad = None if step % 3 == 0 or (step + rank) % 2 else params[1].grad
            optimizer.step()
        return [*params, *(optimizer.state[param]["exp_avg"] for param in params)]

    fused, plain = (run_ranks(size, lambda *args, how=how: worker(*args, how)) for how in (True, False))
    assert all(map(same_bits, fused, plain))


@every_direction
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_saves_and_resumes_to_the_same_bits(kind, dtype, tmp_path):
    def worker(rank, group):
        model = nn.ParameterList(make_params(*SHAPES, dtype=dtype))
        train(optimizer := build(kind, model.parameters(), group), list(model), rank, 3)
        thinwire.save(tmp_path, model, optimizer)
        train(optimizer, list(model), rank, 7)
        del optimizer
        resumed = nn.ParameterList(make_params(*SHAPES, dtype=dtype, seed=5))
        thinwire.load(tmp_path, resumed, optimizer := build(kind, resumed.parameters(), group))
        assert optimizer.steps == 3
        return same_bits(model, train(optimizer, list(resumed), rank, 7))

    assert run_ranks(3, worker) == [True] * 3


def test_another_directions_state_is_refused(tmp_path):
    model = nn.ParameterList(make_params(*SHAPES))
    train(optimizer := build("centred", model.parameters()), list(model), 0, 1)
    thinwire.save(tmp_path, model, optimizer)
    with pytest.raises(ValueError, match=r"not the state of Signum.*needs \['momentum'\]"):
        build("documented", model.parameters()).load_state_dict(optimizer.state_dict())
    with pytest.raises(CheckpointError, match="no Lion state"):
        thinwire.load(tmp_path, model, Lion(model.parameters()))


def sharded(rank, replicas, shards, seed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (replicas, shards), mesh_dim_names=("replica", "shard"))

    def cut(whole):
        return distribute_tensor(whole.detach(), mesh["shard"], [Shard(0)], src_data_rank=None)

    def train_shards(optimizer, steps):
        while optimizer.steps < steps:
            for index, param in enumerate(model):
                param.grad = cut(noise(*param.shape, seed=(rank // shards, optimizer.steps, index)))
            optimizer.step()
        return [param.full_tensor().detach().numpy() for param in model]

    model = nn.ParameterList([nn.Parameter(cut(param)) for param in make_params(*SHAPES, seed=seed)])
    return model, train_shards


def on_shards(rank, kind, folder, cuts):
    model, train_shards = sharded(rank, *cuts, seed=0)
    train_shards(optimizer := build(kind, model.parameters()), 3)
    thinwire.save(folder, model, optimizer)
    unbroken = train_shards(optimizer, 6)
    model, train_shards = sharded(rank, *cuts, seed=5)
    thinwire.load(folder, model, optimizer := build(kind, model.parameters()))
    return unbroken, train_shards(optimizer, 6)


@every_direction
@pytest.mark.parametrize("cuts", [(2, 2), (1, 4)], ids=str)
def test_it_shards_and_resumes_on_shards_or_whole(kind, cuts, tmp_path):
    results = [
        [list(map(torch.tensor, run)) for run in r] for r in on_ranks(4, on_shards, kind, tmp_path, cuts)
    ]
    assert same_bits(*(run for result in results for run in result))
    weights = expected(kind, [range(cuts[0])] * 6)
    torch.testing.assert_close(results[0][0], weights)
    if cuts[0] == 1:
        model = nn.ParameterList(make_params(*SHAPES, seed=5))
        with pytest.warns(ThinwireWarning, match="split anew"):
            thinwire.load(tmp_path, model, optimizer := build(kind, model.parameters()))
        torch.testing.assert_close(clones(train(optimizer, list(model), 0, 6)), weights)


def worker_with(kind):
    def make(group, seed):
        worker = elastic.Worker(group, seed)
        worker.optimizer = build(kind, worker.params, group)
        return worker

    return make


@every_direction
def test_it_survives_a_worker_that_dies_in_mid_vote(fleet, kind):
    workers = fleet.found(4, worker=worker_with(kind))
    workers[3].on_collective(3, 0, before=workers[3].die)
    survivors = elastic.train(workers, 7)
    assert survivors == workers[:3] and survivors[0].voters[6] == [0, 1, 2]
    elastic.assert_identical(survivors)
    torch.testing.assert_close(clones(survivors[0].params), expected(kind, survivors[0].voters))


def test_a_joiner_gets_a_members_state(fleet):
    members = fleet.found(2, worker=worker_with("centred"))
    elastic.train(members, 4)
    pace(members)
    joiner = fleet.add(members[0], worker=worker_with("centred"))
    elastic.train_until([*members, joiner], has_members(3))
    elastic.assert_identical([*members, joiner])
    assert joiner.optimizer.state[joiner.params[0]]["step"] >= 100 + 4 + len(joiner.voters)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("where", ["gradient", "ballot"])
def test_an_inf_skips_the_step_also_if_the_ballot_hides_it(size, where):
    class Spoilt(Centred):
        is_spoilt = False

        def propose(self, param, grad, state, settings):
            return grad.clamp(-1, 1) + (math.nan if self.is_spoilt else 0)

    def worker(rank, group):
        params = make_params(*SHAPES)
        train(optimizer := VotingOptimizer(params, Spoilt(), group=group), params, rank, 2)
        before = clones([*params, *optimizer.state[params[0]].values()])
        if rank == 0 and where == "gradient":
            params[0].grad[0, 0] = math.inf
        optimizer.direction.is_spoilt = rank == 0 and where == "ballot"
        optimizer.step()
        assert same_bits(before, [*params, *optimizer.state[params[0]].values()])
        return optimizer.steps, optimizer.stats.skipped_steps

    assert run_ranks(size, worker) == [(2, 1)] * size


def test_a_16_bit_weight_learns_from_unscaled_fp32_gradients():
    param, scaler = nn.Parameter(torch.ones(3, dtype=torch.bfloat16)), torch.amp.GradScaler("cpu")
    optimizer = VotingOptimizer([param], signum(), lr=1e-4, beta=0.999)
    for _ in range(200):
        optimizer.zero_grad()
        scaler.scale(param.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(optimizer.state[param]["momentum"], torch.full((3,), 1 - 0.999**200))
    assert param.tolist() == [torch.tensor(0.98).bfloat16().item()] * 3


def test_an_overlapped_vote_has_the_same_bits(monkeypatch):
    monkeypatch.setattr(layout, "STREAMED_BUCKET_WORDS", 1)

    def worker(rank, group, overlaps):
        optimizer = build("centred", params := make_params(*SHAPES), group)
        for step in range(4):
            optimizer.zero_grad()
            loss = sum((p * noise(*p.shape, seed=(rank, step, i))).sum() for i, p in enumerate(params))
            with optimizer.overlap() if overlaps else torch.enable_grad():
                loss.backward()
            optimizer.step()
        return params

    assert same_bits(*(run_ranks(3, lambda *args, how=how: worker(*args, how))[0] for how in (True, False)))


def test_state_starts_anew_for_a_parameter_that_was_resized():
    params = make_params((4, 3))
    train(optimizer := build("centred", params), params, 0, 2)
    params[0].data = torch.zeros(6, 3)
    train(optimizer, params, 0, 3)
    assert optimizer.state[params[0]]["step"] == 101 and optimizer.state[params[0]]["exp_avg"].shape == (6,)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_alike(duplicate):
    params = make_params(*SHAPES)
    train(optimizer := build("centred", params), params, 0, 2)
    twins, twin = duplicate((params, optimizer))
    assert same_bits(train(twin, twins, 0, 5), train(optimizer, params, 0, 5))


@pytest.mark.parametrize(
    ("differs", "match"),
    [({"beta": 0.5}, "beta of parameter group 0"), ({"kind": "stateless"}, "the direction.*Signum.*Signs")],
)
def test_workers_must_agree_on_the_direction_and_its_settings(differs, match):
    def worker(rank, group):
        params = make_params(*SHAPES)
        with pytest.raises(MismatchError, match=match):
            train(
                build(**{"kind": "documented", **(differs if rank else {})}, params=params, group=group),
                params,
                rank,
                1,
            )

    run_ranks(2, worker)


@pytest.mark.parametrize(
    ("methods", "error", "match"),
    [
        (
            {"propose": lambda p, g, state, _: state["last"].add_(g)},
            RuntimeError,
            "update the state in commit",
        ),
        ({"propose": lambda p, g, *_: g.flatten()}, ValueError, r"shape \(33, 7\), not .* \(231,\)"),
        ({"propose": lambda p, g, *_: g > 0}, ValueError, "signed numbers.*torch.bool"),
        ({"propose": lambda p, g, *_: (g > 0).byte()}, ValueError, "signed numbers.*torch.uint8"),
        ({"propose": lambda p, g, *_: g * 1j}, ValueError, "signed numbers.*torch.complex64"),
        ({"propose": lambda p, g, _, settings: g * settings["gain"]}, KeyError, "pass gain=... to Voting"),
        ({"propose": lambda p, g, *_: 0 / (g * 0)}, ThinwireWarning, "made a NaN of a finite gradient"),
        ({"commit": lambda p, g, state: None}, TypeError, r"commit\(param, grad, state, settings\)"),
        ({"propose": lambda *_: None}, ValueError, "not None"),
        ({"init": lambda *_: None}, TypeError, "must return a dict"),
        ({"init": lambda p, _: {"residual": p * 0}}, ValueError, "another name"),
    ],
)
def test_a_faulty_direction_is_named_and_moves_nothing(methods, error, match):
    vars(direction := Centred()).update(methods)
    params = make_params(*SHAPES)
    with pytest.raises(error, match=match):
        train(VotingOptimizer(params, direction), params, 0, 1)
    assert same_bits(params, make_params(*SHAPES))


@pytest.mark.parametrize(
    ("commit", "error", "match"),
    [
        (lambda p, g, state, _: {**state}, TypeError, "not return one"),
        (lambda p, g, *_: p.add_(g), RuntimeError, "only the vote may move"),
        (lambda p, g, state, _: state.clear(), ValueError, "removed 'exp_avg'"),
    ],
)
def test_a_faulty_commit_is_named(commit, error, match):
    vars(direction := Centred()).update(commit=commit)
    params = make_params(*SHAPES)
    with pytest.raises(error, match=match):
        train(VotingOptimizer(params, direction), params, 0, 1)


@pytest.mark.parametrize("size", [1, 2])
def test_state_that_remembers_the_weights_is_a_copy_and_commit_sees_its_step_counted(size):
    class Remembering:
        def init(self, param, settings):
            return {"first": param, "latest": param.detach(), "seen": 0}

        def propose(self, param, grad, state, settings):
            return torch.ones_like(grad)

        def commit(self, param, grad, state, settings):
            assert torch.equal(state["latest"], param + 0.5)
            state.update(latest=param.data, seen=settings["step"])

    def worker(rank, group):
        params = [nn.Parameter(torch.zeros(3))]
        train(optimizer := VotingOptimizer(params, Remembering(), lr=0.5, group=group), params, rank, 3)
        state = optimizer.state[params[0]]
        return state["first"].tolist(), state["latest"].tolist(), state["seen"]

    assert run_ranks(size, worker) == [([0] * 3, [-1.5] * 3, 3)] * size


@pytest.mark.parametrize(
    ("direction", "settings", "match"),
    [
        (Signs, {}, r"such as Signs\(\), not a class"),
        (1e-3, {}, r"needs a method init\(param, settings\), and 0.001 has none"),
        (Signs(), {"step": 5}, '"step" is taken'),
        (Signs(), {"table": {"a": 1}}, "table must be a number.*not a dict"),
        (Signs(), {"gains": [torch.ones(2)]}, "gains must be a number.*not a Tensor"),
    ],
)
def test_what_is_no_direction_or_no_setting_is_refused(direction, settings, match):
    with pytest.raises((TypeError, ValueError), match=match):
        VotingOptimizer(make_params(*SHAPES), direction, **settings)


@pytest.mark.parametrize("option", ["chek_every", "momentum_bits"])
def test_an_option_that_nothing_reads_is_pointed_out(option):
    params = make_params(*SHAPES)
    with pytest.warns(ThinwireWarning, match=f"^{option} had no effect"):
        train(build("documented", params, **{option: 8}), params, 0, 1)


def test_configure_changes_all_or_nothing_and_only_before_the_first_step():
    optimizer = build("documented", params := make_params(*SHAPES), ties="alternate")
    for changes in ({"group": thinwire.SoloGroup()}, {"agregate": "average"}, {"ties": "zero", "lr": -1}):
        with pytest.raises((TypeError, ValueError), match=list(changes)[-1]):
            optimizer.configure(**changes)
    assert (optimizer.ties, optimizer.param_groups[0]["lr"]) == ("alternate", LR)
    optimizer.configure(ties="zero", beta=0.5, kernel="reference")
    assert (optimizer.ties, optimizer.param_groups[0]["beta"], optimizer.kernel) == ("zero", 0.5, "reference")
    train(optimizer, params, 0, 1)
    with pytest.raises(RuntimeError, match="before the first step"):
        optimizer.configure(kernel=None)
