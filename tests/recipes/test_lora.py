"""sft_llama2 and dpo_llama2, on tiny models and local data."""

import csv
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.recipes import OLD_COMMANDS, QUICK, blocks_of, on_pair, results, run_recipe
from thinwire.errors import ThinwireWarning
from thinwire.recipes import lora


@pytest.mark.slow
def test_the_old_sft_command_and_then_the_old_dpo_command(pair, tmp_path):
    base = tiny.save_model("llama", tmp_path / "meta-llama/Llama-2-7b-hf")
    for subset in ("finetune", "rl", "evaluation"):
        rows = tiny.QUESTIONS[:4] if subset == "evaluation" else tiny.QUESTIONS
        tiny.save_jsonl(rows, tmp_path / f"lvwerra/stack-exchange-paired/data/{subset}/rows.jsonl")

    sft = on_pair(pair, tmp_path, "sft_llama2", OLD_COMMANDS["sft_llama2"] + " --max_steps 3")
    assert sft["classes"] == ("AsyncSFTTrainer", "Lion") and not sft["checkpointing"]
    assert sft["in 4 bits"] or "not in 4 bits" in sft["notices"]
    assert (
        "optim=paged_adamw_32bit has no effect" in sft["notices"] and "validation gets 6," in sft["notices"]
    )
    adapter = json.loads((tmp_path / "sft/final_checkpoint/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], adapter["lora_dropout"]) == (8, 16, 0.05)
    assert sorted(adapter["target_modules"]) == ["q_proj", "v_proj"]

    dpo = on_pair(pair, tmp_path, "dpo_llama2", OLD_COMMANDS["dpo_llama2"] + " --max_steps 2")
    assert dpo["classes"] == ("AsyncDPOTrainer", "Lion") and dpo["checkpointing"]
    assert "eval_rewards/accuracies" in results(tmp_path / "dpo")

    # Two warm-up steps move a weight by 5e-6 at most, so DPO began from SFT's adapter.
    before, after = (
        load_file(tmp_path / f"{name}/final_checkpoint/adapter_model.safetensors") for name in ("sft", "dpo")
    )
    assert 4e-6 < max((after[name].float() - before[name].float()).abs().max() for name in before) < 6e-6
    tokens = torch.arange(9)[None]
    original, adapted, merged = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)(tokens).logits
        for path in (base, tmp_path / "dpo/final_checkpoint", tmp_path / "dpo/final_merged_checkpoint")
    )
    assert (merged - adapted).abs().max() < (original - adapted).abs().max() / 5


def test_a_spreadsheet_gives_the_tokens_of_the_clean_file(llama, questions, tmp_path):
    with (tmp_path / "sheet.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Ask", " Reply"], [], *((q["question"], q["response_j"]) for q in tiny.QUESTIONS)]
        )
    clean = tiny.save_jsonl(
        [{"prompt": q["question"], "completion": q["response_j"]} for q in tiny.QUESTIONS],
        tmp_path / "clean.jsonl",
    )
    flags = f"{QUICK} --model_name {llama} --max_steps 1 --load_in_4bit False"
    flags += f" --overwrite_output_dir --output_dir {tmp_path}/out"
    sheet = f"--train_file {tmp_path}/sheet.csv --prompt_column ask --completion_column reply"
    ours, theirs, templated = (
        blocks_of(run_recipe("sft_llama2", f"{flags} {data}")[0].train_dataset)
        for data in (sheet, f"--train_file {clean}", f"--train_file {questions}")
    )
    assert ours == theirs
    assert (
        tiny.tokenizer().decode(templated[0]).startswith("Question: 6 and 6?\n\nAnswer: That makes 12.<end>")
    )


def test_chat_data_on_a_base_model_without_bitsandbytes(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "_obstacle_to_4_bits", lambda device: "bitsandbytes is not installed")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    data = tiny.save_jsonl([{"messages": turns}] * 10, tmp_path / "chat.jsonl")
    trainer, notices = run_recipe(
        "sft_llama2",
        f"{QUICK} --model_name {gpt2} --train_file {data} --packing False --output_dir {tmp_path}/out",
    )
    assert "no chat template" in notices and "loaded in float32 and not in 4 bits" in notices
    assert (
        tiny.tokenizer().decode(trainer.train_dataset[0]["input_ids"]) == "user: Hi\nassistant: Hello<end>\n"
    )


def test_dpo_learns_the_preference_and_cuts_long_prompts_from_the_left(llama, questions, tmp_path):
    flags = (
        f"{QUICK} --model_name_or_path {llama} --train_file {questions} --output_dir {tmp_path}/out --lion"
    )
    flags += " --async_grad --max_prompt_length 10 --warmup_steps 0 --learning_rate 5e-3 --log_freq 1"
    trainer, notices = run_recipe("dpo_llama2", flags)
    assert len(trainer.train_dataset) == 54 and results(tmp_path / "out")["eval_rewards/accuracies"] == 1
    with pytest.warns(ThinwireWarning):
        chosen = trainer.data_collator([trainer.train_dataset[0]])["input_ids"][0]
    assert tiny.tokenizer().decode(chosen) == "?\n\nAnswer: That makes 12.<end>"
    assert "only their last 10 tokens" in notices and "--log_freq has no effect" in notices


@pytest.mark.parametrize(
    ("recipe", "stored", "more", "written"),
    [
        ("run_clm", torch.bfloat16, "--lion", torch.bfloat16),
        ("run_clm", torch.bfloat16, "", torch.float32),  # AdamW's small steps would round away
        ("sft_llama2", torch.float16, "--load_in_4bit False", torch.float16),
    ],
)
def test_the_models_dtype_is_kept_or_widened(questions, tmp_path, recipe, stored, more, written):
    base, out = tiny.save_model("gpt2", tmp_path / "base"), tmp_path / "out"
    tiny.model().to(stored).save_pretrained(base)
    flags = f"{QUICK} --model_name_or_path {base} --train_file {questions} --do_train --bf16 --max_steps 1"
    run_recipe(recipe, f"{flags} --output_dir {out} {more}")
    weights = load_file(out / ("" if recipe == "run_clm" else lora.MERGED) / "model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {written}
