"""Where LoRA's adapters go, for the recipes that train them and for `thinwire plan`, which counts them."""

from typing import Any

from peft import LoraConfig
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS
from transformers.pytorch_utils import Conv1D


def lora_config(model: Any, targets: list[str] | None = None, **settings: Any) -> LoraConfig:
    return LoraConfig(
        task_type="CAUSAL_LM",
        # PEFT takes this shorthand only as a string, and a flag gives a list.
        target_modules="all-linear" if targets == ["all-linear"] else targets or _default_targets(model),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **settings,
    )


def _default_targets(model: Any) -> list[str] | str:
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    for targets in (["q_proj", "v_proj"], USUAL_TARGETS.get(model.config.model_type)):
        if targets and names.issuperset(targets):
            return list(targets)
    return "all-linear"
