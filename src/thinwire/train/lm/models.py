"""The two kinds of model that the commands handle: the built-in one, and Hugging Face's."""

import codecs
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from thinwire.checkpoint import export
from thinwire.data.tables.records import missing_extra
from thinwire.errors import InputError
from thinwire.train.gpt import ByteGPT

WEIGHTS = "model.safetensors"


class BuiltInModel:
    tokenizer = None

    def __init__(self, layers: int, width: int, heads: int, context: int) -> None:
        self._sizes = (layers, width, heads, context)
        self.positions = context

    def build(self, dtype: torch.dtype) -> nn.Module:
        return ByteGPT(*self._sizes).to(dtype)

    def build_to_shard(self, dtype: torch.dtype) -> tuple[nn.Module, str | None]:
        """It has the weights that the seed gives an unsharded run, and so starts whole, on the host."""
        return self.build(dtype), None

    def logits(self, model: nn.Module, tokens: Tensor) -> Tensor:
        logits: Tensor = model(tokens)
        return logits

    def export(self, model: nn.Module, folder: Path) -> None:
        export(folder, model, max_file_bytes=sys.maxsize)

    def read_export(self, folder: Path) -> nn.Module:
        model = self.build(torch.float32)
        try:
            model.load_state_dict(load_file(folder / WEIGHTS))
        except (SafetensorError, RuntimeError) as error:
            raise InputError(f"{folder / WEIGHTS} is damaged, or from another model") from error
        return model

    def encode(self, text: str) -> list[int]:
        return list(os.fsencode(text) or b"\n")

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        return codecs.iterdecode((bytes([token]) for token in tokens), "utf-8", "replace")


class PretrainedModel:
    """Any causal language model, by hub name or folder.

    transformers builds it in its dtype, since a cast would also round what must stay fp32, such as rotary
    tables.
    """

    def __init__(self, name: str) -> None:
        try:
            from transformers.utils import logging

            from thinwire.train import pretrained
        except ImportError as error:
            raise missing_extra("--model") from error
        logging.disable_progress_bar()  # every worker would draw its own
        self._name, self._pretrained = name, pretrained
        self.config = config = pretrained.load_config(name)
        self.positions = pretrained.max_positions(config)
        self.tokenizer: Any = pretrained.load_tokenizer(name)
        pretrained.require_vocabulary(self.tokenizer, config)

    def build(self, dtype: torch.dtype) -> nn.Module:
        model: nn.Module = self._pretrained.load_model(self._name, dtype=dtype)
        return model

    def build_to_shard(self, dtype: torch.dtype) -> tuple[nn.Module, str | None]:
        """Returns a model without values, and where each shard is to read its own."""
        from transformers import AutoModelForCausalLM

        place = self._pretrained.readable(self._name)
        with self._pretrained.loading("model", self._name), torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.config, dtype=dtype)
        return model, place

    def logits(self, model: nn.Module, tokens: Tensor) -> Tensor:
        logits: Tensor = model(input_ids=tokens, use_cache=False).logits
        return logits

    def last_hidden_states(self, model: nn.Module, tokens: Tensor) -> Tensor:
        states: Tensor = model(input_ids=tokens, use_cache=False, output_hidden_states=True).hidden_states[-1]
        return states

    def export(self, model: nn.Module, folder: Path) -> None:
        export(folder, model, tokenizer=self.tokenizer)

    def read_export(self, folder: Path) -> nn.Module:
        model: nn.Module = self._pretrained.load_model(str(folder), dtype=torch.float32)
        return model

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text)["input_ids"] or [self.tokenizer.eos_token_id])

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        # A token's text depends on its neighbours, so the whole is decoded each time.
        sequence, shown = list(prompt), len(self.tokenizer.decode(prompt, skip_special_tokens=True))
        for token in tokens:
            if token == self.tokenizer.eos_token_id:
                return
            sequence.append(token)
            text = self.tokenizer.decode(sequence, skip_special_tokens=True).rstrip("\ufffd")
            yield text[shown:]
            shown = max(shown, len(text))


ModelSource = BuiltInModel | PretrainedModel


def model_source(settings: dict[str, Any]) -> ModelSource:
    """From the options of `thinwire train`, or from a run's record of them."""
    if settings["model"] is not None:
        return PretrainedModel(settings["model"])
    return BuiltInModel(settings["layers"], settings["width"], settings["heads"], settings["context"])
