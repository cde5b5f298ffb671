"""Fits the saved workers' optimizer state to this worker, by the shape of each tensor and not by its name.

| a tensor that is | becomes |
| --- | --- |
| shaped like its parameter | the mean over replicas, split as the parameter is |
| any other | the mean over the saved workers that held this same shard of the parameter |

If no worker held this shard, a scalar is the mean over all workers, and so is a tensor that was equal on
all shards. One that differed between them, such as a statistic of each shard's rows, is an error.
Only 8-bit momentum is known by its names, since it must be decoded first.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire._utils.deferred import deferred
from thinwire._utils.hashing import hash_tensors
from thinwire._utils.optimizers import parameters_by_key, parameters_of, unwrap_optimizer
from thinwire._utils.shards import Box, box_of, is_sharded
from thinwire._utils.tree import decode, entries
from thinwire.checkpoint.format.reader import SnapshotReader
from thinwire.checkpoint.state import shard_like
from thinwire.kernels.codes import dequantize
from thinwire.optim import ReplicatedOptimizer
from thinwire.optim.voting.momentum import CODES, SCALES

_TORCH_SCALARS = ("/step", "/mu_product", "/eta", "/mu")  # in the state of its optimizers


def read_optimizer_state(reader: SnapshotReader, optimizer: Optimizer) -> Any:
    """The state dict for this worker to load."""
    inner, tree, mean = unwrap_optimizer(optimizer), reader.tree(), partial(_mean, reader)
    is_sharded_anywhere = reader.has_shards or any(map(is_sharded, parameters_of(optimizer)))
    if "state" not in entries(tree["optimizer"]) or not (is_sharded_anywhere or len(reader.ranks) > 1):
        return decode(tree["optimizer"], mean)

    workers = {rank: entries(reader.among([rank]).tree()["optimizer"]) for rank in reader.ranks}
    states = {rank: entries(worker.pop("state")) for rank, worker in workers.items()}
    first = workers[reader.ranks[0]]
    zero_if_missing: tuple[str, ...] = ()
    if isinstance(inner, ReplicatedOptimizer):
        first = min(
            workers.values(), key=lambda w: inner.was_absent(decode(w["param_groups"], reader.outline))
        )
        zero_if_missing = inner.zero_if_missing
    saved = {part: decode(node, mean) for part, node in first.items()}
    params = parameters_by_key(saved, optimizer)
    groups = decode(tree["optimizer_layout"], reader.outline)["groups"]
    names = dict(zip(params, (name for group in groups for name in group), strict=True))
    weights, saved["state"] = entries(tree["model"]), {}
    for key, node in _union(states).items():
        if key not in params:
            saved["state"][key] = decode(node, mean)
            continue
        nodes = {rank: entries(state[key]) for rank, state in states.items() if key in state}
        label = names[key] or f"parameter {key}"
        entry = _ParameterState(reader, params[key], label, nodes, weights.get(names[key]))
        saved["state"][key] = entry.read(zero_if_missing)
    return saved


class _ParameterState:
    """One parameter's state, of which workers need not have the same entries.

    Args:
        nodes: the encoded entries of each saved worker that has any.
        weight: the encoded parameter itself, if it is in the model.
    """

    def __init__(
        self, reader: SnapshotReader, param: Tensor, label: str, nodes: dict[int, dict[Any, Any]], weight: Any
    ) -> None:
        self._reader, self._param, self._label, self._nodes = reader, param, label, nodes
        stored = [node.get("tensor") for node in (*_union(nodes).values(), weight) if isinstance(node, dict)]
        sharded = next(filter(reader.was_sharded, filter(None, stored)), None)
        self._was_sharded, self._box = sharded is not None, box_of(param, label)
        self._holders = {} if sharded is None else reader.holders_of(sharded)
        self._same_shard = self._holders.get(self._box if self._box.numel else None, [])

    def read(self, zero_if_missing: tuple[str, ...]) -> dict[Any, Any]:
        """A mean covers the workers that have the entry, and for `zero_if_missing` the others too."""
        state, names = {}, list(_union(self._nodes))
        # Codes and scales can be neither averaged nor split: only the values that they stand for.
        if CODES in names and (len(self._reader.ranks) > 1 or is_sharded(self._param)):
            state["exp_avg"] = self._decoded_momentum()
            names = [name for name in names if name not in ("exp_avg", CODES, SCALES)]
        for name in names:
            having = [rank for rank, theirs in self._nodes.items() if name in theirs]
            ranks = [rank for rank in having if rank in self._same_shard] or having
            share = len(having) / len(self._reader.ranks) if name in zero_if_missing else 1
            read = partial(self._tensor, self._reader.among(ranks), name, share)
            state[name] = decode(self._nodes[ranks[0]][name], read)
        return state

    def _tensor(self, reader: SnapshotReader, name: Any, share: float, stored: str) -> Tensor:
        outline = reader.outline(stored)
        # Of a scalar parameter, only the name tells a moment from a count.
        is_count = outline.ndim == 0 and stored.endswith(_TORCH_SCALARS)
        is_plain_by_design = not reader.was_sharded(stored) and (self._was_sharded or is_count)
        if outline.shape == self._param.shape and not is_plain_by_design:
            block = reader.read_later(stored, self._box, mean=True)
            return shard_like(self._param, block if share == 1 else deferred(block, lambda: block * share))
        if outline.ndim and not self._same_shard and self._differed_between_shards(name):
            raise ValueError(
                f"the optimizer's {name} of {self._label} differs between shards, and is not shaped like "
                "its parameter, so it cannot be split anew. "
                "Load with the sharding that saved it, or pass optimizer=None to load only the model"
            )
        return _mean(reader, stored)

    def _differed_between_shards(self, name: Any) -> bool:
        def hash_of(rank: int) -> str:
            read = self._reader.among([rank]).read
            return repr(
                decode(self._nodes.get(rank, {}).get(name), lambda stored: hash_tensors([read(stored)]))
            )

        return len({frozenset(map(hash_of, ranks)) for ranks in self._holders.values()}) > 1

    def _decoded_momentum(self) -> Tensor:
        total = torch.zeros(self._param.shape, dtype=torch.float64, device="cpu")
        having = {rank: nodes for rank, nodes in self._nodes.items() if nodes.keys() & {CODES, "exp_avg"}}
        for rank, nodes in having.items():
            read = partial(decode, read_tensor=self._reader.among([rank]).read)
            if CODES in nodes:
                total += dequantize(read(nodes[CODES]), read(nodes[SCALES]))
            else:
                total += read(nodes["exp_avg"])
        mean = total.div_(len(having)).float()
        return shard_like(self._param, mean[self._box.within(Box.whole(mean.shape))])


def _mean(reader: SnapshotReader, name: str) -> Tensor:
    return reader.read_later(name, mean=True)


def _union(by_rank: dict[int, dict[Any, Any]]) -> dict[Any, Any]:
    """Every key, with the value of the lowest rank that has it."""
    merged: dict[Any, Any] = {}
    for theirs in by_rank.values():
        for key, value in theirs.items():
            merged.setdefault(key, value)
    return merged
