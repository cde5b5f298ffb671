"""Runs the Hugging Face recipes in this process, or on both workers of the pair."""

import importlib
import json
import shlex
import warnings

import pytest

from tests.support.ranks import raw_bytes
from thinwire.errors import ThinwireWarning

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


def run_recipe(recipe, flags):
    """Returns the trainer, and the notices as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ThinwireWarning)
        trainer = importlib.import_module(f"thinwire.recipes.{recipe}").main(shlex.split(flags))
    return trainer, "\n".join(
        str(warning.message) for warning in caught if warning.category is ThinwireWarning
    )


def on_running(rank, folder, recipe, flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("thinwire.recipes.builders.get_available_reporting_integrations", list)  # never wandb
        trainer, notices = run_recipe(recipe, flags)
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
    first, second = pair(on_running, folder, recipe, flags)
    assert first["weights"] == second["weights"]
    return first


def results(folder):
    return json.loads((folder / "eval_results.json").read_text())


def blocks_of(dataset, count=None):
    return [block["input_ids"] for block in (dataset if count is None else dataset.take(count))]
