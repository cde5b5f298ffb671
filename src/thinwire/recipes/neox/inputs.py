"""The model's files and the text, fetched and checked before any weight is loaded."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from thinwire._utils.weight_files import find_files, read_regions, shapes_in
from thinwire.data import write_tokens
from thinwire.errors import InputError
from thinwire.recipes.neox.options import Options
from thinwire.recipes.neox.output import Output
from thinwire.train import pretrained as models


@dataclass(frozen=True)
class Inputs:
    source: str  # the model's folder, or its name on the hub
    config: Any
    tokenizer: Any
    stored_dtype: torch.dtype  # one that holds every weight exactly
    is_from_bf16: bool
    tokens: Path
    block_size: int


def prepare(options: Options, scratch: Path) -> Inputs:
    """The quick checks come first: the weights may be a download of 40 GB."""
    source, output = models.readable(options.model_name_or_path), Output(options)
    output.check_path(source)
    config = models.load_config(source)
    if config.model_type != "gpt_neox":
        raise InputError(f"{source} is a {config.model_type}, and this recipe is for gpt_neox: see run_clm")
    tokenizer = models.load_tokenizer(source)
    models.require_vocabulary(tokenizer, config)
    block_size = models.fit_length("--block_size", options.block_size, config, default=options.block_size)
    tokens = scratch / "tokens"
    write_tokens(
        tokens, options.train_file, block_size, output.path, columns=options.columns, tokenizer=tokenizer
    )
    found = _stored_dtypes(source)
    # Checkpoints from bf16 often keep some weights in fp32, and some have been converted as a whole.
    is_from_bf16 = torch.bfloat16 in {*found, config.dtype}
    widest = functools.reduce(torch.promote_types, found)
    return Inputs(source, config, tokenizer, widest, is_from_bf16, tokens, block_size)


def _stored_dtypes(source: str) -> set[torch.dtype]:
    """They come from the files, since config.json may say another."""
    found: set[torch.dtype] = set()
    for path in find_files(source):
        first_rows = [(key, (slice(1),)) for key in shapes_in(path) if key.endswith(".weight")]
        found.update(row.dtype for row in read_regions(path, first_rows))
    if not found or not found <= {torch.float16, torch.bfloat16, torch.float32}:
        raise InputError(f"{source} must hold weights in fp16, bf16 or fp32, and no quantized ones")
    return found
