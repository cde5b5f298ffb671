"""The recipes, on tiny models and local data. Functions named `on_...` run on both workers of the pair."""

import csv
import importlib
import json
import math
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.ranks import raw_bytes
from thinwire.cli.main import main
from thinwire.errors import CheckpointError, InputError, ThinwireWarning
from thinwire.recipes import lora

# The commands of the project that these recipes replace, word for word.
OLD_COMMANDS = {
    "run_clm": """--config_name gpt2 --tokenizer_name gpt2 --dataset_name openwebtext
        --per_device_train_batch_size 20 --per_device_eval_batch_size 24 --do_train --do_eval
        --output_dir gpt2_lion_wd_0.1 --report_to wandb --torch_dtype bfloat16
        --gradient_accumulation_steps 8 --max_steps 100000 --warmup_steps 2000 --lion
        --save_total_limit 2 --learning_rate 0.0001 --weight_decay 0.1 --async_grad""",
    "sft_llama2": """--output_dir=./sft --max_steps=500 --logging_steps=10 --save_steps=10
        --per_device_train_batch_size=4 --per_device_eval_batch_size=1 --gradient_accumulation_steps=2
        --gradient_checkpointing=False --group_by_length=False --learning_rate=1e-4
        --lr_scheduler_type=cosine --warmup_steps=100 --weight_decay=0.05 --optim=paged_adamw_32bit
        --bf16=True --remove_unused_columns=False --run_name=sft_llama2 --report_to=wandb --lion
        --async_grad""",
    "dpo_llama2": "--model_name_or_path=sft/final_checkpoint --output_dir=dpo --lion --async_grad",
}
QUICK = "--disable_tqdm --per_device_train_batch_size 2 --max_steps 6"
TEXT = "".join(f"{n} and {n} make {2 * n}.\n" + "\n" * (n % 3 == 0) for n in range(300))


def cook(recipe, flags):
    """Returns the trainer, and the notices as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ThinwireWarning)
        trainer = importlib.import_module(f"thinwire.recipes.{recipe}").main(shlex.split(flags))
    return trainer, "\n".join(
        str(warning.message) for warning in caught if warning.category is ThinwireWarning
    )


def on_cooking(rank, folder, recipe, flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("thinwire.recipes.running.get_available_reporting_integrations", list)  # never wandb
        trainer, notices = cook(recipe, flags)
    trained = [param for param in trainer.model.parameters() if param.requires_grad]
    return {
        "weights": [raw_bytes(param) for param in trained],
        "dtype": trained[0].dtype,
        "notices": notices,
        "classes": (type(trainer).__name__, type(trainer.optimizer.optimizer).__name__),
        "in 4 bits": getattr(trainer.model, "is_loaded_in_4bit", False),
        "checkpointing": trainer.args.gradient_checkpointing,
    }


def on_pair(pair, folder, recipe, flags):
    first, second = pair(on_cooking, folder, recipe, flags)
    assert first["weights"] == second["weights"]
    return first


def results(folder):
    return json.loads((folder / "eval_results.json").read_text())


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def questions(tmp_path):
    return tiny.save_jsonl(tiny.QUESTIONS, tmp_path / "questions.jsonl")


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


@pytest.mark.slow
def test_the_old_sft_command_and_then_the_old_dpo_command(pair, tmp_path):
    base = tiny.save_model("llama", tmp_path / "meta-llama/Llama-2-7b-hf")
    for subset in ("finetune", "rl", "evaluation"):
        rows = tiny.QUESTIONS[:4] if subset == "evaluation" else tiny.QUESTIONS
        tiny.save_jsonl(rows, tmp_path / f"lvwerra/stack-exchange-paired/data/{subset}/rows.jsonl")

    sft = on_pair(pair, tmp_path, "sft_llama2", OLD_COMMANDS["sft_llama2"] + " --max_steps 3")
    assert sft["classes"] == ("AsyncSFTTrainer", "Lion") and not sft["checkpointing"]
    assert sft["in 4 bits"] or "not in 4 bits" in sft["notices"]
    assert "optim=paged_adamw_32bit has no effect" in sft["notices"] and "6 are held out" in sft["notices"]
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


@pytest.mark.parametrize(
    ("flags", "classes"), [("", ("Trainer", "AdamW")), ("--lion", ("Trainer", "FusedLion"))], ids=str
)
def test_without_async_grad_it_is_ddp(pair, gpt2, text, tmp_path, flags, classes):
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {text} --do_train --output_dir out {flags}"
    assert on_pair(pair, tmp_path, "run_clm", flags)["classes"] == classes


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


def blocks_of(dataset, count=None):
    return [block["input_ids"] for block in (dataset if count is None else dataset.take(count))]


def test_run_clm_keeps_every_token_and_scores_what_it_held_out(gpt2, text, tmp_path):
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {text} --do_train --do_eval --block_size 50"
    flags += " --validation_split_percentage 10 --lion --async_grad --max_steps 40 --learning_rate 3e-3"
    trainer, notices = cook("run_clm", f"{flags} --output_dir {tmp_path}/out")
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
    trainer, notices = cook("run_clm", str(tmp_path / "flags.json"))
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
        blocks_of(cook("sft_llama2", f"{flags} {data}")[0].train_dataset)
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
    trainer, notices = cook(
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
    trainer, notices = cook("dpo_llama2", flags)
    assert len(trainer.train_dataset) == 54 and results(tmp_path / "out")["eval_rewards/accuracies"] == 1
    with pytest.warns(ThinwireWarning):
        chosen = trainer.data_collator([trainer.train_dataset[0]])["input_ids"][0]
    assert tiny.tokenizer().decode(chosen) == "?\n\nAnswer: That makes 12.<end>"
    assert "only their last 10 tokens" in notices and "--log_freq has no effect" in notices


@pytest.mark.parametrize(
    ("flags", "match"),
    [
        ("--async_grad", "needs --lion"),
        ("--lion --optim_args ties=zero", "add --async_grad"),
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
        cook(
            "run_clm",
            f"{QUICK} --model_name_or_path {gpt2} --train_file {text} --do_train --output_dir out {flags}",
        )


def test_results_are_overwritten_only_on_request(gpt2, text, tmp_path):
    out = tmp_path / "out"
    flags = f"{QUICK} --model_name_or_path {gpt2} --train_file {text} --do_train --output_dir {out}"
    cook("run_clm", f"{flags} --lion --async_grad")
    with pytest.raises(InputError, match="from a run with --lion True, not False"):
        cook("run_clm", flags)
    with pytest.raises(InputError, match="no such file"):
        cook("run_clm", f"{flags} --overwrite_output_dir --train_file absent.txt")
    assert (out / "checkpoint-6").exists()
    cook("run_clm", f"{flags} --overwrite_output_dir --save_strategy no")
    assert not (out / "checkpoint-6").exists()
    with pytest.raises(InputError, match="holds results"):
        cook("run_clm", flags)


@pytest.mark.parametrize("more", ["", "--lion --async_grad"])
def test_a_resume_with_larger_batches_ends_at_its_last_step_and_with_its_data(gpt2, text, tmp_path, more):
    flags = f"--model_name_or_path {gpt2} --train_file {text} --do_train --output_dir {tmp_path}/out {more}"
    flags += " --disable_tqdm --block_size 16 --max_train_samples 40 --per_device_train_batch_size"
    cook("run_clm", f"{flags} 1 --max_steps 8")
    state = cook("run_clm", f"{flags} 4 --num_train_epochs 0.5")[0].state
    # Half an epoch of such batches is 5 steps, and 8 are taken already. Its other 12 rows need 3 more.
    assert (state.global_step, state.max_steps, state.epoch) == (11, 11, 0.5)


def test_a_finished_run_takes_no_more_steps_and_another_run_cannot_take_its_folder(
    llama, questions, tmp_path
):
    out, adapter = tmp_path / "out", tmp_path / "out/final_checkpoint/adapter_model.safetensors"
    data = f"--train_file {tmp_path} --output_dir {out} --lion --async_grad --lr_scheduler_type constant"
    flags = f"{QUICK} --model_name {llama} {data} --save_steps 3"
    cook("sft_llama2", flags)
    before = adapter.read_bytes(), (out / "train_results.json").read_bytes()
    _, notices = cook("sft_llama2", f"{flags} --learning_rate 0.5")
    assert "has taken all its steps" in notices and "--learning_rate has no effect" in notices
    assert "passed over" not in notices  # the results inside the data's folder are not data
    tiny.save_jsonl(tiny.QUESTIONS[::-1], tmp_path / ".changed.jsonl")
    for recipe, others, match in [
        ("sft_llama2", f"{flags} --lora_r 4", "with --lora_r 8, not 4"),
        ("sft_llama2", f"{flags} --train_file {tmp_path}/.changed.jsonl", "other content"),
        ("sft_llama2", f"{flags} --resume_from_checkpoint {out}/checkpoint-3", "checkpoint-6 is later"),
        ("sft_llama2", f"{flags} --model_name {out}/checkpoint-3 --overwrite_output_dir", "its own model"),
        ("sft_llama2", f"{flags} --max_length 16 --seq_length 32", "disagree"),
        ("sft_llama2", f"{flags} --do_train False", "always trains"),
        ("dpo_llama2", f"--model_name_or_path {llama} {data}", "the recipe sft_llama2, not dpo_llama2"),
        ("dpo_llama2", f"--model_name_or_path {adapter.parent} {data}", "its own model"),
        ("run_clm", f"--model_name_or_path {adapter.parent} {data} --do_eval", "only an adapter"),
    ]:
        with pytest.raises(InputError, match=match):
            cook(recipe, others)
    assert (adapter.read_bytes(), (out / "train_results.json").read_bytes()) == before
    cook(
        "sft_llama2",
        f"{flags} --resume_from_checkpoint {out}/checkpoint-3 --max_steps 4 --overwrite_output_dir",
    )
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]


@pytest.mark.parametrize("more", ["", "--lion --async_grad --streaming"])
def test_a_resume_knows_its_data_by_content_and_verifies_its_weights(gpt2, text, tmp_path, more):
    out, moved = tmp_path / "out", tmp_path / "moved.txt"
    flags = f"{QUICK} --model_name_or_path {gpt2} --do_train --output_dir {out} {more}"
    cook("run_clm", f"{flags} --train_file {text} --max_steps 1")
    shutil.copy(text, moved)
    text.write_text(TEXT.replace("299 and", "298 and"))
    with pytest.raises(InputError, match="other content"):
        cook("run_clm", f"{flags} --train_file {text}")
    flags += f" --train_file {moved} --max_steps 2 --save_total_limit 1"
    assert "resuming from" in cook("run_clm", flags)[1]

    record = json.loads((out / "recipe.json").read_text())
    del record["data"]  # as the first release wrote it
    (out / "recipe.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="with --train_file"):
        cook("run_clm", f"{flags} --train_file {text}")
    weights = out / "checkpoint-2/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with pytest.raises(CheckpointError, match="model.safetensors is damaged"):
        cook("run_clm", flags)
    (out / "checkpoint-2/trainer_state.json").unlink()
    with pytest.raises(CheckpointError, match="unfinished copy"):
        cook("run_clm", flags)
    assert weights.exists()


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
    cook(recipe, f"{flags} --output_dir {out} {more}")
    weights = load_file(out / ("" if recipe == "run_clm" else lora.MERGED) / "model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {written}


def test_run_clm_only_evaluates_and_joins_lines_with_spaces_on_request(gpt2, tmp_path):
    (tmp_path / "lines.txt").write_text("one\ntwo\n")
    flags = f"--model_name_or_path {gpt2} --validation_file {tmp_path}/lines.txt --do_eval"
    flags += " --keep_linebreaks False"
    trainer, _ = cook("run_clm", f"{flags} --output_dir {tmp_path}/out")
    assert tiny.tokenizer().batch_decode(blocks_of(trainer.eval_dataset)) == ["one two <end>"]
    tokens = torch.tensor(blocks_of(trainer.eval_dataset))
    expected = AutoModelForCausalLM.from_pretrained(gpt2)(tokens, labels=tokens).loss.exp().item()
    assert results(tmp_path / "out")["perplexity"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_as_a_program_a_failure_is_one_line(tmp_path):
    command = [sys.executable, "-m", "thinwire.recipes.run_clm", "--train_file", "x", "--async_grad"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr and not any(tmp_path.iterdir())
    assert done.stderr.splitlines()[-1].startswith("thinwire: error: --async_grad needs --lion")


@pytest.mark.slow
def test_thinwire_train_takes_a_hugging_face_model_and_a_table(llama, questions, tmp_path, capsys):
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
