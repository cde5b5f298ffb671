"""Checks and tokenizes the text before any worker starts, and chooses the defaults of a fine-tune."""

import math
from pathlib import Path
from typing import Any

from thinwire._utils import system
from thinwire.data import Corpus, write_tokens
from thinwire.errors import InputError
from thinwire.train.launcher import under_torchrun
from thinwire.train.lm.models import model_source
from thinwire.train.lm.options import PRETRAINED_CONTEXT, PROGRAM, TrainOptions, run_folder
from thinwire.train.run_record import RunRecord
from thinwire.train.trackers import require_installed

_LOGIT_STEP = 0.025
_HIGHEST_RATE = 1e-4


def prepare(options: TrainOptions, scratch: Path) -> None:
    """Writes the tokens into `scratch`. Raises if the run cannot start, or may not use its folder."""
    require_installed(options.report_to)
    if not options.uses_cuda and not under_torchrun():
        _check_memory(options)
    source, folder = model_source(vars(options)), run_folder(options.out, options.model)
    if "context" not in options.left_open and options.context > (source.positions or options.context):
        raise InputError(
            f"--context {options.context} is above the {source.positions} positions of {options.model}"
        )
    tokens, columns = scratch / "tokens", options.columns
    write_tokens(
        tokens, options.data, options.context, folder.path, columns=columns, tokenizer=source.tokenizer
    )
    folder.check(record_of(options, open_corpus(options, scratch)))


def record_of(options: TrainOptions, corpus: Corpus) -> RunRecord:
    return RunRecord(PROGRAM, options.recorded, {"data": "any" if options.own_data else corpus.fingerprint})


def open_corpus(options: TrainOptions, scratch: Path) -> Corpus:
    return Corpus(scratch / "tokens", options.context, wide=options.model is not None)


def _check_memory(options: TrainOptions) -> None:
    # A floor: 10 bytes a block parameter for weights, gradients and state, and the blocks' activations.
    activations = 16 * options.batch_size * options.context * options.width
    windows = 16 * options.batch_size * options.accumulation * options.context
    held = 10 * 12 * options.width**2 // options.shard
    needed = options.local_workers * (options.layers * (held + 2 * activations) + windows)
    memory = system.memory_bytes()
    if needed > memory:
        raise InputError(
            f"that needs over {needed / 2**30:,.0f} GiB, and this machine has {memory / 2**30:,.0f}: "
            "lower --workers, --layers, --width, --batch-size or --accumulation"
        )


def fine_tuning_defaults(
    options: TrainOptions, *, positions: int | None, tokens: int, workers: int, hidden_norm: float
) -> dict[str, Any]:
    """For the options that are left open. `hidden_norm` is the L1 norm of what the model's head reads."""
    values: dict[str, Any] = {}

    def choose(name: str, default: float) -> Any:
        if name not in options.left_open:
            return getattr(options, name)
        return values.setdefault(name, default)

    # A model that trains on short sequences forgets how to read long ones. A tenth of the text is held out.
    context = choose("context", min(PRETRAINED_CONTEXT, positions or math.inf, tokens // 10 - 1))
    batch_size = choose("batch_size", max(1, min(PRETRAINED_CONTEXT, tokens // 100) // context))
    # One pass over the text, since a pretrained model soon learns a small one by heart.
    tokens_a_step = workers * batch_size * options.accumulation * context
    choose("steps", min(TrainOptions.steps, math.ceil(tokens / tokens_a_step)))
    # Signs move each weight by the whole rate, and so does AdamW while a gradient keeps its sign. That lowers
    # the logit of every token that the text lacks by rate x norm, step after step.
    choose("lr", float(f"{min(_HIGHEST_RATE, _LOGIT_STEP / hidden_norm):.1g}"))
    choose("weight_decay", 0.0)  # it would pull towards zero, and so away from what the model knows
    return values
