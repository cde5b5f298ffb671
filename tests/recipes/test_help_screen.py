"""Each recipe's `--help` fits one screen, and `--help-all` has the rest."""

import contextlib
import importlib
import re
from dataclasses import fields

import pytest
from transformers import TrainingArguments

# A recipe's first flag, and some that only --help-all shows.
RECIPES = {
    "run_clm": ("model_name_or_path", ["keep_linebreaks", "adam_epsilon", "torch_dtype"]),
    "sft_llama2": ("model_name", ["lora_dropout", "packing", "group_by_length"]),
    "dpo_llama2": ("model_name_or_path", ["sanity_check", "loss_type", "optimizer_type"]),
    "finetune_neox": ("model_name_or_path", ["seed", "messages_column"]),
    "auto_train": ("model_type", ["head_num", "outer_optim_class"]),
}


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def run(recipe, *words):
        with contextlib.suppress(SystemExit):
            importlib.import_module(f"thinwire.recipes.{recipe}").main(words)
        return capsys.readouterr().out

    return run


def flags_in(text):
    return re.findall(r"^  --(\w+)", text, re.M)


@pytest.mark.parametrize("recipe", RECIPES)
def test_help_is_one_screen_and_help_all_has_the_rest(printed, recipe):
    short, everything = printed(recipe, "--help"), printed(recipe, "--help-all")
    first, others = RECIPES[recipe]
    lines = short.splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 100 and "--help-all" in lines[-1]
    assert lines[0] == f"usage: python -m thinwire.recipes.{recipe} [flags]" and flags_in(short)[0] == first
    assert not {*others} & {*flags_in(short)} and {*others, *flags_in(short)} <= {*flags_in(everything)}
    assert printed(recipe, "-h") == short


def test_help_all_has_every_training_argument(printed):
    names = {entry.name for entry in fields(TrainingArguments) if entry.init}
    assert names <= {*flags_in(printed("run_clm", "--help-all"))}


def test_the_defaults_shown_are_the_recipes_own(printed):
    assert re.search(r"--learning_rate X .*\(default: 0.0005\)", printed("dpo_llama2", "--help"))
