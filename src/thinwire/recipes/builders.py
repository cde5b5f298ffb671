"""Builds a recipe's config, which joins the other workers, and its trainer."""

import contextlib
from collections.abc import Iterator, Sized
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import set_seed
from transformers.integrations import get_available_reporting_integrations
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from thinwire._utils.console import complain
from thinwire._utils.processes import under_thinwire_run
from thinwire.comm import require_equal, resolve_group
from thinwire.comm.job import join_job, own_device
from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError, warn
from thinwire.hf.arguments import ONE_PROCESS, apply_timeout, run_as_one_process
from thinwire.hf.data.stream_parts import PARTS_ATTRIBUTE
from thinwire.hf.optimizers import ddp_lion_cls_and_kwargs
from thinwire.hf.trainer import resumable
from thinwire.recipes.flags import RecipeFlags

_TOPIC = "the recipe"
_LEAST = {
    **dict.fromkeys(("learning_rate", "weight_decay", "warmup_steps", "num_train_epochs"), 0),
    **dict.fromkeys(
        ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"), 1
    ),
}


def build_config(config_class: type, flags: RecipeFlags, keywords: dict[str, Any]) -> Any:
    """Fits the keywords to this machine, and builds the config, which joins the other workers."""
    keywords = dict(keywords)
    if not torch.accelerator.is_available():
        keywords["use_cpu"] = True
    on_cpu = keywords.get("use_cpu", False)
    if getattr(config_class, "bf16", False) is None:  # TRL would turn it on, and most CPUs only emulate it
        keywords.setdefault("bf16", has_bf16() and not keywords.get("fp16") and not on_cpu)
    if on_cpu:
        keywords.setdefault("dataloader_pin_memory", False)
    if "report_to" in keywords:
        keywords["report_to"] = _installed_reporters(keywords["report_to"])
    if on_cpu and not flags.lion and str(keywords.get("optim")).startswith("paged_"):
        warn(f"--optim {keywords.pop('optim')} needs a GPU, so torch's AdamW is used")
    if on_cpu and keywords.get("fp16"):
        warn("--fp16 has no effect on a CPU, where the Trainer makes no loss scaler: use --bf16")
        keywords["fp16"] = False
    for name, least in _LEAST.items():
        if not keywords.get(name, least) >= least:
            raise InputError(f"--{name} must be at least {least}, not {keywords[name]}")
    chooses_backend = any(keywords.get(name) for name in ("ddp_backend", "deepspeed"))
    if torch.cuda.is_available() and not (on_cpu or flags.elastic or chooses_backend):
        join_job(own_device(None))  # the config would take NCCL, even for workers that share a GPU
    # A config that saw other workers would wait for a process group, which a restarted one can never enter.
    hides_others = flags.elastic and not torch.distributed.is_initialized()
    with _blaming_the_flags(), patch_environment(**(ONE_PROCESS if hides_others else {})):
        config = config_class(**keywords)
    if flags.elastic:
        flags.group = ElasticGroup.from_env()
        run_as_one_process(config, flags.group)
        if not under_thinwire_run():
            complain(f"new workers can join through this one with THINWIRE_JOIN={flags.group.address}")
    if config.eval_strategy != "steps":
        flags.no_effect(["eval_steps"], "add --eval_strategy steps")
    apply_timeout(config)
    set_seed(config.seed)
    return config


def has_bf16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def _installed_reporters(wanted: str | list[str]) -> list[str]:
    names = [wanted] if isinstance(wanted, str) else wanted
    installed: list[str] = get_available_reporting_integrations()
    if "all" in names:
        return installed
    for name in names:
        if name != "none" and name not in INTEGRATION_TO_CALLBACK:
            raise InputError(f"--report_to {name}: choose from none, {', '.join(INTEGRATION_TO_CALLBACK)}")
        if name != "none" and name not in installed:
            warn(f"--report_to {name} has no effect: {name} is not installed")
    return [name for name in names if name in installed]


def build_trainer(flags: RecipeFlags, plain_class: type, voting_class: type, **arguments: Any) -> Any:
    """AdamW under DDP; with --lion, Lion under DDP; with --async_grad too, the vote."""
    parts = {"training": arguments["train_dataset"], "validation": arguments["eval_dataset"]}
    if flags.own_data:
        del parts["training"]
    sizes = {
        f"the size of the {name} data": len(rows) for name, rows in parts.items() if isinstance(rows, Sized)
    }
    facts = {**sizes, "--balance": flags.balance}
    resolve_group(flags.group).together(_TOPIC, lambda group: require_equal(group, _TOPIC, facts))
    if flags.group is not None:
        arguments |= {"group": flags.group, "own_data": flags.own_data}
    arguments["balance"] = flags.balance
    with _blaming_the_flags():
        trainer = (voting_class if flags.async_grad else resumable(plain_class))(**arguments)
        if stream_parts := getattr(arguments["train_dataset"], PARTS_ATTRIBUTE, None):
            setattr(trainer.train_dataset, PARTS_ATTRIBUTE, stream_parts)  # TRL has made a new stream of it
        if flags.lion and not flags.async_grad:
            trainer.optimizer_cls_and_kwargs = ddp_lion_cls_and_kwargs(trainer.args)
        if flags.lion or flags.async_grad:
            trainer.create_optimizer()  # so that a bad option shows before anything is removed
    return trainer


@contextlib.contextmanager
def _blaming_the_flags() -> Iterator[None]:
    """These are how transformers and TRL refuse a setting."""
    try:
        yield
    except (ValueError, NotImplementedError, ImportError) as error:
        raise InputError(" ".join(str(error).split())) from error
