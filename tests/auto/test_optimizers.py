"""The user's optimizer under each strategy: its settings stay, and it saves and resumes."""

import pytest
import torch
from torch.optim import lr_scheduler

import thinwire
from tests.auto.runs import SGD, Net, accelerate, loss_func, mode, train, train_plainly
from tests.support.pool import on_ranks
from thinwire.errors import ThinwireWarning


def resuming(rank, folder, optim_func, methods):
    first, second = (accelerate(Net(seed=seed), optim_func, load_strategy=methods)[1] for seed in (0, 1))
    train(first)
    thinwire.save(folder, first.model, first.optim, extra=rank)
    extra = thinwire.load(folder, second.model, second.optim)
    # DDP lays out its buckets anew after its first step, which changes the order of sums.
    return extra, train(second) == pytest.approx(train(first), rel=1e-6)


@pytest.mark.parametrize(
    ("optim_func", "methods"),
    [
        (torch.optim.AdamW, []),
        (thinwire.Lion, []),
        (thinwire.Muon, [mode(zero=2, data=2), "fsdp"]),
        (thinwire.Lion, [mode(data=2, zero=2), "zero2", "vote"]),
        (thinwire.Lion, [("local_sgd", {"sync_interval": 3})]),
        (torch.optim.AdamW, [mode(tensor=2, data=2)]),
    ],
)
def test_all_ranks_save_one_checkpoint_and_resume_from_it(tmp_path, optim_func, methods):
    assert on_ranks(4, resuming, tmp_path, optim_func, methods) == [(rank, True) for rank in range(4)]
    assert len(list(tmp_path.iterdir())) == 1


def test_muon_is_given_the_model():
    optimizer = accelerate(None, thinwire.Muon, load_strategy=[])[1].optim
    assert optimizer.orthogonalized == thinwire.Muon(Net()).orthogonalized


def test_vote_changes_only_the_settings_that_it_names():
    options = {
        "optim_args": {"aggregate": "average", "momentum_bits": 8, "betas": (0.8, 0.9)},
        "optim_param_func": lambda model: [{"params": [model.last.weight], "orthogonalize": True}],
    }
    _, result, strategy = accelerate(None, thinwire.Muon, load_strategy=[("vote", {"lr": 0.01})], **options)
    [group] = result.optim.param_groups
    assert (result.optim.aggregate, result.optim.orthogonalized) == ("average", ["last.weight"])
    assert (group["lr"], group["momentum_bits"], group["betas"]) == (pytest.approx(0.01), 8, (0.8, 0.9))
    assert str(accelerate(None, thinwire.Muon, load_strategy=strategy, **options)[2]) == str(strategy)


def test_optimizers_that_would_train_wrongly_are_refused():
    model = Net()
    with pytest.raises(ValueError, match="from their argument"):
        accelerate(model, optim_param_func=lambda _: list(model.parameters()), time_limit=1)
    with pytest.raises(ValueError, match='the method "local_sgd"'):
        accelerate(None, lambda p: thinwire.LocalSGD(torch.optim.SGD(p), sync_interval=2), load_strategy=[])
    with pytest.raises(ValueError, match="cannot maximize"):
        accelerate(optim_args={"maximize": True}, load_strategy=["vote"])


@pytest.mark.filterwarnings("error::thinwire.errors.ThinwireWarning")
def test_half_under_local_sgd_learns_from_gradients_too_small_for_fp16():
    tiny = 2.0**-22
    _, result, _ = accelerate(
        loss_func=lambda batch, output: tiny * loss_func(batch, output),
        optim_args={**SGD, "lr": SGD["lr"] / tiny},
        load_strategy=[("half", "fp16"), "local_sgd"],
    )
    assert [loss / tiny for loss in train(result)] == pytest.approx(train_plainly(), rel=1e-2)


def test_half_warns_of_lbfgs_inside_local_sgd_which_gets_no_masters():
    with pytest.warns(ThinwireWarning, match="LBFGS steps in 16 bits"):
        accelerate(None, torch.optim.LBFGS, load_strategy=[("half", "bf16"), "local_sgd"])


SCHEDULERS = {
    "one cycle": (lr_scheduler.OneCycleLR, {"max_lr": 1e-3, "total_steps": 12}),
    "cosine": (lr_scheduler.CosineAnnealingLR, {"T_max": 6, "eta_min": 4e-4}),
    "warm-up": (lr_scheduler.LambdaLR, {"lr_lambda": lambda step: step / 8}),
    "cyclic, hidden in a function": (lambda one: lr_scheduler.CyclicLR(one, 1e-4, 1e-3, 3), {}),
    "sequence": (
        lambda one: lr_scheduler.SequentialLR(
            one, [lr_scheduler.LinearLR(one), lr_scheduler.CosineAnnealingLR(one, 4, 5e-4)], [3]
        ),
        {},
    ),
    "plateau": (lr_scheduler.ReduceLROnPlateau, {"patience": 0, "factor": 0.5, "min_lr": 2e-4}),
}


def rates(optimizer, scheduler, steps):
    found = []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        assert scheduler.get_last_lr() == found[-1:]
        optimizer.step()
        scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return found


def scheduled(name):
    kind, arguments = SCHEDULERS[name]
    options = {"lr_scheduler_cls": kind, "lr_scheduler_args": arguments}
    return accelerate(None, torch.optim.AdamW, load_strategy=["vote"], **options)[1:]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_vote_follows_any_scheduler_at_the_share_that_it_prints(name):
    kind, arguments = SCHEDULERS[name]
    plain = torch.optim.AdamW(Net().parameters())
    expected = [rate / 4 for rate in rates(plain, kind(plain, **arguments), 10)]
    (first, strategy), (second, _) = scheduled(name), scheduled(name)
    assert "Lion takes the place of AdamW, at 0.25 times the scheduler's rates" in str(strategy)
    found = rates(first.optim, first.lr_scheduler, 4)
    second.optim.load_state_dict(first.optim.state_dict())
    second.lr_scheduler.load_state_dict(first.lr_scheduler.state_dict())
    assert found + rates(second.optim, second.lr_scheduler, 6) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["one cycle", "warm-up"])
def test_a_run_saved_with_no_share_keeps_its_rates(name):
    kind, arguments = SCHEDULERS[name]
    earlier = thinwire.Lion(Net().named_parameters(), lr=2.5e-4)
    scheduler, (resumed, _) = kind(earlier, **arguments), scheduled(name)
    rates(earlier, scheduler, 4)
    resumed.optim.load_state_dict(earlier.state_dict())
    resumed.lr_scheduler.load_state_dict(scheduler.state_dict())
    assert rates(resumed.optim, resumed.lr_scheduler, 6) == rates(earlier, scheduler, 6)


def test_the_printed_rates_are_those_of_the_groups_in_this_run():
    strategy = accelerate(None, torch.optim.AdamW, load_strategy=["vote"])[2]

    def groups(model):
        return [{"params": [model.last.weight], "lr": 4e-2}, {"params": [model.last.bias], "lr": 0.0}]

    _, result, strategy = accelerate(None, torch.optim.AdamW, load_strategy=strategy, optim_param_func=groups)
    assert [group["lr"] for group in result.optim.param_groups] == [1e-2, 0]
    assert strategy.reasons["vote"] == "asked for; Lion at lr 0.01 and 0 takes the place of AdamW"
