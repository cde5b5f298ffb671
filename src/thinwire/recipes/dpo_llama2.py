"""Direct preference optimization of any causal model, with LoRA on a 4-bit base.

    torchrun --nproc_per_node 4 -m thinwire.recipes.dpo_llama2 --model_name_or_path sft/final_checkpoint \
        --train_file pairs.jsonl --output_dir dpo --lion --async_grad
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from trl import DPOConfig, DPOTrainer
from trl.trainer.dpo_trainer import DataCollatorForPreference

from thinwire.errors import InputError, warn
from thinwire.hf import AsyncDPOTrainer
from thinwire.recipes import builders, lora
from thinwire.recipes.flags import flag, trainer_screen
from thinwire.recipes.trainer_run import TrainerRun, run_program
from thinwire.train import pretrained as models

DEFAULTS = {
    "beta": 0.1,
    "learning_rate": 5e-4,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 100,
    "weight_decay": 0.05,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "max_length": None,
    "max_steps": 1000,
    "logging_steps": 10,
    "save_steps": 100,
    "eval_strategy": "steps",
    "eval_steps": 100,
    "output_dir": "results",
}
_SANITY_CHECK_ROWS = 1000


@dataclass
class DpoFlags(lora.LoraFlags):
    screen = trainer_screen(
        "dpo_llama2",
        "Tunes any causal language model on pairs of chosen and rejected answers, with DPO and LoRA.",
        [
            *("model_name_or_path", "train_file", "dataset_name", "validation_file", "beta", "max_length"),
            *("max_prompt_length", "lora_r", "load_in_4bit"),
        ],
        "TRL's DPOConfig",
        beta="Higher stays closer to the first model.",
        max_length="Tokens in prompt and answer. (default: up to 1024)",
    )

    model_name_or_path: str = flag("sft/final_checkpoint", "What SFT wrote, or any hub name or folder.")
    size_valid_set: int = flag(1000, "The pairs to hold out, if there is no --validation_file.")
    max_prompt_length: int | None = flag(None, "A prompt keeps its last N tokens. (default: max_length / 2)")
    sanity_check: bool = flag(False, f"Train on only {_SANITY_CHECK_ROWS} pairs.")
    ignore_bias_buffers: bool = flag(False, "Under DDP, do not send boolean buffers.")


@dataclass
class PairCollator(DataCollatorForPreference):
    """Cuts a long prompt from the left, where TRL would drop the pair without a word."""

    max_prompt_length: int = 512

    def torch_call(self, examples: list[dict[str, Any]]) -> Any:
        most = self.max_prompt_length
        if any(len(pair["prompt_ids"]) > most for pair in examples):
            warn(f"some prompts keep only their last {most} tokens: see --max_prompt_length")
        pairs = [{**pair, "prompt_ids": pair["prompt_ids"][-most:]} for pair in examples]
        rows = (pair["prompt_ids"] + pair[side] for pair in pairs for side in ("chosen_ids", "rejected_ids"))
        if any(len(row) > self.max_length for row in rows):
            warn(f"some answers are cut, to fit --max_length {self.max_length}")
        return super().torch_call(pairs)


def main(argv: Sequence[str]) -> Any:
    run = TrainerRun("dpo_llama2", DpoFlags, DPOConfig, DEFAULTS, argv, results=lora.RESULTS)
    flags, config = run.flags, run.config
    if config.precompute_ref_log_probs:  # TRL's cache of them knows neither our lengths nor other hosts
        raise InputError(
            "--precompute_ref_log_probs is not supported: with LoRA the reference takes no memory"
        )
    model = lora.LoraModel(flags.model_name_or_path, run)
    collator = _take_over_truncation(flags, config, model)
    run.record_default("max_length", collator.max_length)
    if flags.sanity_check:
        flags.max_train_samples = min(flags.max_train_samples or _SANITY_CHECK_ROWS, _SANITY_CHECK_ROWS)
    training, validation = lora.load_splits(run, "preference", "data/rl", "data/evaluation")
    model.prepare_for(validation)
    policy = model.load()
    if flags.async_grad:
        flags.no_effect(["ignore_bias_buffers"], "there is no DDP")
    elif flags.ignore_bias_buffers:
        masks = [name for name, buffer in policy.named_buffers() if buffer.dtype == torch.bool]
        policy._ddp_params_and_buffers_to_ignore = masks
    if config.disable_dropout:
        flags.no_effect(["lora_dropout"], "DPO turns dropout off, unless --disable_dropout False")
    trainer = builders.build_trainer(
        flags,
        DPOTrainer,
        AsyncDPOTrainer,
        model=policy,
        args=config,
        train_dataset=training,
        eval_dataset=validation,
        processing_class=model.tokenizer,
        data_collator=collator,
    )
    model.train(trainer)
    return trainer


def _take_over_truncation(flags: DpoFlags, config: Any, model: lora.LoraModel) -> PairCollator:
    length = models.fit_length("--max_length", config.max_length, model.base_config, default=1024)
    prompt_length = flags.max_prompt_length or length // 2
    if prompt_length >= length:
        raise InputError(
            f"--max_prompt_length {prompt_length} leaves no room in {length} tokens for an answer"
        )
    config.max_length, tokenizer = None, model.tokenizer
    return PairCollator(
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        max_length=length,
        truncation_mode=config.truncation_mode,
        pad_to_multiple_of=None if config.pad_to_multiple_of == "auto" else config.pad_to_multiple_of,
        max_prompt_length=prompt_length,
    )


if __name__ == "__main__":
    run_program(main)
