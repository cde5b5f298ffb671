"""What an exported folder holds: for a transformers model, what its `save_pretrained` would write."""

import copy
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinwire._utils.tree import identity


class Conventions:
    """Those of a plain module: every name of its state dict, so that a strict `load_state_dict` works."""

    def batches(self, weights: dict[str, Tensor]) -> list[list[str]]:
        """The names to export. Those of one batch must be converted together."""
        return [[name] for name in weights]

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the names and shapes in memory to those on disk."""
        return tensors

    def write_settings(self, folder: Path, dtype: torch.dtype | None) -> None:
        """Writes all but the weights."""


class TransformersConventions(Conventions):
    def __init__(self, model: nn.Module) -> None:
        self._model: Any = _without_fsdp_classes(model)

    def batches(self, weights: dict[str, Tensor]) -> list[list[str]]:
        left_out = set(self._model._keys_to_ignore_on_save or ())
        for name, source in self._model.all_tied_weights_keys.items():
            if name in weights and source in weights and identity(weights[name]) == identity(weights[source]):
                left_out.add(name)
        batches = defaultdict(list)
        for name in weights:
            if name not in left_out:
                # What is fused on disk comes from sibling layers, such as q_proj, k_proj and v_proj.
                layer = name.rpartition(".")[0]
                parent, _, child = layer.rpartition(".")
                batches[layer if child.isdigit() else parent].append(name)
        return list(batches.values())

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._model, dict(tensors)))

    def write_settings(self, folder: Path, dtype: torch.dtype | None) -> None:
        model, config = self._model, copy.deepcopy(self._model.config)
        config.architectures = [type(model).__name__]
        config.dtype = dtype or model.dtype
        for part in config.sub_configs if dtype else ():
            if getattr(config, part, None) is not None:
                getattr(config, part).dtype = dtype
        if model._auto_class is not None:
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            try:
                model.generation_config.save_pretrained(folder)
            except ValueError:  # transformers reads the settings of many models, but will not save them
                model.generation_config.to_json_file(folder / "generation_config.json")


def conventions_of(model: nn.Module) -> Conventions:
    if hasattr(model, "peft_config"):
        raise ValueError(
            "export does not write PEFT adapters: call merge_and_unload() first, or use save_pretrained()"
        )
    modeling = sys.modules.get("transformers.modeling_utils")  # if it is not imported, this is no such model
    if modeling is None or not isinstance(model, modeling.PreTrainedModel):
        return Conventions()
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("export does not write quantized models: use save_pretrained()")
    return TransformersConventions(model)


def _without_fsdp_classes(module: nn.Module) -> nn.Module:
    """A stand-in with the same tensors. FSDP swaps classes, and transformers looks them up by name."""
    original = next(
        kind for kind in type(module).__mro__ if all(base.__name__ != "FSDPModule" for base in kind.__mro__)
    )
    stand_in: nn.Module = object.__new__(original)
    children = {name: None if m is None else _without_fsdp_classes(m) for name, m in module._modules.items()}
    vars(stand_in).update(vars(module), _modules=children)
    return stand_in
