"""Whether a recipe starts, resumes or refuses, and with which options."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import RELEASED, tiny
from tests.support.ranks import same_bits
from tests.support.recipes import QUICK, TEXT, blocks_of, on_pair, results, run_recipe
from thinwire.errors import CheckpointError, InputError
from thinwire.recipes import sft_llama2
from thinwire.train.folder import Program, RunFolder
from thinwire.train.history import read_history

every_recipe = pytest.mark.parametrize("recipe", ["run_clm", "sft_llama2", "dpo_llama2"])


@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "stopped-runs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def short_run(recipe, gpt2, questions, tmp_path):
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {questions} --do_train --do_eval --max_steps 1"
    flags += " --block_size 16" if recipe == "run_clm" else " --load_in_4bit False"
    return f"{flags} --gradient_accumulation_steps 1 --max_eval_samples 2 --output_dir {tmp_path}/out"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["run_clm", "sft_llama2", "dpo_llama2"])
def test_the_same_command_resumes_a_stream_exactly_past_its_first_pass(pair, gpt2, tmp_path, recipe):
    data = tiny.save_jsonl(tiny.QUESTIONS[:12], tmp_path / "few.jsonl")
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {data} --output_dir out --lion --async_grad"
    flags += " --streaming --save_steps 4 --do_train --learning_rate 1e-3 --warmup_steps 0 --bf16"
    unbroken = on_pair(pair, tmp_path, recipe, flags)
    (tmp_path / "out/checkpoint-6/trainer_state.json").unlink()
    resumed = on_pair(pair, tmp_path, recipe, flags)
    assert (
        "resuming from out/checkpoint-4" in resumed["notices"] and resumed["weights"] == unbroken["weights"]
    )


def test_results_are_overwritten_only_on_request(gpt2, text, tmp_path):
    out = tmp_path / "out"
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {text} --do_train --output_dir {out}"
    run_recipe("run_clm", f"{flags} --lion --async_grad")
    with pytest.raises(InputError, match="holds a run with --lion True, not False"):
        run_recipe("run_clm", f"{flags} --lion False")
    with pytest.raises(InputError, match="no such file"):
        run_recipe("run_clm", f"{flags} --overwrite_output_dir --train_file absent.txt")
    assert (out / "checkpoint-6").exists()
    run_recipe("run_clm", f"{flags} --overwrite_output_dir --save_strategy no")
    assert not (out / "checkpoint-6").exists()
    with pytest.raises(InputError, match="would be overwritten"):
        run_recipe("run_clm", flags)


@pytest.mark.parametrize("more", ["", "--lion --async_grad"])
def test_a_resume_with_larger_batches_ends_at_its_last_step_and_with_its_data(gpt2, text, tmp_path, more):
    flags = f"--model_name_or_path {gpt2} --train_file {text} --do_train --output_dir {tmp_path}/out {more}"
    flags += " --disable_tqdm --block_size 16 --max_train_samples 40 --per_device_train_batch_size"
    run_recipe("run_clm", f"{flags} 1 --max_steps 8")
    state = run_recipe("run_clm", f"{flags} 4 --num_train_epochs 0.5")[0].state
    # Half an epoch of such batches is 5 steps, and 8 are taken already. Its other 12 rows need 3 more.
    assert (state.global_step, state.max_steps, state.epoch) == (11, 11, 0.5)


def test_a_finished_run_takes_no_more_steps_and_another_run_cannot_take_its_folder(
    llama, questions, tmp_path
):
    out, adapter = tmp_path / "out", tmp_path / "out/final_checkpoint/adapter_model.safetensors"
    data = f"--train_file {tmp_path} --output_dir {out} --lion --async_grad --lr_scheduler_type constant"
    flags = f"{QUICK} --model_name {llama} {data} --save_steps 3"
    run_recipe("sft_llama2", flags)
    before = adapter.read_bytes(), (out / "train_results.json").read_bytes()
    _, notices = run_recipe("sft_llama2", f"{flags} --learning_rate 0.5")
    assert "has taken all its steps" in notices and "--learning_rate has no effect" in notices
    assert "passed over" not in notices  # the results inside the data's folder are not data
    tiny.save_jsonl(tiny.QUESTIONS[::-1], tmp_path / ".changed.jsonl")
    for recipe, others, match in [
        ("sft_llama2", f"{flags} --lora_r 4", "with --lora_r 8, not 4"),
        ("sft_llama2", f"{flags} --train_file {tmp_path}/.changed.jsonl", "other data"),
        ("sft_llama2", f"{flags} --resume_from_checkpoint {out}/checkpoint-3", "checkpoint-6 is later"),
        ("sft_llama2", f"{flags} --model_name {out}/checkpoint-3 --overwrite_output_dir", "its own model"),
        ("sft_llama2", f"{flags} --max_length 16 --seq_length 32", "disagree"),
        ("sft_llama2", f"{flags} --do_train False", "always trains"),
        ("dpo_llama2", f"--model_name_or_path {llama} {data}", "a run of sft_llama2, not dpo_llama2"),
        (
            "dpo_llama2",
            f"--model_name_or_path {adapter.parent} {data} --overwrite_output_dir",
            "its own model",
        ),
        ("run_clm", f"--model_name_or_path {adapter.parent} {data} --do_eval", "only an adapter"),
    ]:
        with pytest.raises(InputError, match=match):
            run_recipe(recipe, others)
    assert (adapter.read_bytes(), (out / "train_results.json").read_bytes()) == before
    run_recipe(
        "sft_llama2",
        f"{flags} --resume_from_checkpoint {out}/checkpoint-3 --max_steps 4 --overwrite_output_dir",
    )
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]


@pytest.mark.parametrize("more", ["", "--lion --async_grad --streaming"])
def test_a_resume_knows_its_data_by_content_and_verifies_its_weights(gpt2, text, tmp_path, more):
    out, moved = tmp_path / "out", tmp_path / "moved.txt"
    flags = f"{QUICK} --model_name_or_path {gpt2} --do_train --output_dir {out} {more}"
    run_recipe("run_clm", f"{flags} --train_file {text} --max_steps 1")
    shutil.copy(text, moved)
    text.write_text(TEXT.replace("299 and", "298 and"))
    with pytest.raises(InputError, match="other data"):
        run_recipe("run_clm", f"{flags} --train_file {text}")
    flags += f" --train_file {moved} --max_steps 2 --save_total_limit 1"
    assert "resuming from" in run_recipe("run_clm", flags)[1]

    weights = out / "checkpoint-2/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with pytest.raises(CheckpointError, match="model.safetensors is damaged"):
        run_recipe("run_clm", flags)
    (out / "checkpoint-2/trainer_state.json").unlink()
    with pytest.raises(CheckpointError, match="unfinished copy"):
        run_recipe("run_clm", flags)
    assert weights.exists()


def test_a_resume_takes_what_it_is_not_given_from_the_record(gpt2, questions, tmp_path, monkeypatch):
    out = tmp_path / "out"
    flags = f"{QUICK} --model_name {gpt2} --train_file {questions} --muon --load_in_4bit False --seed 7"
    flags += " --gradient_accumulation_steps 2 --warmup_steps 2 --save_steps 3 --hub_token secret"
    unbroken, _ = run_recipe("sft_llama2", f"{flags} --output_dir {out}")
    assert "secret" not in (out / "run.json").read_text()
    shutil.rmtree(out / "checkpoint-6")
    # As a later release might change them.
    monkeypatch.setitem(sft_llama2.DEFAULTS, "lr_scheduler_type", "constant")
    monkeypatch.setitem(sft_llama2.DEFAULTS, "lora_r", 2)
    monkeypatch.setitem(sft_llama2.DEFAULTS, "seq_length", 16)
    monkeypatch.setitem(sft_llama2.DEFAULTS, "max_grad_norm", 1e-3)
    resumed, notices = run_recipe("sft_llama2", f"--output_dir {out}")
    assert "checkpoint-3, with the run's" in notices and "--seed 7" in notices
    assert same_bits(resumed.model.parameters(), unbroken.model.parameters())
    with pytest.raises(InputError, match="with --local_sgd None, not 4"):
        run_recipe("sft_llama2", f"--output_dir {out} --local_sgd 4")
    assert run_recipe("sft_llama2", f"--output_dir {out} --max_steps 7")[0].state.global_step == 7
    assert "has taken all its steps" in run_recipe("sft_llama2", f"--output_dir {out}")[1]


def test_a_resume_writes_tensorboards_events_where_the_run_did(gpt2, text, tmp_path, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "")
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {text} --block_size 16 --do_train"
    flags += f" --max_steps 1 --report_to tensorboard --logging_dir {tmp_path}/events"
    run_recipe("run_clm", f"{flags} --output_dir {out}")
    shutil.rmtree(tmp_path / "events")
    monkeypatch.delenv("TENSORBOARD_LOGGING_DIR")  # as in a new process
    run_recipe("run_clm", f"--max_steps 2 --output_dir {out}")
    assert list(tmp_path.glob("events/events.out.*"))


def test_a_released_record_gives_what_it_holds_and_knows_its_data_by_name(released):
    shutil.copy("text.txt", "moved.txt")
    with pytest.raises(InputError, match="with --train_file"):
        run_recipe("run_clm", "--output_dir clm-adamw --do_train --train_file moved.txt")
    trainer, notices = run_recipe("run_clm", "--output_dir clm-adamw --do_train --do_eval")
    args = trainer.args
    assert (trainer.state.global_step, args.per_device_train_batch_size, args.learning_rate) == (8, 2, 0.01)
    assert len(trainer.train_dataset[0]["input_ids"]) == 16 and "no record of --warmup_steps" in notices
    assert not Path("clm-adamw/recipe.json").exists()
    assert "has taken all" in run_recipe("run_clm", "--output_dir clm-adamw --train_file moved.txt")[1]


@every_recipe
def test_a_resume_logs_evaluates_and_saves_as_often_as_it_is_told(recipe, short_run, tmp_path):
    run_recipe(recipe, f"{short_run} --eval_strategy steps --logging_steps 1 --eval_steps 1 --save_steps 1")
    more = "--max_steps 6 --logging_steps 2 --eval_steps 0.5 --save_steps 4 --per_device_train_batch_size 1"
    trainer, notices = run_recipe(recipe, f"--output_dir {tmp_path}/out {more} --adam_epsilon 0.1")
    log = trainer.state.log_history
    assert [entry["step"] for entry in log if "loss" in entry] == [1, 2, 4, 6]
    assert {entry["step"] for entry in log if "eval_loss" in entry} == {0, 1, 3, 6}
    assert {path.name[-1] for path in tmp_path.glob("out/checkpoint-*")} == set("146")
    assert "--adam_epsilon has no effect" in notices
    more = "--max_steps 7 --auto_find_batch_size --per_device_train_batch_size 3"
    trainer, notices = run_recipe(recipe, f"--output_dir {tmp_path}/out {more}")
    assert "the checkpoint's 1 is kept" in notices and trainer.get_train_dataloader().total_batch_size == 1


@every_recipe
def test_a_resume_cannot_train_on_what_was_held_out(recipe, short_run, questions, tmp_path):
    run_recipe(recipe, short_run)
    record = (tmp_path / "out/run.json").read_text()
    for more in [f"--validation_file {questions}", *["--do_eval False"] * (recipe == "run_clm")]:
        with pytest.raises(InputError, match="held out the beginning of its data"):
            run_recipe(recipe, f"{short_run} --max_steps 2 {more}")
    assert (tmp_path / "out/run.json").read_text() == record


@pytest.mark.parametrize("recipe", ["run_clm"])
def test_a_run_that_trained_on_all_its_data_needs_other_data_to_evaluate(short_run, questions, tmp_path):
    first, _ = run_recipe("run_clm", f"{short_run} --do_eval False")
    for flags in (f"{short_run} --max_steps 2", f"--output_dir {tmp_path}/out --do_eval"):
        with pytest.raises(InputError, match="trained on all its data"):
            run_recipe("run_clm", flags)
    resumed, _ = run_recipe("run_clm", f"{short_run} --max_steps 2 --validation_file {questions}")
    assert blocks_of(resumed.train_dataset) == blocks_of(first.train_dataset)


def test_a_released_run_keeps_its_split(released):
    with pytest.raises(InputError, match="held out the beginning of its data"):
        run_recipe("run_clm", "--output_dir clm-adamw --do_train --do_eval False")
    trainer, _ = run_recipe("run_clm", "--output_dir clm-adamw --do_train")
    held_out, rest = len(trainer.eval_dataset), len(trainer.train_dataset)
    assert held_out == math.ceil((held_out + rest) / 20)
    assert math.ceil(rest / 4) == 35  # its checkpoint's step 3 was at epoch 3/35, with two workers

    arguments = Path("clm-vote/checkpoint-3/training_args.bin")
    torch.save({"do_train": True, "do_eval": False, "eval_on_start": False}, arguments)
    with pytest.raises(InputError, match="trained on all its data"):
        run_recipe("run_clm", "--output_dir clm-vote --do_train --do_eval")


@pytest.mark.parametrize("recipe", ["run_clm"])
def test_a_recorded_run_is_evaluated_by_its_folder_alone(short_run, gpt2, tmp_path):
    out = tmp_path / "out"
    run_recipe("run_clm", f"{short_run} --learning_rate 0.01")
    expected, record = results(out), (out / "run.json").read_text()
    for more, loss in [("", "eval_loss"), (f"--model_name_or_path {gpt2}", "eval_loss_before_training")]:
        trainer, _ = run_recipe("run_clm", f"--output_dir {out} --do_eval {more}")
        assert results(out)["eval_loss"] == pytest.approx(expected[loss]) and not trainer.state.global_step
    (out / "summary.json").unlink()
    assert "checkpoint-1" in run_recipe("run_clm", f"--output_dir {out} --do_eval")[1]
    assert results(out)["eval_loss"] == pytest.approx(expected["eval_loss"])
    assert (out / "run.json").read_text() == record


@pytest.mark.parametrize(("recipe", "name"), [("run_clm", "clm-vote"), ("sft_llama2", "sft-vote")])
def test_a_released_runs_totals_do_not_start_again(released, recipe, name):
    state = Path(name, "checkpoint-3/trainer_state.json").read_text()
    last = json.loads(state)["log_history"][-1]
    assert "has taken all" in run_recipe(recipe, f"--output_dir {name} --max_steps 3")[1]
    history = read_history(name)
    assert math.isnan(history.end.seconds) and history.end.bytes_sent == last["bytes_sent"]
    assert history.training[-1].loss == last["loss"]
    for steps in (4, 5):
        run_recipe(recipe, f"--output_dir {name} --max_steps {steps}")
        end = read_history(name).end
        assert end.step == steps and math.isnan(end.seconds) and end.bytes_sent >= last["bytes_sent"]


def test_a_folder_that_another_run_holds_is_refused(gpt2, text, tmp_path):
    other = RunFolder(str(tmp_path / "out"), Program("run_clm", (), ()))
    other.share()
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {text} --do_train --output_dir {other.path}"
    with pytest.raises(InputError, match="another run is writing"):
        run_recipe("run_clm", flags)
    other.release()
    assert not any(other.path.iterdir())
