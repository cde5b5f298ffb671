"""The trainers on machines that differ. Functions named `on_...` run in worker processes."""

import pytest
from datasets import Dataset

import thinwire
from tests.hf.trainers import build
from tests.support.onlooker import HoldsBack, Onlooker
from thinwire.errors import InputError


def rows_from(first, count):
    blocks = [[row] * 8 for row in range(first, first + count)]
    return Dataset.from_dict({"input_ids": blocks, "labels": blocks})


def rows_of(*workers):
    return [row for worker in workers for step in worker.steps.values() for row in step.rows]


def unequal(group):
    """Steps of 2 and of 6 rows."""
    sizes = {"per_device_train_batch_size": 2 + group.rank, "gradient_accumulation_steps": 1 + group.rank}
    return {**sizes, "bf16": group.rank == 1}


def on_voting(folder):
    with thinwire.ElasticGroup.from_env() as group:
        options = {"max_steps": -1, "num_train_epochs": 1, **unequal(group)}
        trainer = build("plain", folder, data=rows_from(0, 48), extra={"group": group}, **options)
        onlooker = Onlooker(trainer)
        trainer.train()
        return onlooker.outcome()


def test_voters_with_other_batches_and_dtypes_cover_an_epoch_once(crowd, tmp_path):
    crowd.found(2, on_voting, tmp_path)
    small, large = crowd.results()
    assert small.weights == large.weights and small.state.global_step == 6
    assert len(rows_of(small)) == 12 and sorted(rows_of(small, large)) == list(range(48))


def on_streaming(folder, streamed, checkpoint=None):
    with thinwire.ElasticGroup.from_env() as group:
        data, holder = rows_from(0, 60), HoldsBack(group, folder / "sign", 6)
        options = {"max_steps": 15} if streamed else {"max_steps": -1, "num_train_epochs": 2}
        options |= {"optim_args": "optimizer=streaming", "logging_steps": 2, **unequal(group)}
        options |= {"eval_strategy": "steps" if streamed else "epoch", "eval_steps": 8}
        options |= {"save_strategy": "steps", "save_steps": 10, "include_num_input_tokens_seen": "all"}
        extra = {"group": group, "callbacks": [holder], "eval_dataset": data.select(range(4))}
        data = data.to_iterable_dataset() if streamed else data
        trainer = build("plain", folder / "out", data=data, extra=extra, **options)
        onlooker = Onlooker(trainer)
        trainer.train(checkpoint)
        return onlooker.outcome(), holder.seen, holder.rates


@pytest.mark.parametrize("streamed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_members_at_their_own_pace_go_by_the_runs_steps(crowd, tmp_path, streamed):
    crowd.found(2, on_streaming, tmp_path, streamed)
    workers, seen, rates = zip(*crowd.results(), strict=True)
    fast, slow = workers
    assert seen == (list(range(1, 16)),) * 2  # of 8 rows each
    assert all(rate == pytest.approx(1e-3 * (1 - step / 15)) for own in rates for step, rate in own.items())
    assert fast.weights == slow.weights and fast.logged["eval_loss"] == slow.logged["eval_loss"]
    assert list(fast.logged["eval_loss"]) == [8, 15]
    assert all(
        list(w.logged["loss"]) == list(range(2, 15, 2)) and min(w.logged["loss"].values()) > 3
        for w in workers
    )
    assert {worker.state.num_input_tokens_seen for worker in workers} == {8 * len(rows_of(*workers))}
    assert sorted(path.name for path in tmp_path.glob("out/checkpoint-*")) == [
        "checkpoint-10",
        "checkpoint-15",
    ]
    if not streamed:
        crowd.found(2, on_streaming, tmp_path, streamed, str(tmp_path / "out" / "checkpoint-10"))
        workers, seen, rates = zip(*crowd.results(), strict=True)
        assert seen == (list(range(11, 16)),) * 2 and rates[0][10] == pytest.approx(1e-3 / 3)
        assert workers[0].state.epoch == 2


def on_own_data(folder, optim_args):
    with thinwire.ElasticGroup.from_env() as group:
        data, extra = (
            rows_from(40, 6) if group.rank == 1 else rows_from(0, 12),
            {"group": group, "own_data": True},
        )
        with pytest.raises(InputError, match="own_data leaves no epochs"):
            build("plain", folder, extra=extra, max_steps=-1)
        trainer = build("plain", folder, data=data, extra=extra, max_steps=3, optim_args=optim_args)
        onlooker = Onlooker(trainer)
        trainer.train()
        return onlooker.outcome()


@pytest.mark.slow
def test_a_machine_trains_on_all_of_its_own_data_while_the_others_share_the_runs(crowd, tmp_path):
    crowd.found(3, on_own_data, tmp_path, "")
    first, own, last = crowd.results()
    assert first.weights == own.weights == last.weights
    assert sorted(rows_of(own)) == list(range(40, 46)) and sorted(rows_of(first, last)) == list(range(12))
    crowd.found(3, on_own_data, tmp_path, "optimizer=streaming")
    first, own, last = crowd.results()
    assert first.weights == own.weights and min(rows_of(own)) >= 40 and max(rows_of(first, last)) < 12
