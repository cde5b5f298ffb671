import io
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny
from thinwire._utils.console import printable
from thinwire.cli.main import main

pytestmark = pytest.mark.filterwarnings("always::thinwire.errors.ThinwireWarning")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    tiny.save_chat_model(folder / "final_merged_checkpoint")
    return folder


@pytest.fixture
def chat(monkeypatch, capsys):
    def talk(typed, *words):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return main(["chat", *map(str, words)]), *capsys.readouterr()

    return talk


def likeliest(run, text, count):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run / "final_merged_checkpoint"), tiny.tokenizer()
    tokens = tokenizer(text)["input_ids"]
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokenizer.decode(tokens[-count:])


def test_each_answer_continues_the_whole_conversation(run, chat):
    first = likeliest(run, "user: Hi<end>assistant: ", 5)
    second = likeliest(run, f"user: Hi<end>assistant: {first}<end>user: Why?<end>assistant: ", 5)
    assert second != likeliest(run, "user: Why?<end>assistant: ", 5)
    assert chat("Hi\n\nWhy?\n", run, "--length", 5)[:2] == (0, printable(f"{first}\n{second}\n", "\n\t"))


def test_old_turns_make_room(run, chat):
    status, out, err = chat(f"{'a' * 60}\n{'b' * 60}\n", run, "--length", 5)
    assert status == 0 and "oldest turns are left out" in err
    assert out.endswith(printable(likeliest(run, f"user: {'b' * 60}<end>assistant: ", 5), "\n\t") + "\n")


def test_a_run_of_the_neox_recipe_keeps_its_model_in_a_subfolder(run, tmp_path, chat):
    (tmp_path / "run.json").touch()
    shutil.copytree(run / "final_merged_checkpoint", tmp_path / "model")
    answer = likeliest(run, "user: Hi<end>assistant: ", 2)
    assert chat("Hi\n", tmp_path, "--length", 2)[:2] == (0, printable(f"{answer}\n", "\n\t"))


def test_a_message_that_is_not_text_is_refused(run, chat):
    status, _, err = chat("caf\udce9\n", run)  # as Python reads a byte that its encoding lacks
    assert status == 2 and "encoding" in err


def test_refusals(run, llama, tmp_path, chat):
    (tmp_path / "run.json").touch()
    for words, cause in (
        ([llama], "has no chat template"),
        ([tmp_path], "If it has not finished"),
        ([run, "--temperature", "nan"], "--temperature finite"),
        ([run], "does not fit the model's 128 positions"),
    ):
        status, _, err = chat("a" * 200, *words)
        assert status == 2 and cause in err
