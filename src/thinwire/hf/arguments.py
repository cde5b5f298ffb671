"""What TrainingArguments mean when workers vote."""

import os
from dataclasses import fields
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import PartialState
from transformers import TrainingArguments

from thinwire.comm.job import start_default_group
from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError, warn
from thinwire.hf.elastic.options import check_arguments, load_on_one_device
from thinwire.hf.elastic.seat import take_seat

DEFAULTS = {field.name: field.default for field in fields(TrainingArguments)}
_DDP_ONLY = ("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_static_graph")


def adapt_to_voting(args: TrainingArguments, group: ElasticGroup | None = None) -> None:
    """Changes `args` so that a step needs no collective but the vote, or refuses what cannot work."""
    if group is not None:
        check_arguments(args)
        take_seat(args, group)
        load_on_one_device(args)  # DPO's reference model is yet to come
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1 and args.world_size == 1:
        _join_on_cpu(args)
    elif args.world_size > 1:
        _keep_nccl_from_shared_gpus(args)
    apply_timeout(args)
    if args.world_size > 1 and args.auto_find_batch_size:
        raise InputError("auto_find_batch_size would restart one worker alone: set the batch size yourself")
    for name in _DDP_ONLY:
        if getattr(args, name, None) is not None:
            warn(f"{name} has no effect: workers vote, and there is no DDP")
    if args.accelerator_config.dispatch_batches:
        warn("dispatch_batches=True makes the first worker send every batch to all, beside the vote")
    else:
        args.accelerator_config.dispatch_batches = False


def _join_on_cpu(args: TrainingArguments) -> None:
    """Under torchrun without a GPU or use_cpu=True, each worker believes that it is alone."""
    if not torch.accelerator.is_available():
        warn("there is no accelerator, so use_cpu=True is set: without it, workers would not find each other")
        args.use_cpu = True
        vars(args).pop("_setup_devices", None)  # a cached property
        _ = args.device
    if args.world_size == 1:
        raise InputError("WORLD_SIZE is above 1, but the Trainer sees one process: launch with torchrun")


def _keep_nccl_from_shared_gpus(args: TrainingArguments) -> None:
    """TrainingArguments has chosen NCCL, which would refuse such workers at its first collective."""
    if dist.group.WORLD is None or dist.get_backend() != "nccl":
        return
    store = dist.PrefixStore("thinwire/trainer", dist.group.WORLD.get_group_store())
    store.set(str(args.process_index), str(torch.cuda.get_device_properties(args.device).uuid))
    if len({store.get(str(rank)) for rank in range(args.world_size)}) < args.world_size:
        dist.destroy_process_group()
        start_default_group(args.ddp_backend, args.ddp_timeout, store, device_id=args.device)
        PartialState().backend = dist.get_backend()


def apply_timeout(args: TrainingArguments) -> None:
    """On CPU the Trainer makes its process group without ddp_timeout."""
    if dist.group.WORLD is not None and args.ddp_timeout != DEFAULTS["ddp_timeout"]:
        dist.group.WORLD.set_timeout(timedelta(seconds=args.ddp_timeout))
