"""`thinwire train --model`, from the command to a sample."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from thinwire.cli.main import main


@pytest.mark.slow
def test_thinwire_train_takes_a_hugging_face_model_and_a_table(llama, tmp_path, capsys):
    questions = tiny.save_jsonl(tiny.QUESTIONS, tmp_path / "questions.jsonl")
    out, command = tmp_path / "out", ["train", "--model", llama, "--data", questions, "--context", "16"]
    assert main([*command, "--workers", "2", "--steps", "60", "--lr", "3e-3", "--out", str(out)]) == 0
    summary = json.loads(Path(out, "summary.json").read_text())
    assert (
        summary["replicas_identical"] and summary["val_loss"] < 2.5 and summary["bits_per_param_step"] < 1.05
    )
    prompt = AutoTokenizer.from_pretrained(out)("Questi", return_tensors="pt")
    assert (
        tiny.tokenizer().decode(AutoModelForCausalLM.from_pretrained(out)(**prompt).logits[0, -1].argmax())
        == "o"
    )
    for _ in range(2):  # from the export, then from the checkpoint
        assert main(["sample", str(out), "--prompt", "Questi", "--temperature", "0", "--length", "3"]) == 0
        assert capsys.readouterr().out == "Question:\n"
        (out / "summary.json").unlink(missing_ok=True)
    for flags, cause in ((["--context", "65"], "64 positions"), (["--width", "32"], "no effect")):
        assert (
            main([*command, *flags, "--out", str(tmp_path / "other")]) == 2
            and cause in capsys.readouterr().err
        )
