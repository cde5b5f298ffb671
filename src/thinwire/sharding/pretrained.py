"""Filling a sharded model from a Hugging Face checkpoint. Each rank reads only the rows that it keeps."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinwire._utils.shards import Box, box_of, local
from thinwire._utils.weight_files import (
    UnknownFileError,
    fetch,
    find_files,
    read_slices,
    shapes_in,
)
from thinwire.errors import CheckpointError, warn

# Tables that older checkpoints stored, and that models now compute.
OBSOLETE = (r"(attn|attention)\.(masked_)?bias$", r"rotary_emb\.inv_freq$", r"position_ids$")


class PretrainedLoader:
    """Matches a checkpoint to a model that is not sharded yet, and gives values to its empty buffers.

    transformers looks up a model's old key names by its class name, which sharding changes.
    """

    def __init__(self, model: nn.Module, source: str | os.PathLike[str]) -> None:
        stored = {key: (path, shape) for path in find_files(source) for key, shape in shapes_in(path).items()}
        wanted = model.state_dict(keep_vars=True)
        keys = _keys_by_name(model, stored, wanted)
        self._reads: dict[Path, list[tuple[str, str]]] = defaultdict(list)
        filled: set[Tensor] = set()  # a tied weight is read once, under whichever name was stored
        for name, tensor in wanted.items():
            if name in keys and tensor not in filled:
                path, shape = stored[keys[name]]
                if shape != tuple(tensor.shape):
                    raise CheckpointError(f"{name} is {tuple(tensor.shape)} here, but {shape} in {source}")
                self._reads[path].append((name, keys[name]))
                filled.add(tensor)

        missing = [name for name, tensor in wanted.items() if tensor not in filled]
        if empty := [name for name in missing if wanted[name].is_meta or not filled]:
            raise CheckpointError(f"{source} lacks {_some(empty)}. Is it a checkpoint of this model?")
        if missing:
            warn(f"{source} lacks {_some(missing)}, which keep the values they were built with")
        expected = [*OBSOLETE, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        spare = [key for name, key in keys.items() if name not in wanted]
        if spare := [key for key in spare if not any(re.search(pattern, key) for pattern in expected)]:
            warn(f"the model has no place for {_some(spare)} of {source}")
        _fill_buffers(model, "", None)
        _read_generation_config(model, source)

    @torch.no_grad()
    def read_into(self, model: nn.Module) -> None:
        tensors = model.state_dict(keep_vars=True)
        for path, reads in self._reads.items():
            reads = [(name, key) for name, key in reads if local(tensors[name]).numel()]
            wanted = [(key, _own_slices(tensors[name], name)) for name, key in reads]
            with torch.device("cpu"):  # safetensors makes its tensors on the default device
                for (name, _), values in zip(reads, read_slices(path, wanted), strict=True):
                    local(tensors[name]).copy_(values)


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _keys_by_name(model: Any, keys: Iterable[str], wanted: dict[str, Tensor]) -> dict[str, str]:
    """The checkpoint's keys, by the names that `from_pretrained` would give them."""
    if not _is_transformers_model(model):
        return {key: key for key in keys}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        WeightRenaming,
        dot_natural_key,
        rename_source_key,
    )

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    found = {}
    for key in sorted(keys, key=dot_natural_key):
        name, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name = key
        elif converted is not None and name in wanted:
            raise CheckpointError(
                f"transformers merges or reshapes {key} as it loads, so it cannot be read in slices. "
                "Load the model once, and write it with save_pretrained(folder, save_original_format=False)"
            )
        found[name] = key
    return found


def _read_generation_config(model: Any, source: str | os.PathLike[str]) -> None:
    """Without it a chat model would lose its stop tokens, also in an export. The user's own is kept."""
    if not (_is_transformers_model(model) and model.can_generate()):
        return
    kind = type(model.generation_config)
    if model.generation_config != kind.from_model_config(model.config):
        return
    try:
        path = fetch(source, "generation_config.json")
    except UnknownFileError:
        from huggingface_hub import constants

        if not constants.HF_HUB_OFFLINE:
            raise
        path = None  # the user has asked for what the cache holds
        warn(f"HF_HUB_OFFLINE is set and the cache has no generation_config.json of {source}: using defaults")
    if path:
        try:
            model.generation_config = kind.from_pretrained(path.parent)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} cannot be read: {error}") from error


def _fill_buffers(module: nn.Module, prefix: str, owner: Any) -> None:
    """Stored buffers only need memory. The others, such as rotary tables, the model must compute."""
    owner = module if _is_transformers_model(module) else owner
    computed = {}
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.is_meta:
            module._buffers[name] = blank = torch.zeros_like(buffer, device="cpu")
            if name in module._non_persistent_buffers_set:
                computed[name] = (blank, blank._version)
    if computed and owner is not None:
        with torch.no_grad(), torch.device("cpu"):
            owner._init_weights(module)
    for name, (blank, version) in computed.items():
        if module._buffers[name] is blank and blank._version == version:
            raise CheckpointError(
                f"the buffer {prefix}{name} is on the meta device, and is neither stored in checkpoints nor "
                "computed by the model's _init_weights. Give it its values first"
            )
    for name, child in module.named_children():
        _fill_buffers(child, f"{prefix}{name}.", owner)


def _own_slices(tensor: Tensor, name: str) -> tuple[slice, ...]:
    return box_of(tensor, name).within(Box.whole(tensor.shape))
