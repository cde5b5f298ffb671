"""The trainers balance a vote. Only passes advance a worker's clock. `on_...` runs in worker processes."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

import thinwire
from tests.hf.trainers import bits_of, build, dataset
from tests.support import tiny
from tests.support.fleet import wait_until
from tests.support.onlooker import die, logs_by_name_and_step
from tests.support.recipes import QUICK, run_recipe
from thinwire.errors import InputError, ThinwireWarning
from thinwire.hf import AsyncTrainer
from thinwire.train import balance

ROWS = 58  # 7 steps of 8 rows, and a short one
OPTIONS = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "logging_steps": 1}


def numbered(count):
    blocks = [[row % 60, row // 60, *range(row % 5, row % 5 + 6)] for row in range(count)]
    return Dataset.from_dict({"input_ids": blocks, "labels": [[-100, *block[1:]] for block in blocks]})


@contextlib.contextmanager
def taking(seconds):
    """Each pass takes so long."""
    clock, step = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now), AsyncTrainer.compute_loss

    def timed(*args, **kwargs):
        clock.now += seconds
        return step(*args, **kwargs)

    with (
        mock.patch.object(balance, "time", clock),
        mock.patch.object(AsyncTrainer.__bases__[0], "compute_loss", timed),
    ):
        yield


class Witness(TrainerCallback):
    """Notes each step's rows and their loss, and checks its gradient against one pass over them all."""

    def __init__(self, trainer, after_step):
        self.trainer, self.after_step, self.now = trainer, after_step, []
        self.rows, self.losses, self.events = {}, {}, []
        trainer.add_callback(self)
        step = trainer.training_step

        def noting(model, inputs, *args):
            self.now.append(inputs["input_ids"])
            return step(model, inputs, *args)

        trainer.training_step = noting

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        ids, params, self.now = torch.cat(self.now), list(model.parameters()), []
        loss = model(input_ids=ids, labels=ids).loss
        torch.testing.assert_close([param.grad for param in params], list(torch.autograd.grad(loss, params)))
        if self.trainer.group is None or self.trainer.group.is_member:
            step = state.global_step + 1
            self.rows[step], self.losses[step] = (ids[:, 0] + 60 * ids[:, 1]).tolist(), loss.item()

    def on_step_begin(self, *args, **kwargs):
        self.events.append("b")

    def on_step_end(self, args, state, control, **kwargs):
        assert args.gradient_accumulation_steps == 4
        self.events.append("e")
        self.after_step(state.global_step)

    def on_epoch_end(self, args, state, control, **kwargs):
        self.events.append("|")


def trained(folder, seconds, options, *, group=None, rows=ROWS, resume=None, after_step=id, by_tokens=True):
    model = tiny.model()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    extra = {"group": group, "balance": seconds is not None}
    options = {**OPTIONS, "max_grad_norm": 0, **options}
    trainer = build("plain", folder, model=model, extra=extra, **{"data": numbered(rows), **options})
    trainer.model_accepts_loss_kwargs = by_tokens
    witness = Witness(trainer, after_step)
    with taking(seconds or 0):
        trainer.train(resume)
    return SimpleNamespace(
        rows=witness.rows,
        losses=witness.losses,
        events="".join(witness.events),
        logged=logs_by_name_and_step(trainer.state),
        weights=bits_of(trainer.model.state_dict().values()),
    )


def rows_by_step(workers):
    return {step: sorted(row for w in workers for row in w.rows.get(step, ())) for step in workers[0].rows}


def assert_logs_are_means_over_all_rows(workers):
    for step, rows in rows_by_step(workers).items():
        total = sum(w.losses[step] * len(w.rows[step]) for w in workers)
        assert workers[0].logged["loss"][step] == pytest.approx(total / len(rows), rel=1e-5)
        assert all(w.logged["passes"][step] == len(w.rows[step]) for w in workers)


def on_fixed(rank, folder, balances, resume=None):
    options = {"max_steps": 10, "save_strategy": "steps", "save_steps": 6}
    return trained(folder, 1 + 2 * rank if balances else None, options, resume=resume)


def test_a_fixed_group_trains_on_each_steps_usual_rows_also_after_a_resume(pair, tmp_path):
    usual = pair(on_fixed, tmp_path / "usual", False)
    workers = fast, slow = pair(on_fixed, tmp_path, True)
    assert [len(rows) for rows in fast.rows.values()] == [4, 4, 4, 4, 6, 6, 6, 1, 6, 6]
    assert rows_by_step(workers) == rows_by_step(usual) and fast.weights == slow.weights
    assert fast.events == slow.events == usual[0].events == 8 * "be" + "|bebe|"
    for name in ("epoch", "learning_rate"):
        assert fast.logged[name] == pytest.approx(usual[0].logged[name])
    assert_logs_are_means_over_all_rows(workers)
    resumed = pair(on_fixed, tmp_path, True, str(tmp_path / "checkpoint-6"))
    assert rows_by_step(resumed) == {step: rows for step, rows in rows_by_step(usual).items() if step > 6}


def on_elastic(folder, resume=None):
    with thinwire.ElasticGroup.from_env() as group:
        options = {"max_steps": -1, "num_train_epochs": 1, "save_strategy": "steps", "save_steps": 5}
        seconds = 1 + 2 * group.rank
        return trained(folder, seconds, options, group=group, rows=56, resume=resume, by_tokens=False)


@pytest.mark.slow
def test_an_elastic_group_covers_an_epoch_once_also_with_a_resume(crowd, tmp_path):
    crowd.found(2, on_elastic, tmp_path)
    workers = fast, slow = crowd.results()
    assert [len(rows) for rows in slow.rows.values()] == [4, 4, 4, 4, 2, 2, 2]
    steps = rows_by_step(workers)
    assert sorted(row for rows in steps.values() for row in rows) == list(range(56))
    assert fast.weights == slow.weights and fast.events == 7 * "be" + "|"
    assert_logs_are_means_over_all_rows(workers)
    crowd.found(2, on_elastic, tmp_path, str(tmp_path / "checkpoint-5"))
    assert rows_by_step(crowd.results()) == {6: steps[6], 7: steps[7]}


def on_replacing(folder):
    """The third worker dies after step 5. The others wait for the one that takes its place."""

    def after_step(step):
        if step == 5 and os.environ.get("RANK") == "2":
            (folder / "lost").touch()
            die()

    if "RANK" not in os.environ:
        wait_until((folder / "lost").exists, 100)
    with thinwire.ElasticGroup.from_env(min_workers=3) as group:
        seconds = 1 if os.environ.get("RANK") == "0" else 4
        return trained(folder, seconds, {"max_steps": 13}, group=group, rows=240, after_step=after_step)


@pytest.mark.slow
def test_no_row_repeats_when_a_worker_is_lost_and_another_joins(crowd, tmp_path):
    crowd.found(3, on_replacing, tmp_path)
    crowd.join(on_replacing, tmp_path)
    first, second, _, joiner = crowd.results()
    workers = first, second, joiner
    rows = [row for worker in workers for step in worker.rows.values() for row in step]
    assert len(rows) == len(set(rows)) and first.weights == second.weights == joiner.weights
    assert [len(worker.rows[13]) for worker in workers] == [8, 2, 2]


def on_dealt_stream(folder, resume=None):
    with thinwire.ElasticGroup.from_env() as group:
        options = {"data": numbered(768).to_iterable_dataset(256), "save_strategy": "steps"}
        options["max_steps"] = 8 if resume else 6
        return trained(folder, 1 + 2 * group.rank, options, group=group, resume=resume)


@pytest.mark.slow
def test_a_stream_that_is_dealt_in_parts_is_balanced_without_repeats(crowd, tmp_path):
    crowd.found(2, on_dealt_stream, tmp_path)
    workers = fast, slow = crowd.results()
    assert [len(rows) for rows in slow.rows.values()] == [4, 4, 4, 4, 2, 2] and fast.weights == slow.weights
    crowd.found(2, on_dealt_stream, tmp_path, str(tmp_path / "checkpoint-6"))
    owns = [[row for step in w.rows.values() for row in step] for w in (*workers, *crowd.results())]
    assert all([row % 3 for row in own] == [place % 3 for place in range(len(own))] for own in owns)
    assert len({row for own in owns for row in own}) == sum(map(len, owns)) == 8 * 8


def on_recipe(rank, flags):
    with taking(1 + 2 * rank):
        trainer, _ = run_recipe("dpo_llama2", flags)
    return logs_by_name_and_step(trainer.state)["passes"]


@pytest.mark.slow
def test_a_recipe_balances_and_its_resume_does_too(pair, gpt2, tmp_path):
    questions, tmp_path = tiny.save_jsonl(tiny.QUESTIONS, tmp_path / "rows.jsonl"), tmp_path / "out"
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {questions} --output_dir {tmp_path}"
    first = "--muon --balance --per_device_train_batch_size 1 --gradient_accumulation_steps 2 --max_steps 1"
    first += " --load_in_4bit False --max_eval_samples 2 --logging_steps 1 --max_length 16"
    pair(on_recipe, f"{flags} {first}")
    fast, slow = pair(on_recipe, f"{flags} --per_device_train_batch_size 1")
    assert (list(fast.values()), list(slow.values())) == ([2, 2, 2, 2, 2, 3], [2, 2, 2, 2, 2, 1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optim_args": "optimizer=streaming"}, "balance is for a vote, and not for StreamingMuon"),
        ({"train_sampling_strategy": "group_by_length"}, "random or sequential"),
        ({"data": dataset("plain").to_iterable_dataset()}, "An elastic run can balance a stream"),
    ],
)
def test_what_cannot_be_balanced_is_refused(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        build("plain", tmp_path, extra={"balance": True}, **OPTIONS, **options).train()


def test_one_pass_a_step_cannot_be_relieved(tmp_path):
    with pytest.warns(ThinwireWarning, match="gradient_accumulation_steps=1"):
        build("plain", tmp_path, extra={"balance": True}, max_steps=1).train()
