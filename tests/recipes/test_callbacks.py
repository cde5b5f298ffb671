"""A recipe's stop on a signal, its metrics and its initial loss. `on_...` functions run in workers."""

import functools
import itertools
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, DefaultFlowCallback

from tests.support.fleet import wait_until
from tests.support.interpreters import forked
from tests.support.ranks import same_bits
from tests.support.recipes import QUICK, blocks_of, on_pair, on_running, results, run_recipe
from thinwire import ElasticGroup
from thinwire.cli.report import report
from thinwire.recipes.callbacks import MetricsCallback, Stopped

SMALL = {
    "run_clm": "--block_size 16",
    "sft_llama2": "--seq_length 16 --load_in_4bit False",
    "dpo_llama2": "--gradient_accumulation_steps 1 --load_in_4bit False",
}
every_recipe = pytest.mark.parametrize("recipe", SMALL)


def on_a_signal(rank, folder, flags, signals, recipe="run_clm"):
    """`signals` gives, by rank, those that come in step 3. Returns how the run ended."""
    rank = int(os.environ["RANK"]) if rank is None else rank

    def send(self, args, state, control, **_):
        for number in signals.get(rank, ()) if state.global_step == 2 else ():
            signal.raise_signal(number)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with mock.patch.object(DefaultFlowCallback, "on_optimizer_step", send):
            on_running(rank, folder, recipe, flags)
    except Stopped as stopped:
        return "left" if stopped.run_goes_on else "stopped"
    except KeyboardInterrupt:
        return "interrupted"
    finally:
        signal.signal(signal.SIGINT, before)
    return "finished"


@pytest.fixture
def flags(gpt2, text):
    model = f"--model_name_or_path {gpt2} --train_file {text} --block_size 16 --learning_rate 0.01"
    return f"{QUICK} {model} --do_train --do_eval --max_eval_samples 4 --logging_steps 2 --max_steps 8"


def summary_of(out):
    return json.loads((out / "summary.json").read_text())


def rows_of(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "more",
    [
        "--save_strategy no --save_only_model",
        "--lion --async_grad --max_train_samples 16 --eval_strategy epoch",  # step 4 ends an epoch
        "--lion --eval_strategy steps --eval_steps 1 --save_strategy best --metric_for_best_model loss "
        "--greater_is_better",
        "--local_sgd 3",  # it polls in steps 1, 2 and then at least once in 3: step 4 or 5 is inside a round
        "--streaming_muon --bits 4",  # the request rides on the next flight
    ],
    ids=["ddp", "vote", "best", "local", "streaming"],
)
def test_a_signal_to_one_worker_stops_all_and_the_same_command_resumes(pair, flags, tmp_path, more):
    out, command = tmp_path / "out", f"{flags} {more} --output_dir out"
    unbroken = on_pair(pair, tmp_path, "run_clm", f"{command} --output_dir unbroken")
    assert pair(on_a_signal, tmp_path, command, {1: [signal.SIGTERM]}) == ("stopped", "stopped")
    step = summary_of(out)["steps"]
    assert (
        step in ((4, 5, 6) if "local" in more or "bits" in more else (4,)) and not summary_of(out)["finished"]
    )
    assert not [name for name in ("model.safetensors", "eval_results.json") if (out / name).exists()]

    resumed = on_pair(pair, tmp_path, "run_clm", command)
    assert f"checkpoint-{step}" in resumed["notices"] and resumed["weights"] == unbroken["weights"]
    assert summary_of(out) == summary_of(tmp_path / "unbroken") and summary_of(out)["finished"]
    rows = rows_of(out)
    assert [row["step"] for row in rows if "loss" in row] == [2, 4, 6, 8]
    assert rows[-1]["val_loss"] == results(out)["eval_loss"]
    assert all(earlier["seconds"] < later["seconds"] for earlier, later in itertools.pairwise(rows))
    if "async_grad" in more:
        sent = [row["bytes_sent"] for row in rows]
        assert sent[0] < sent[1] < sent[2] < sent[3]


def reported(out):
    """The report's cells for a run: whether it has finished, its steps, and its first validation loss."""
    report([str(out)], str(out.with_suffix(".html")))
    cells = re.findall("<td>(.*?)</td>", out.with_suffix(".html").read_text())
    return cells[2], int(cells[3]), float(cells[6])


@every_recipe
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_every_recipe_stops_reports_and_resumes(gpt2, questions, tmp_path, recipe, number):
    """After SIGTERM the resume names only the folder, so all else comes from the record."""
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {questions} {SMALL[recipe]} --do_train"
    flags += " --do_eval --max_eval_samples 2 --lion --async_grad --seed 7 --warmup_steps 2 --logging_steps 1"
    unbroken = on_running(0, tmp_path, recipe, f"{flags} --output_dir unbroken")
    out, initial_loss = tmp_path / "out", results(tmp_path / "unbroken")["eval_loss_before_training"]
    assert on_a_signal(0, tmp_path, f"{flags} --output_dir out", {0: [number]}, recipe) == "stopped"
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-4"]
    assert reported(out) == ("no", 4, pytest.approx(initial_loss, abs=0.01))

    resumed = on_running(0, tmp_path, recipe, f"{flags if number == signal.SIGINT else ''} --output_dir out")
    assert "checkpoint-4" in resumed["notices"] and resumed["weights"] == unbroken["weights"]
    assert reported(out) == ("yes", 6, pytest.approx(initial_loss, abs=0.01))
    assert summary_of(out) == summary_of(tmp_path / "unbroken")


def test_a_second_ctrl_c_stops_at_once(flags, tmp_path):
    command = f"{flags} --save_steps 2 --output_dir out"
    assert on_a_signal(0, tmp_path, command, {0: [signal.SIGINT] * 2}) == "interrupted"
    assert [path.name for path in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-2"]
    assert not (tmp_path / "out/summary.json").exists()


def test_a_signal_before_the_last_step_lets_the_run_finish(flags, tmp_path):
    assert (
        on_a_signal(0, tmp_path, f"{flags} --max_steps 4 --output_dir out", {0: [signal.SIGINT]})
        == "finished"
    )


@pytest.mark.slow
def test_elastic_workers_leave_one_by_one_and_stop_together(crowd, flags, tmp_path):
    def endings(out, ranks):
        command = f"{flags} --lion --async_grad --elastic --output_dir {out}"
        crowd.found(2, on_a_signal, None, tmp_path, command, {rank: [signal.SIGTERM] for rank in ranks})
        return crowd.results()

    assert endings("one", [0]) == ("left", "finished")
    assert [(row["step"], row["members"]) for row in rows_of(tmp_path / "one")][-2:] == [(6, 1), (8, 1)]
    assert endings("all", [0, 1]) == ("stopped", "stopped") and (tmp_path / "all/checkpoint-4").is_dir()
    assert endings("all", []) == ("finished", "finished")
    assert (
        summary_of(tmp_path / "all")["initial_val_loss"] == summary_of(tmp_path / "one")["initial_val_loss"]
    )


def on_a_signal_with_own_flags(folder, flags, own, sends):
    """The signal comes before this worker's second step, wherever the run is by then."""
    steps = itertools.count()

    def send(*_, **__):
        if next(steps) == 1 and sends:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(DefaultFlowCallback, "on_step_begin", send):
        return on_a_signal(None, folder, f"{flags} {own[int(os.environ['RANK'])]}", {})


@pytest.mark.slow
def test_unlike_machines_that_stream_stop_together_and_resume(crowd, flags, text, questions, tmp_path):
    command = f"{flags} --streaming_muon --elastic --own_data --validation_file {text} --output_dir out"
    own = ["", f"--per_device_train_batch_size 3 --bf16 --train_file {questions}"]
    crowd.found(2, on_a_signal_with_own_flags, tmp_path, f"{command} --max_steps 100000", own, True)
    assert crowd.results() == ("stopped", "stopped")
    step = summary_of(tmp_path / "out")["steps"]
    assert (tmp_path / f"out/checkpoint-{step}").is_dir()
    crowd.found(2, on_a_signal_with_own_flags, tmp_path, f"{command} --max_steps {step + 4}", own, False)
    assert crowd.results() == ("finished", "finished")
    assert [row["step"] for row in rows_of(tmp_path / "out")] == sorted(
        {*range(2, step + 5, 2), step, step + 4}
    )


def on_waiting_for_two(flags):
    from_env = functools.partial(ElasticGroup.from_env, min_workers=2)
    with mock.patch.object(ElasticGroup, "from_env", from_env):
        trainer, _ = run_recipe("run_clm", flags)
    trainer.group.close()
    return trainer.state.global_step


@pytest.mark.slow
def test_a_joiner_gets_the_initial_loss_from_the_run(crowd, flags, tmp_path):
    command = f"{flags} --lion --async_grad --elastic --output_dir {tmp_path}"
    crowd.found(1, on_waiting_for_two, f"{command}/first")
    wait_until((tmp_path / "first/run.json").exists, 120)
    crowd.join(on_waiting_for_two, f"{command}/joiner")
    assert crowd.results() == (8, 8)
    assert (
        summary_of(tmp_path / "joiner")["initial_val_loss"]
        == results(tmp_path / "first")["eval_loss_before_training"]
    )


@pytest.mark.slow
@forked()
def test_a_signal_to_the_whole_process_group_spares_the_loaders_processes(flags, tmp_path):
    """That is how torchrun passes one on."""
    words = f"{flags} --max_steps 1000000 --save_strategy no --dataloader_num_workers 1 --output_dir out"
    command = [sys.executable, "-m", "thinwire.recipes.run_clm", *words.split()]
    metrics = tmp_path / "out/metrics.jsonl"
    with subprocess.Popen(
        command, cwd=tmp_path, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        try:
            wait_until(
                lambda: process.poll() is not None or (metrics.exists() and metrics.stat().st_size), 300
            )
            os.killpg(process.pid, signal.SIGTERM)
            errors = process.communicate(timeout=300)[1].decode()
        finally:
            process.kill()
    assert process.returncode == 130 and "the same command resumes" in errors, errors
    assert Path(tmp_path, "out", f"checkpoint-{summary_of(tmp_path / 'out')['steps']}").is_dir()


@every_recipe
def test_the_initial_loss_is_the_untrained_models(gpt2, questions, tmp_path, recipe):
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {questions} {SMALL[recipe]} --do_train"
    flags += " --do_eval --per_device_eval_batch_size 1 --max_steps 2 --warmup_steps 0 --learning_rate 0.05"
    trainer, _ = run_recipe(recipe, f"{flags} --output_dir {tmp_path}/out")
    if recipe == "dpo_llama2":
        expected = math.log(2)  # the policy is still its reference
    else:
        model = AutoModelForCausalLM.from_pretrained(gpt2)
        blocks = [torch.tensor([block]) for block in blocks_of(trainer.eval_dataset)]
        expected = statistics.fmean(model(block, labels=block).loss.item() for block in blocks)
    assert results(tmp_path / "out")["eval_loss_before_training"] == pytest.approx(expected, rel=1e-5)
    assert results(tmp_path / "out")["eval_loss"] != pytest.approx(expected, rel=1e-4)


@every_recipe
def test_the_initial_evaluation_changes_no_bit(gpt2, questions, tmp_path, monkeypatch, recipe):
    # Such a CPU has an inference kernel, for which bitsandbytes repacks weights.
    monkeypatch.setattr(pytest.importorskip("bitsandbytes.nn.modules"), "has_avx512bf16", lambda: True)
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {questions} --do_train --do_eval --max_steps 2"
    flags += " --warmup_steps 0 --learning_rate 0.01 --output_dir"
    ours, _ = run_recipe(recipe, f"{flags} {tmp_path}/a")
    monkeypatch.setattr(MetricsCallback, "on_train_begin", lambda *_, **__: None)
    without, _ = run_recipe(recipe, f"{flags} {tmp_path}/b")
    assert [("eval_loss_before_training" in results(tmp_path / name)) for name in "ab"] == [True, False]
    assert same_bits(ours.model.parameters(), without.model.parameters())
