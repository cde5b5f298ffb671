"""run_clm, on tiny models and local data."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.recipes import OLD_COMMANDS, QUICK, TEXT, blocks_of, on_pair, results, run_recipe


def test_the_old_pretraining_command(pair, tmp_path):
    """Folders stand in for the hub's names, and only the number of steps is changed."""
    tiny.save_model("gpt2", tmp_path / "gpt2")
    tiny.save_jsonl(
        [{"text": line} for line in TEXT.split("\n\n") if line], tmp_path / "openwebtext/train.jsonl"
    )
    run = on_pair(pair, tmp_path, "run_clm", OLD_COMMANDS["run_clm"] + " --max_steps 2")
    assert run["classes"] == ("AsyncTrainer", "Lion") and run["dtype"] == torch.bfloat16
    assert "--report_to wandb has no effect" in run["notices"]
    metrics = results(tmp_path / "gpt2_lion_wd_0.1")
    assert (
        metrics["perplexity"] == pytest.approx(math.exp(metrics["eval_loss"])) and "eval_accuracy" in metrics
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2_lion_wd_0.1").dtype == torch.bfloat16


def test_run_clm_keeps_every_token_and_scores_what_it_held_out(gpt2, text, tmp_path):
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {text} --do_train --do_eval --block_size 50"
    flags += " --validation_split_percentage 10 --lion --async_grad --max_steps 40 --learning_rate 3e-3"
    trainer, notices = run_recipe("run_clm", f"{flags} --output_dir {tmp_path}/out")
    held_out, training = blocks_of(trainer.eval_dataset), blocks_of(trainer.train_dataset)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert "".join(tokenizer.batch_decode(held_out + training)) == TEXT + "<end>" and notices == ""
    assert len(held_out) == math.ceil((len(TEXT) + 1) / 50 / 10)

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    hits = [model(torch.tensor([b])).logits[0, :-1].argmax(-1) == torch.tensor(b[1:]) for b in held_out]
    assert results(tmp_path / "out")["eval_accuracy"] == pytest.approx(
        torch.cat(hits).float().mean().item(), abs=0.005
    )
    assert results(tmp_path / "out")["perplexity"] < 60


def test_run_clm_only_evaluates_and_joins_lines_with_spaces_on_request(gpt2, tmp_path):
    (tmp_path / "lines.txt").write_text("one\ntwo\n")
    flags = f"--model_name_or_path {gpt2} --validation_file {tmp_path}/lines.txt --do_eval"
    flags += " --keep_linebreaks False"
    trainer, _ = run_recipe("run_clm", f"{flags} --output_dir {tmp_path}/out")
    assert tiny.tokenizer().batch_decode(blocks_of(trainer.eval_dataset)) == ["one two <end>"]
    tokens = torch.tensor(blocks_of(trainer.eval_dataset))
    expected = AutoModelForCausalLM.from_pretrained(gpt2)(tokens, labels=tokens).loss.exp().item()
    assert results(tmp_path / "out")["perplexity"] == pytest.approx(expected, rel=1e-4)
