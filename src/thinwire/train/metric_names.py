"""The names under which `thinwire train` and the Hugging Face trainers report to TensorBoard and wandb.

Where transformers has a name of its own, that one is used. It also chooses the sections "train" and "eval".
"""

from dataclasses import fields
from typing import Any

from thinwire.optim import Stats

LOSS, MEAN_LOSS, GRAD_NORM, LEARNING_RATE = "loss", "mean_loss", "grad_norm", "learning_rate"
EPOCH, PASSES, BITS = "epoch", "passes", "bits_per_param_step"
STEP_TAG = "train/global_step"  # wandb's horizontal axis

_TAGS = {  # by the name in a row of metrics.jsonl, or beside it
    **{name: f"train/{name}" for name in (LOSS, MEAN_LOSS, GRAD_NORM, EPOCH, PASSES, BITS)},
    **{entry.name: f"train/{entry.name}" for entry in fields(Stats)},
    "lr": f"train/{LEARNING_RATE}",
    "tokens": "train/num_input_tokens_seen",
    "tokens_per_second": "train/train_tokens_per_second",
    "seconds": "train/train_runtime",
    "val_loss": "eval/loss",
}


def bits_per_param_step(bytes_sent: int, parameters: int, steps: int) -> float:
    return 8 * bytes_sent / max(parameters, 1) / max(steps, 1)


def tagged(row: dict[str, Any]) -> dict[str, float]:
    """The figures of a step of `thinwire train`, under the trackers' names."""
    return {tag: row[name] for name, tag in _TAGS.items() if row.get(name) is not None}
