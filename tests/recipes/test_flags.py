"""The recipes' flags, and the trainer that they choose."""

import json
import subprocess
import sys

import pytest
from transformers import TrainingArguments

from tests.support.recipes import QUICK, on_pair, run_recipe
from thinwire.errors import InputError
from thinwire.recipes.flags import RecipeFlags, parse


@pytest.mark.parametrize(
    ("flags", "classes"), [("", ("Trainer", "AdamW")), ("--lion", ("Trainer", "FusedLion"))], ids=str
)
def test_without_async_grad_it_is_ddp(pair, gpt2, text, tmp_path, flags, classes):
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {text} --do_train --output_dir out {flags}"
    assert on_pair(pair, tmp_path, "run_clm", flags)["classes"] == classes


def test_run_clm_from_a_json_file_of_flags_builds_a_new_model(gpt2, text, tmp_path):
    flags = {
        **{"model_type": "gpt2", "config_overrides": "n_embd=16,n_layer=1,n_head=2,vocab_size=200"},
        **{
            "tokenizer_name": gpt2,
            "train_file": str(text),
            "validation_file": [str(text)],
            "block_size": 2000,
        },
        **{"do_train": True, "do_eval": True, "max_steps": 1, "max_eval_samples": 1, "warmup_ratio": 0.5},
        **{"output_dir": str(tmp_path / "out"), "group_by_length": True, "use_fast_tokenizer": False},
        **{
            "per_device_train_batch_size": 1,
            "gradient_checkpointing": True,
            "accelerator_config": {"even_batches": False},
        },
    }
    (tmp_path / "flags.json").write_text(json.dumps(flags), encoding="utf-8-sig")
    trainer, notices = run_recipe("run_clm", str(tmp_path / "flags.json"))
    args = trainer.args
    assert (trainer.model.config.n_embd, trainer.model.config.vocab_size, len(trainer.eval_dataset)) == (
        16,
        257,
        1,
    )
    assert (args.warmup_steps, args.train_sampling_strategy, args.gradient_checkpointing) == (
        0.5,
        "group_by_length",
        True,
    )
    assert not args.accelerator_config.even_batches and args.lr_scheduler_type == "cosine"
    for notice in ("--use_fast_tokenizer has no effect", "above the model's 1024 positions", "grow from 200"):
        assert notice in notices


@pytest.mark.parametrize(
    ("flags", "match"),
    [
        ("--async_grad", "needs --lion"),
        ("--lion --optim_args ties=zero", "add --async_grad"),
        ("--balance --lion", "--balance is for a vote"),
        ("--bits 0.2 --muon", "budget of --streaming_muon"),
        ("--streaming_muon --lion", "each choose the optimizer"),
        ("--streaming_muon --bits many", "bits must be"),
        ("--dataset_name x", "not both"),
        ("--block_size 0", "at least 1"),
        ("--max_step 3", "unrecognized arguments"),
        ("--dtype float32 --torch_dtype bfloat16", "disagree"),
        ("--report_to nowhere", "choose from"),
        ("--streaming --max_steps -1", "needs --max_steps"),
        ("--train_file absent.txt", "no such file"),
        ("--model_name_or_path ./absent", "neither a model's folder"),
        ("--tokenizer_name .", "tokenizer"),
        ("--config_overrides n_embd=8", "for a new model"),
        ("--do_train False", "nothing to do"),
        ("--do_eval --validation_split_percentage 99.9", "too little data"),
        ("--lion --async_grad --optim_args ties=foo", "ties must be"),
        ("--learning_rate -1", "at least 0"),
        ("--gradient_accumulation_steps 0", "at least 1"),
        ("--batch_eval_metrics", "compute_result"),
        ("--resume_from_checkpoint .", "not a checkpoint"),
    ],
)
def test_bad_flags_are_named(gpt2, text, tmp_path, monkeypatch, flags, match):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=match):
        run_recipe(
            "run_clm",
            f"{QUICK} --model_name_or_path {gpt2} --train_file {text} --do_train --output_dir out {flags}",
        )


@pytest.mark.parametrize(
    ("old", "name", "recorded", "expected"),
    [
        ("--group_by_length False", "train_sampling_strategy", "group_by_length", "random"),
        ("--group_by_length False", "train_sampling_strategy", "sequential", "sequential"),
        ("--gradient_checkpointing False", "activation_checkpointing", True, False),
        ("--evaluation_strategy no", "eval_strategy", "steps", "no"),
        ("--warmup_ratio 0", "warmup_steps", 0.5, 0),
        ("--optimizer_type sgd", "optim", "adafactor", "sgd"),
    ],
)
def test_an_old_flag_undoes_what_is_recorded(old, name, recorded, expected):
    record = {"train_file": ["text.txt"], name: recorded}
    _, keywords = parse(RecipeFlags, TrainingArguments, {}, old.split(), lambda *_: record)
    assert keywords[name] == expected


@pytest.mark.slow
def test_as_a_program_a_failure_is_one_line(tmp_path):
    command = [sys.executable, "-m", "thinwire.recipes.run_clm", "--train_file", "x", "--async_grad"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr and not any(tmp_path.iterdir())
    assert done.stderr.splitlines()[-1].startswith("thinwire: error: --async_grad needs --lion")


@pytest.mark.parametrize(("ratio", "steps"), [("0.25", 50), ("1.0", 200)])
def test_the_warmup_ratio_is_a_share_of_the_run(ratio, steps):
    _, keywords = parse(
        RecipeFlags, TrainingArguments, {}, ["--warmup_ratio", ratio, "--train_file", "a.txt"]
    )
    assert (
        TrainingArguments(warmup_steps=keywords["warmup_steps"], use_cpu=True).get_warmup_steps(200) == steps
    )


def test_a_misspelt_key_of_a_json_file_gets_a_suggestion(tmp_path):
    (tmp_path / "flags.json").write_text('{"learning_rat": 0.1}')
    with pytest.raises(InputError, match=r"no flag learning_rat\. Did you mean learning_rate\?"):
        run_recipe("run_clm", str(tmp_path / "flags.json"))
