"""Pretrains a causal language model, or continues one.

    torchrun --nproc_per_node 4 -m thinwire.recipes.run_clm --model_name_or_path gpt2 \
        --train_file books/ --do_train --do_eval --output_dir out --lion --async_grad
"""

import bisect
import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Features, List, Value
from torch.nn.utils.rnn import pad_sequence
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, EvalPrediction, Trainer, TrainingArguments

from thinwire.data import Source, hub
from thinwire.data.reader import batches
from thinwire.data.rows import load_files, load_rows
from thinwire.errors import InputError, warn
from thinwire.hf import AsyncTrainer
from thinwire.hf.evaluation import SummedMetrics
from thinwire.recipes import builders, splits
from thinwire.recipes.dealt_stream import ROWS_AT_ONCE, Origin
from thinwire.recipes.flags import RecipeFlags, flag, trainer_screen
from thinwire.recipes.trainer_run import TrainerRun, run_program
from thinwire.train import pretrained as models

DEFAULTS = {"lr_scheduler_type": "cosine"}
_STREAM_SAMPLE_BLOCKS = 2000
_SHUFFLED_BLOCKS = 1000
_CHUNK_CHARACTERS = 128  # for each token of a block. That is some 30 blocks, of which the last is short
_IGNORED = -100


@dataclass
class ClmFlags(RecipeFlags):
    screen = trainer_screen(
        "run_clm",
        "Pretrains a causal language model, or continues one. It trains all the weights.",
        [
            *("model_name_or_path", "config_name", "config_overrides", "tokenizer_name", "train_file"),
            *("dataset_name", "validation_file", "block_size", "streaming", "do_train", "do_eval"),
        ],
        "TrainingArguments",
        do_train="Train. Give this, --do_eval or both.",
        do_eval="Report the loss on the held-out data.",
    )

    model_name_or_path: str | None = flag(None, "The model to continue. Without it, weights are random.")
    model_type: str | None = flag(None, "The architecture of a new model, such as gpt2 or llama.")
    config_name: str | None = flag(None, "The model whose configuration to take.")
    config_overrides: str | None = flag(
        None, "Changes to a new model, such as n_embd=256,n_layer=4.", metavar="LIST"
    )
    tokenizer_name: str | None = flag(None, "The model whose tokenizer to take.")
    block_size: int | None = flag(None, "Tokens in a sequence. (default: the model's, up to 1024)")
    preprocessing_num_workers: int | None = flag(None, "Processes that tokenize.")
    streaming: bool = flag(False, "Read the data while training. It needs --max_steps.")
    validation_split_percentage: float = flag(5.0, "The share to hold out, if there is no validation data.")
    keep_linebreaks: bool = flag(True, "Whether the lines of a text file keep their ends.")

    @staticmethod
    def trains(given: dict[str, Any]) -> bool:
        return bool(given.get("do_train", not given.get("do_eval")))


def main(argv: Sequence[str]) -> Any:
    run = TrainerRun("run_clm", ClmFlags, TrainingArguments, DEFAULTS, argv, results=["config.json"])
    flags, config = run.flags, run.config
    if not config.do_train and not config.do_eval:
        raise InputError("there is nothing to do: add --do_train, --do_eval or both")
    if config.fp16 and flags.dtype == "float16":
        raise InputError("--fp16 scales the loss for fp32 weights, and cannot go with --dtype float16")
    config.include_for_metrics = [*config.include_for_metrics, "loss"]
    if config.do_train:
        run.open_folder(flags.model_name_or_path)
    else:
        flags.model_name_or_path = run.trained_model() or flags.model_name_or_path
    tokenizer_name = flags.tokenizer_name or flags.model_name_or_path or flags.config_name
    if tokenizer_name is None:
        raise InputError("give --model_name_or_path, or for a new model --tokenizer_name")
    tokenizer, model_config = models.load_tokenizer(tokenizer_name, **flags.hub_options), _model_config(flags)
    block_size = models.fit_length("--block_size", flags.block_size, model_config, default=1024)
    run.record_default("block_size", block_size)
    holds_out = _choose_split(run)
    with config.main_process_first(desc="tokenizing"):
        training, validation, fingerprint = _blocks(flags, config, tokenizer, block_size, holds_out)
    if fingerprint:  # not inside the block above, where workers take turns
        run.check_data(fingerprint)
    dtype = run.dtype_of_weights(_dtype(flags, config, model_config, run.checkpoint))
    trainer = builders.build_trainer(
        flags,
        Trainer,
        AsyncTrainer,
        model=_model(flags, model_config, dtype, len(tokenizer)),
        args=config,
        train_dataset=training,
        eval_dataset=validation,
        processing_class=tokenizer,
        data_collator=_collate,
        preprocess_logits_for_metrics=_likeliest_tokens,
        compute_metrics=SummedMetrics(_totals, _metrics),
    )
    if config.do_train:
        run.train(trainer, trainer.save_model, evaluates=config.do_eval)
    else:
        run.evaluate(trainer)
    return trainer


def _model_config(flags: ClmFlags) -> Any:
    if name := flags.config_name or flags.model_name_or_path:
        flags.no_effect(["model_type"], f"the configuration is that of {name}")
        config = models.load_config(name, **flags.hub_options)
    elif flags.model_type in CONFIG_MAPPING:
        config = CONFIG_MAPPING[flags.model_type]()
    else:
        raise InputError(
            "give --model_name_or_path, --config_name, or a --model_type that transformers knows"
        )
    if flags.config_overrides:
        if flags.model_name_or_path:
            raise InputError("--config_overrides is for a new model, and cannot go with --model_name_or_path")
        try:
            config.update_from_string(flags.config_overrides)
        except (ValueError, TypeError) as error:
            raise InputError(f"--config_overrides {flags.config_overrides}: {error}") from error
    return config


def _dtype(flags: ClmFlags, config: Any, model_config: Any, checkpoint: Path | None) -> Any:
    """A bf16 model stays so where it computes in bf16 and small steps add up. Others become fp32."""
    if flags.dtype:
        return flags.dtype
    if checkpoint:
        return models.load_config(str(checkpoint)).dtype or "float32"
    is_bf16 = flags.model_name_or_path and model_config.dtype == torch.bfloat16
    computes_so = config.bf16 or (config.device.type == "cuda" and builders.has_bf16() and not config.fp16)
    return "bfloat16" if is_bf16 and computes_so and (flags.lion or flags.async_grad) else "float32"


def _model(flags: ClmFlags, config: Any, dtype: Any, vocabulary: int) -> Any:
    if flags.model_name_or_path:
        model = models.load_model(flags.model_name_or_path, config=config, dtype=dtype, **flags.hub_options)
    else:
        with models.loading("architecture", config.model_type):
            model = AutoModelForCausalLM.from_config(config, **({} if dtype == "auto" else {"dtype": dtype}))
    # GPT-2 leaves it unset. The Trainer then counts each block's first token, and perplexity reads low.
    model.loss_type = getattr(model, "loss_type", None) or "ForCausalLM"
    if vocabulary > (rows := model.get_input_embeddings().num_embeddings):
        warn(f"the embeddings grow from {rows} rows to the tokenizer's {vocabulary}")
        model.resize_token_embeddings(vocabulary)
    return model


def _evaluates(config: Any) -> bool:
    return bool(config.do_eval or config.eval_on_start)  # any --eval_strategy has set do_eval


def _choose_split(run: TrainerRun[ClmFlags]) -> bool:
    """Whether the beginning of the data is held out. A run must keep to that."""
    flags, evaluates, saved = run.flags, _evaluates(run.config), run.saved_options
    holds_out = evaluates and not flags.validation_file
    if holds_out and not flags.train_file:
        holds_out = not hub.has_split(flags.source(None, split="validation"))
    if "do_eval" in saved and bool(saved["do_eval"] or saved.get("eval_on_start")) != evaluates:
        saved.setdefault("holds_out", not evaluates)  # version 1 of the record does not say
    if run.config.do_train or holds_out:
        run.check_split(holds_out=holds_out)
    return holds_out


def _blocks(
    flags: ClmFlags, config: Any, tokenizer: Any, block_size: int, holds_out: bool
) -> tuple[Any, Any, str | None]:
    """Returns the training blocks, the validation blocks and the training text's fingerprint, or Nones."""

    def read(source: Source) -> tuple[splits.Rows, splits.Rows]:
        options = {"keep_linebreaks": flags.keep_linebreaks, "overwrite_cache": flags.overwrite_cache}
        text = load_rows(source, "text", streaming=flags.streaming, **options)
        return text, _as_blocks(flags, source, text, tokenizer, block_size)

    if flags.streaming:
        unused = ["preprocessing_num_workers", "overwrite_cache"]
        flags.no_effect(unused, "a stream is tokenized as it is read")
    source, held_out = flags.source(flags.train_file), flags.source(flags.validation_file, split="validation")
    text, training = read(source) if config.do_train or not flags.validation_file else (None, None)
    validation, count = None, 0
    if not _evaluates(config):
        unused = ["validation_file", "validation_split_percentage", "max_eval_samples"]
        flags.no_effect(unused, "nothing is evaluated without --do_eval")
    elif not holds_out:
        flags.no_effect(["validation_split_percentage"], "there is validation data")
        _, validation = read(held_out)
    elif 0 < flags.validation_split_percentage < 100:
        blocks = splits.count_up_to(training, _STREAM_SAMPLE_BLOCKS if flags.streaming else sys.maxsize)
        count = math.ceil(blocks * flags.validation_split_percentage / 100)
        training, validation = splits.hold_out(training, count)
    else:
        raise InputError("--validation_split_percentage must be above 0 and below 100")
    if validation is not None:
        validation = splits.in_memory(splits.first(validation, flags.max_eval_samples))
    if not config.do_train:
        return None, validation, None
    files = functools.partial(load_files, source, "text", keep_linebreaks=flags.keep_linebreaks)
    cut = functools.partial(_blocks_of_rows, tokenizer=tokenizer, block_size=block_size)
    held_rows = _rows_behind(count, text, cut) if flags.streaming else 0
    origin = Origin(text, files, held_rows, cut, (_CHUNK_CHARACTERS * block_size, ROWS_AT_ONCE))
    training = splits.endless(training, origin, flags.max_train_samples, config, _SHUFFLED_BLOCKS)
    return training, validation, splits.fingerprint(source, text)


def _rows_behind(blocks: int, text: splits.Rows, cut: Callable[[list[Any]], list[Any]]) -> int:
    """How many rows hold the first so many blocks that `_as_blocks` gives."""
    rows = 0
    for batch in batches(text, math.inf, ROWS_AT_ONCE) if blocks else ():
        if (found := len(cut(batch))) >= blocks:
            break
        rows, blocks = rows + len(batch), blocks - found
    else:
        return rows
    return rows + bisect.bisect_right(range(len(batch)), blocks, key=lambda end: len(cut(batch[:end])))


def _blocks_of_rows(rows: list[Any], tokenizer: Any, block_size: int) -> list[dict[str, list[int]]]:
    columns = {name: [row[name] for row in rows] for name in ("text", "ends_document")}
    return [{"input_ids": block} for block in _cut_into_blocks(columns, tokenizer, block_size)["input_ids"]]


def _as_blocks(
    flags: ClmFlags, source: Source, text: splits.Rows, tokenizer: Any, block_size: int
) -> splits.Rows:
    on_disk = {"num_proc": flags.preprocessing_num_workers, "load_from_cache_file": not flags.overwrite_cache}
    blocks = text.map(
        _cut_into_blocks,
        batched=True,
        batch_size=ROWS_AT_ONCE,
        fn_kwargs={"tokenizer": tokenizer, "block_size": block_size},
        remove_columns=["text", "ends_document"],
        features=Features({"input_ids": List(Value("int32"))}),
        **({} if flags.streaming else on_disk),
    )
    if not splits.count_up_to(blocks, 1):
        raise InputError(f"{source.hub or ', '.join(source.files)} has too few tokens to learn or score one")
    return blocks


def _cut_into_blocks(
    rows: dict[str, list[Any]], tokenizer: Any, block_size: int
) -> dict[str, list[list[int]]]:
    """The last block of a batch of rows is short, and not dropped."""
    documents, ends = [""], rows["ends_document"]
    for text, is_last in zip(rows["text"], ends, strict=True):
        documents[-1] += text  # so lines are tokenized as the running text that they are
        if is_last:
            documents.append("")
    encoded = tokenizer(documents, add_special_tokens=False, verbose=False)["input_ids"]
    tokens = list(itertools.chain.from_iterable([*ids, tokenizer.eos_token_id] for ids in encoded))[:-1]
    # A block of one token has nothing to predict.
    return {
        "input_ids": [tokens[start : start + block_size] for start in range(0, len(tokens) - 1, block_size)]
    }


def _collate(blocks: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    """Padding goes on the right, where no real token attends to it."""
    labels = pad_sequence([torch.tensor(block["input_ids"]) for block in blocks], True, _IGNORED)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def _likeliest_tokens(logits: torch.Tensor | tuple[torch.Tensor, ...], labels: torch.Tensor) -> torch.Tensor:
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(dim=-1)


def _totals(evaluation: EvalPrediction) -> dict[str, float]:
    guesses, labels, losses = evaluation.predictions[:, :-1], evaluation.label_ids[:, 1:], evaluation.losses
    hits = (guesses == labels)[labels != _IGNORED]
    return {
        "hits": float(hits.sum()),
        "tokens": hits.size,
        "loss": float(losses.sum()),
        "blocks": losses.size,
    }


def _metrics(totals: Mapping[str, float]) -> dict[str, float]:
    loss = totals["loss"] / totals["blocks"]
    return {"accuracy": totals["hits"] / totals["tokens"], "perplexity": math.exp(min(loss, 700))}


if __name__ == "__main__":
    run_program(main)
