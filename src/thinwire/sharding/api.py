"""`shard`: ZeRO stages 1, 2 and 3 as settings of FSDP2."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils.shards import REPLICA, TENSOR, is_sharded
from thinwire.comm.site import Site
from thinwire.errors import warn
from thinwire.sharding.blocks import BlockChoice, checkpoint_blocks, find_blocks, tied_across
from thinwire.sharding.forward_hooks import keep_statistics_exact
from thinwire.sharding.mesh import axes_of, data_mesh, default_mesh, make_equal
from thinwire.sharding.offload import check_offload
from thinwire.sharding.pretrained import PretrainedLoader
from thinwire.sharding.scalars import replicate_scalars
from thinwire.sharding.schedule import GatherSchedule
from thinwire.sharding.unit import Unit

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    mesh: DeviceMesh | None = None,
    *,
    stage: int = 3,
    sync_replicas: bool = True,
    blocks: BlockChoice | None = None,
    compute_dtype: torch.dtype | None = None,
    checkpoint_activations: bool = False,
    offload: bool = False,
    pretrained: str | os.PathLike[str] | None = None,
) -> Model:
    """Splits a model's weights, gradients and optimizer state among the ranks, in place, with FSDP2.

    Every rank calls it, and afterwards builds the optimizer and calls `torch.compile`. Names and shapes stay
    as they were, each parameter becomes a DTensor, and gradients are averaged. All ranks start from the
    first one's weights and buffers. Frozen weights are sharded too, and tied ones stay tied. Each rank keeps
    its own BatchNorm statistics. A second call with the same arguments does nothing.

    Call the model itself, and not one of its parts, since a block's weights may be whole only while it runs.
    At stages 2 and 3, all ranks must run the same blocks in the same order. Only the first four passes check
    that beforehand, and raise `MismatchError`. Leave a module that only some ranks run out of `blocks`, or
    use stage 1. The trainable parameters of a block must share one dtype.

    transformers' `generate()` waits for every rank of the default process group. To let one replica generate
    alone, give its ranks the same prompt and seed, and pass `synced_gpus=False`.

    Args:
        model: any module. Apply tensor parallelism first.
        mesh: has the axis "shard", and may have "replica" before it and "tensor" after it. Ranks along the
            tensor axis need the same batch, and the same seed for dropout. By default there is one shard
            axis over the default process group, which is started if there is none.
        stage: the ZeRO stage. All stages shard the optimizer's state, and hold only shards between steps.
            1 holds whole weights and gradients until a step's last backward pass ends. 2 holds whole
            weights, but reduces each block's gradient as it appears. 3 also frees each block's weights
            after use, and gathers them again for the backward pass.
        sync_replicas: False sends no gradients along the replica axis. `Lion`, `Muon`, `StreamingMuon` or
            `LocalSGD` must then keep the replicas equal. With any other optimizer they drift apart.
        blocks: the modules that are gathered one at a time, or their classes or class names. By default,
            the members of the model's large ModuleLists and Sequentials. All that lies outside them, such
            as the embeddings, is whole for the entire forward and backward pass.
        compute_dtype: weights are gathered and used in this dtype, and floating-point inputs are cast to it.
            Shards and their gradients keep the model's own, and gradients are reduced in fp32. Buffers and
            rotary angles are not cast, since bf16 would put an angle near 500 off by up to 1. The model must
            cast what it computes from them, unless that goes straight into one of torch's layers.
        checkpoint_activations: recompute each block's activations in the backward pass.
        offload: keep the shards and their gradients in pinned host memory, where the optimizer steps and
            keeps its state. It also serves a worker alone. A mesh of your own must be able to send CPU
            tensors, as after `init_process_group("cpu:gloo,cuda:nccl")`.
        pretrained: a Hugging Face folder or hub name, of which each rank reads only its own rows. Build the
            model on the meta device, and no rank ever holds all of it. If transformers merges tensors as it
            loads them, as for Mixtral, first rewrite the checkpoint with
            `save_pretrained(folder, save_original_format=False)`.

    Examples:
        ```python
        model = thinwire.shard(model, compute_dtype=torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters())
        ```

    Rajbhandari et al., ZeRO, arXiv 1910.02054.
    """
    if stage not in (1, 2, 3):
        raise ValueError(f"stage must be 1, 2 or 3, not {stage!r}")
    if compute_dtype is not None and not getattr(compute_dtype, "is_floating_point", False):
        raise ValueError(f"compute_dtype must be a floating-point torch.dtype, not {compute_dtype!r}")
    if not isinstance(offload, bool):
        raise ValueError(f"offload must be True or False, not {offload!r}")
    if not isinstance(blocks, str | type | None):
        blocks = list(blocks)
    settings = (
        mesh,
        stage,
        sync_replicas,
        blocks,
        compute_dtype,
        checkpoint_activations,
        offload,
        pretrained,
    )
    if vars(model).get("_shard_settings") == settings:
        return model
    check_model(model, may_be_empty=pretrained is not None)
    found = find_blocks(model, blocks)
    if mesh is None:
        devices = (param.device for param in model.parameters() if param.device.type not in ("cpu", "meta"))
        mesh = default_mesh(next(devices, None), offload=offload)
    _check_mesh(model, mesh, sync_replicas)
    if offload:
        check_offload(mesh)
    source = None
    if pretrained is not None:  # a hub or a disk may fail on one rank alone
        everyone = Site.of_mesh(mesh, mesh.mesh_dim_names or [""])
        source = everyone.all_or_none("thinwire.shard()", lambda: PretrainedLoader(model, pretrained))
    make_equal(model, mesh)
    if checkpoint_activations:
        checkpoint_blocks(model, found)

    mesh = data_mesh(mesh, sync_replicas)
    scalars = replicate_scalars(model, mesh, set(), offload=offload)
    replicated = {scalar.param for scalar in scalars}
    tied = [param for param in tied_across(model, found) if param not in replicated]
    ignored = replicated.union(tied)
    make_unit = partial(Unit, mesh=mesh, compute_dtype=compute_dtype, offload=offload)
    units = [make_unit(block, free_after_forward=stage == 3, ignored=ignored) for block in found]
    # What blocks share goes to the outermost unit, which does not look inside them and so must be shown it.
    model.add_module("_tied", nn.ParameterList(tied))
    root = make_unit(model, free_after_forward=False, ignored=replicated, is_root=True)
    delattr(model, "_tied")
    if compute_dtype is not None:
        keep_statistics_exact(model)
    if source is not None:
        source.read_into(model)

    schedule = GatherSchedule(root, units, scalars, mesh, stage)
    if callable(getattr(model, "generate", None)):
        schedule.cover_generate()
    vars(model).update(_shard_schedule=schedule, _shard_settings=settings)
    return model


@contextmanager
def accumulating(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Marks backward passes that are not the last of their step, and so can leave out some communication.

    Gradients add up correctly without it. With it, stage 1 sends nothing, stage 2 keeps its gathered
    weights, and no stage sends gradients between replicas. `zero_grad()` discards what is held back.

    Args:
        model: the one that was given to `shard`.
        enabled: whether more backward passes follow in this step. If it is True for the last one,
            `optimizer.step()` raises.

    Examples:
        ```python
        for index, batch in enumerate(batches, 1):
            with thinwire.accumulating(model, index < len(batches)):
                (model(**batch).loss / len(batches)).backward()
        ```
    """
    schedule: GatherSchedule | None = getattr(model, "_shard_schedule", None)
    if schedule is None:
        raise ValueError(f"accumulating() needs the model given to shard(), not this {type(model).__name__}")
    before = schedule.accumulating
    schedule.set_accumulating(enabled)
    try:
        yield
    finally:
        schedule.set_accumulating(before)


def gathered_parameters(model: nn.Module) -> set[nn.Parameter]:
    """What a sharded model computes with in place of its shards."""
    schedule: GatherSchedule | None = getattr(model, "_shard_schedule", None)
    return set() if schedule is None else schedule.gathered_parameters()


def check_model(model: nn.Module, *, may_be_empty: bool) -> None:
    from torch.distributed.fsdp import FSDPModule

    if "_orig_mod" in model._modules:
        raise ValueError("the model is already compiled: shard it first, and then call torch.compile")
    if type(model).forward is nn.Module.forward:
        raise ValueError(f"a {type(model).__name__} has no forward(): shard the module that calls it")
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule):
            raise ValueError(f"{name or 'the model'} is already sharded, and its settings cannot be changed")
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_meta and not may_be_empty:
            raise ValueError(f"{name} is on the meta device: give it values, or use shard(pretrained=...)")


def _check_mesh(model: nn.Module, mesh: DeviceMesh, sync_replicas: bool) -> None:
    axes = axes_of(mesh)
    if not sync_replicas and REPLICA not in axes:
        warn(f"sync_replicas=False has no effect, since the mesh has no {REPLICA!r} axis")
    split = [(name, param) for name, param in model.named_parameters() if is_sharded(param)]
    for name, param in split:
        if TENSOR not in axes or getattr(param, "device_mesh", None) != mesh[TENSOR]:
            raise ValueError(f"{name} is already a DTensor, but not on the {TENSOR!r} axis of this mesh")
    if TENSOR in axes and mesh[TENSOR].size() > 1 and not split:
        raise ValueError(
            f"no parameter lies on the {TENSOR!r} axis: call parallelize_module on mesh[{TENSOR!r}] first"
        )
