"""The defaults of a fine-tune. They follow from the model and the text, or from the run that resumes."""

import math
from typing import Any

from thinwire.train.inputs import Inputs
from thinwire.train.options import PRETRAINED_CONTEXT, TrainOptions

_LOGIT_STEP = 0.025
_HIGHEST_RATE = 1e-4
_UNSTORED_RATE = 3e-5  # of the runs whose checkpoints hold no --lr


def fine_tuning_defaults(inputs: Inputs, workers: int, hidden_norm: float) -> dict[str, Any]:
    """For the options that are left open. `hidden_norm` is the L1 norm of what the model's head reads."""
    options, family, tokens = inputs.options, inputs.family, inputs.corpus.size
    values: dict[str, Any] = {}

    def choose(name: str, default: float) -> Any:
        if name not in options.left_open:
            return getattr(options, name)
        return values.setdefault(name, default)

    # A model that trains on short sequences forgets how to read long ones. A tenth of the text is held out.
    context = choose("context", min(PRETRAINED_CONTEXT, family.positions or math.inf, tokens // 10 - 1))
    batch_size = choose("batch_size", max(1, min(PRETRAINED_CONTEXT, tokens // 100) // context))
    # One pass over the text, since a pretrained model soon learns a small one by heart.
    tokens_a_step = workers * batch_size * options.accumulation * context
    choose("steps", min(TrainOptions.steps, math.ceil(tokens / tokens_a_step)))
    # Signs move each weight by the whole rate, and so does AdamW while a gradient keeps its sign. That lowers
    # the logit of every token that the text lacks by rate x norm, step after step.
    choose("lr", float(f"{min(_HIGHEST_RATE, _LOGIT_STEP / hidden_norm):.1g}"))
    choose("weight_decay", 0.0)  # it would pull towards zero, and so away from what the model knows
    return values


def stored_values(options: TrainOptions, extra: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint's run had for the options that are left open."""
    stored = {**extra["identity"], **extra["options"]}
    stored["lr"] = stored["lr"] or options.rate_factor * _UNSTORED_RATE
    return {name: stored[name] for name in options.left_open}
