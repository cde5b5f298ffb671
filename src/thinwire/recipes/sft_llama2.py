"""Supervised fine-tuning of any causal model, with LoRA on a 4-bit base.

    torchrun --nproc_per_node 4 -m thinwire.recipes.sft_llama2 --model_name HuggingFaceTB/SmolLM2-135M \
        --train_file questions.jsonl --output_dir sft --max_steps 500 --lion --async_grad
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from thinwire.errors import InputError, warn
from thinwire.hf import AsyncSFTTrainer
from thinwire.recipes import builders, lora
from thinwire.recipes.flags import flag, trainer_screen
from thinwire.recipes.trainer_run import TrainerRun, run_program
from thinwire.train import pretrained as models

DEFAULTS = {
    "lr_scheduler_type": "cosine",
    "learning_rate": 1e-4,
    "packing": True,
    "packing_strategy": "wrapped",  # cuts no row short
    "completion_only_loss": False,
}


@dataclass
class SftFlags(lora.LoraFlags):
    screen = trainer_screen(
        "sft_llama2",
        "Fine-tunes any causal language model on your text, answers or chats, with LoRA.",
        [
            "model_name",
            "train_file",
            "dataset_name",
            "validation_file",
            "seq_length",
            "lora_r",
            "lora_alpha",
            "load_in_4bit",
        ],
        "TRL's SFTConfig",
    )

    model_name: str = flag(
        "meta-llama/Llama-2-7b-hf",
        "A hub name, a folder or an adapter's folder.",
        aliases=["--model_name_or_path"],
    )
    seq_length: int | None = flag(None, "Tokens in a sequence. (default: the model's, up to 1024)")
    num_workers: int = flag(4, "Processes that tokenize large data on disk.")


def main(argv: Sequence[str]) -> Any:
    run = TrainerRun("sft_llama2", SftFlags, SFTConfig, DEFAULTS, argv, results=lora.RESULTS)
    flags, config = run.flags, run.config
    model = lora.LoraModel(flags.model_name, run)
    config.max_length = models.fit_length("--seq_length", flags.seq_length, model.base_config, default=1024)
    run.record_default("seq_length", config.max_length)
    training, validation = lora.load_splits(run, "sft", subset="data/finetune")
    model.prepare_for(validation)
    if isinstance(training, Dataset) and len(training) >= 10_000:
        config.dataset_num_proc = config.dataset_num_proc or flags.num_workers
    else:
        flags.no_effect(["num_workers"], "the data is small or streamed")
    trainer = builders.build_trainer(
        flags,
        SFTTrainer,
        AsyncSFTTrainer,
        model=model.load(),
        args=config,
        train_dataset=training,
        eval_dataset=validation,
        processing_class=model.tokenizer,
    )
    if not config.packing or config.packing_strategy == "bfd":
        _tell_of_lost_text(
            config,
            {"training": (training, trainer.train_dataset), "validation": (validation, trainer.eval_dataset)},
        )
    model.train(trainer)
    return trainer


def _tell_of_lost_text(config: Any, parts: dict[str, tuple[Any, Any]]) -> None:
    """TRL cuts long rows, and drops those with nothing left to learn, without a word."""
    warn(f"any row that is longer than --seq_length {config.max_length} is cut, as packing does not wrap it")
    for name, (given, kept) in () if config.packing else parts.items():
        if not isinstance(given, Dataset):
            if config.completion_only_loss or config.assistant_only_loss:
                warn("streamed rows whose prompt alone fills --seq_length are passed over")
        elif not len(kept):
            raise InputError(f"every {name} prompt fills --seq_length {config.max_length}: raise it")
        elif len(kept) < len(given):
            warn(f"passed over {len(given) - len(kept)} {name} rows whose prompt alone fills --seq_length")


if __name__ == "__main__":
    run_program(main)
