"""Loading. Every worker reads and checks its part before any of them changes anything."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire._utils.hashing import hash_json
from thinwire._utils.tree import decode, entries
from thinwire.checkpoint import blocks, codes, folder, state
from thinwire.checkpoint.checks import Checks
from thinwire.checkpoint.choosing import Choice, choose
from thinwire.checkpoint.merging import merge_local_sgd
from thinwire.checkpoint.reader import Reader
from thinwire.checkpoint.sending import send_state
from thinwire.checkpoint.together import Together, carry_out, meet
from thinwire.comm import GroupLike, describe_workers
from thinwire.comm.regions import Box, box_of
from thinwire.comm.shards import is_sharded
from thinwire.elastic import ElasticGroup
from thinwire.errors import warn
from thinwire.exchange import Intent

_TORCH_SCALARS = ("/step", "/mu_product", "/eta", "/mu")  # in the state of its optimizers


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None, *, group: GroupLike = None
) -> Any:
    """Restores the newest snapshot that is complete on all workers. Every worker must call it.

    With the workers and the sharding that saved it, each gets back its own state, and training goes on
    bit for bit. Otherwise shards are split anew, each worker takes the mean of the replicas' momenta in
    its folder, and a warning says so. After an elastic run, a worker that lacks the newest snapshot is sent
    another's state.

    Args:
        path: the folder given to `save`, or one snapshot inside it.
        model: bare, sharded, or wrapped by DDP or torch.compile.
        optimizer: built as the saved one was. None loads only the model.
        group: who loads together. None is the optimizer's group, or else the default one.

    Returns:
        The `extra` that this worker saved.

    Raises:
        FileNotFoundError: no worker has a checkpoint there, nor a part of a copy of one.
        ThinwireError: a file is missing or damaged, or does not fit the model. Nothing was changed.
    """
    members = meet(model, optimizer, group, Intent.LOAD)

    def read(together: Together) -> Any:
        choice = choose(
            Path(path), together, lambda: _cut_of(model), is_elastic=isinstance(members, ElasticGroup)
        )
        return _load(choice, model, optimizer, together, is_final=members.is_member)

    return carry_out(members, Intent.LOAD, read)


def _load(
    choice: Choice, model: nn.Module, optimizer: Optimizer | None, together: Together, *, is_final: bool
) -> Any:
    """It is not final on a joiner, whose state the run is about to replace."""
    rank, size = together.group.rank, together.group.size
    snapshot, has_it = choice.snapshot, rank not in choice.donors
    manifest: folder.Manifest
    index: blocks.Index
    present: list[int]

    def compare_layouts() -> bool:
        nonlocal manifest, index, present
        if not has_it:
            return True
        manifest = folder.Manifest.read(snapshot)
        index, present = blocks.read_index(snapshot, manifest), _ranks_present(snapshot, manifest)
        return blocks.is_cut_as_saved(index, rank, state.weights_of(model))

    is_cut_anew = not all(together.run(compare_layouts))
    saved: dict[str, Any] = {}
    checks, is_own = Checks(), False
    if has_it:
        # In an elastic run ranks move between hosts, so nobody could give each host its old ones.
        has_moved = manifest.lineage is not None and rank not in present
        is_own = len(manifest.workers) == size and not is_cut_anew and not has_moved
        ranks = [rank] if is_own else present if optimizer else present[:1]
        reader = Reader(snapshot, manifest, index, ranks, checks, is_own=is_own)

    def give_notice() -> None:
        if has_it and not is_own and optimizer is not None and is_final:
            momentum = (
                f"momentum is {'the mean of ' if len(ranks) > 1 else ''}that of {describe_workers(ranks)}"
            )
            if index:
                momentum = "momentum that differed between replicas is the mean of those in this folder"
            if state.has_own_weights(optimizer):
                momentum += ", as are the weights and the error feedback of a round in progress"
            warn(
                f"{snapshot} was saved by {len(manifest.workers)} workers and is loaded by {size}"
                f"{', with its shards split anew' if is_cut_anew else ''}: {momentum}, buffers and extra "
                f"are those of worker {ranks[0]}, and random state is not restored"
            )

    checks.run_after(together, lambda: reader.require_files() if has_it else None)
    checks.run_after(together, lambda: saved.update(_read_state(reader, model, optimizer) if has_it else {}))
    if choice.donors:
        send_state(together.group, choice.donors, saved, optimizer)
        together.run(lambda: None if has_it else state.check_fits(_outlined(saved, model), model, optimizer))
    together.run(give_notice)  # a filter may turn the warning into an error
    together.run(lambda: state.restore(saved, model, optimizer))
    if optimizer is not None and is_own:
        state.restore_random(saved["random"], state.device_of(model, optimizer))
    return saved["extra"]


def _cut_of(model: nn.Module) -> int:
    """Equal on workers that hold the same shards."""
    sharded = {name: value for name, value in state.weights_of(model).items() if is_sharded(value)}
    return hash_json({name: box_of(value, name).spans for name, value in sharded.items()})


def _outlined(saved: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """With whole shapes in place of the blocks, whose bounds were compared when the donor was chosen."""
    sharded = {name: value for name, value in state.weights_of(model).items() if is_sharded(value)}
    return {**saved, "model": {**saved["model"], **sharded}}


def _ranks_present(snapshot: Path, manifest: folder.Manifest) -> list[int]:
    """Those whose files belong in this folder, and any whose files were copied in."""
    return [
        rank
        for rank, checksum in enumerate(manifest.workers)
        if checksum and (rank in manifest.written_here or (snapshot / folder.worker_file(rank)).exists())
    ]


def _read_state(reader: Reader, model: nn.Module, optimizer: Optimizer | None) -> dict[str, Any]:
    """Of a sharded weight it holds only this worker's block."""
    tree = reader.tree()
    weights, optimizer_node = tree.pop("model"), tree.pop("optimizer")
    saved = {part: decode(node, lambda name: reader.read(name).clone()) for part, node in tree.items()}
    state.check_fits({**saved, "model": decode(weights, reader.outline)}, model, optimizer)
    read_once = cache(reader.read)  # for tied weights. No clone, since the model copies its tensors itself
    nodes, saved["model"] = entries(weights), {}
    averaged = state.parameter_names(model) if state.has_own_weights(optimizer) else set()
    for name, live in state.weights_of(model).items():
        box = box_of(live, name) if is_sharded(live) else None
        saved["model"][name] = decode(nodes[name], partial(read_once, box=box, mean=name in averaged))
    if optimizer is not None:
        saved["optimizer"] = _read_optimizer(reader, optimizer_node, optimizer)
    return saved


def _read_optimizer(reader: Reader, node: Any, optimizer: Optimizer) -> Any:
    """A fresh optimizer has no state to copy a layout from, so state is cut as its parameter is."""
    has_shards = any(is_sharded(param) for group in optimizer.param_groups for param in group["params"])
    factors: dict[str, float] = {}
    if reader.has_several_workers and state.has_own_weights(optimizer):
        node, factors = merge_local_sgd(reader)
    scales_of: dict[str, str] = {}
    if has_shards or reader.has_several_workers:
        node = codes.as_fp32(node, scales_of)

    def mean(name: str, box: Box | None = None) -> Tensor:
        values = reader.read(name, box, mean=True)
        return values * factors[name] if name in factors else values

    def read(name: str, param: Tensor | None = None) -> Tensor:
        if name in scales_of:
            return codes.read_mean(reader, name, scales_of[name], param)
        outline = reader.outline(name)
        # Of a scalar parameter, only the name tells a moment from a count.
        is_count = outline.ndim == 0 and not reader.was_sharded(name) and name.endswith(_TORCH_SCALARS)
        if param is None or not is_sharded(param) or outline.shape != param.shape or is_count:
            return mean(name).clone()
        block = mean(name, box_of(param, name))
        return state.fill(torch.empty_like(param, dtype=block.dtype), block)

    if not has_shards:
        return decode(node, read)
    parts = entries(node)
    per_parameter = entries(parts.pop("state"))
    saved = {key: decode(part, read) for key, part in parts.items()}
    params = state.parameters_by_key(saved, optimizer)
    saved["state"] = {
        key: decode(part, partial(read, param=params.get(key))) for key, part in per_parameter.items()
    }
    return saved
