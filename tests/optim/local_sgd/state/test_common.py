"""The common weights: what evaluation and saving see, and that looking at them changes nothing."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

import thinwire
from tests.optim.local_sgd.runs import backward, sgd
from tests.support.ranks import clones, noise, run_ranks, same_bits
from thinwire.errors import ThinwireWarning


def build(group, seed=0, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(40, 64), nn.Linear(64, 40), nn.Linear(40, 64)).to(dtype)
    model[2].weight = model[0].weight
    for index, param in enumerate(model.parameters()):
        param.data.copy_(noise(*param.shape, seed=(seed, index)))
    return model, thinwire.LocalSGD(sgd(model.parameters()), bits=3.0, group=group)


def train(model, optimizer, rank, until, between=lambda: None):
    while optimizer.steps < until:
        backward(list(model.parameters()), rank, optimizer.steps)
        optimizer.step()
        between()
    return clones(model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_eval_and_state_dicts_have_the_same_weights_on_all_and_change_nothing(dtype):
    def worker(rank, group):
        undisturbed = train(*build(group, dtype=dtype), rank, 12)
        model, optimizer = build(group, dtype=dtype)

        def look():
            model.load_state_dict(model.state_dict())
            model.eval()
            optimizer.state_dict()
            model.train()

        own = train(model, optimizer, rank, 12, look)
        assert same_bits(own, undisturbed)
        state = model.state_dict()
        assert state["0.weight"] is state["2.weight"]
        saved = [state[name] for name, _ in model.named_parameters()]
        shown = clones(nn.Sequential(model).eval().parameters())
        assert same_bits(shown, saved, [model.state_dict()[name] for name, _ in model.named_parameters()])
        state = model.state_dict()
        model.train()
        assert same_bits(shown, [state[name] for name, _ in model.named_parameters()])
        return own, shown

    (first, first_shown), (second, second_shown) = run_ranks(2, worker)
    assert same_bits(first_shown, second_shown) and not same_bits(first, second)
    start = list(build(None, dtype=dtype)[0].parameters())
    assert not same_bits(first_shown, start) and not same_bits(first_shown, first)


@pytest.mark.parametrize("is_model_first", [False, True])
@pytest.mark.parametrize("in_eval", [False, True])
def test_plain_state_dicts_resume_bit_for_bit_in_either_order(is_model_first, in_eval):
    def worker(rank, group):
        model, optimizer = build(group)
        train(model, optimizer, rank, 7)
        model.train(not in_eval)
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        unbroken = train(model.train(), optimizer, rank, 14)
        loads = list(zip(fresh := build(group, seed=5), torch.load(io.BytesIO(file.getvalue())), strict=True))
        for item, state in loads if is_model_first else loads[::-1]:
            item.load_state_dict(state)
        assert same_bits(train(*fresh, rank, 14), unbroken)

    run_ranks(2, worker)


@pytest.mark.parametrize("in_eval", [False, True])
def test_weights_that_the_loop_loads_are_the_ones_that_are_shown_saved_and_kept(in_eval):
    def worker(rank, group):
        model, optimizer = build(group)
        train(model, optimizer, rank, 7)
        best = build(None, seed=9)[0]
        model.train(not in_eval).load_state_dict(best.state_dict())
        for look in (model.eval, model.train, optimizer.sync, model.eval):
            look()
            assert same_bits(model.parameters(), best.parameters())
            assert same_bits(model.state_dict().values(), best.state_dict().values())

    run_ranks(2, worker)


def test_a_copy_of_the_model_is_free_of_the_run_and_the_model_holds_no_optimizer():
    def worker(rank, group):
        model, optimizer = build(group)
        own = train(model, optimizer, rank, 7)
        torch.save(model, file := io.BytesIO())
        for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            assert not twin.eval().training and model.training
            assert same_bits(twin.parameters(), model.parameters(), own)
        optimizer.sync()
        reference = weakref.ref(optimizer)
        del optimizer
        gc.collect()
        assert reference() is None and not model.eval().training

    run_ranks(2, worker)


def test_a_train_method_that_the_user_has_set_on_the_model_stays():
    def worker(rank, group):
        model, optimizer = build(group)
        model.train = (modes := []).append
        own = train(model, optimizer, rank, 7)
        model.eval()
        assert modes == [False] and not same_bits(own, model.parameters())

    run_ranks(2, worker)


def test_a_loop_that_stays_in_eval_mode_is_told():
    def worker(rank, group):
        model, optimizer = build(group)
        train(model, optimizer, rank, 3)
        train(model.eval(), optimizer, rank, 6)  # once is harmless
        with pytest.raises(ThinwireWarning, match=r"call model.train\(\)"):  # the suite makes it an error
            train(model, optimizer, rank, 12, model.eval)

    run_ranks(2, worker)
