"""A place in the training data, in terms that hold for any workers, batch size and kind of group."""

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from transformers import TrainingArguments

from thinwire.checkpoint import folder
from thinwire.comm import Group
from thinwire.errors import warn
from thinwire.hf.folders import SUBFOLDER
from thinwire.hf.streams import Reading


@dataclass(frozen=True)
class Position:
    """It is JSON, as `vars` gives it.

    Attributes:
        epoch: the pass in progress, from 0.
        rows: taken by all workers since its start. In a stream they may reach into later passes.
        length: of a pass, where that is known.
        seen: which rows those were, as `pack_rows` gives it. None means the first in the sampler's order.
        reading: of a stream, in that pass.
        pace: the steps in an epoch when the run began, as a fraction. The schedule keeps to it.
    """

    epoch: int = 0
    rows: int = 0
    length: int | None = None
    seen: str | None = None
    reading: Sequence[int] = Reading()
    pace: Sequence[int] | None = None

    def fitted_to(self, length: int | None) -> Self:
        """A pass that has no rows left becomes the start of the next."""
        position = self
        if length and self.length and length != self.length:
            warn(f"the training data has {length} rows and had {self.length}: some may repeat or be left out")
            position = replace(self, rows=min(self.rows, length), seen=None)
        if length and position.rows >= length:
            epochs, rows = divmod(position.rows, length)
            position = replace(position, epoch=position.epoch + epochs, rows=rows, seen=None)
        return position


def pack_rows(order: Any, count: int) -> str | None:
    """The first `count` rows of an epoch's order, as one bit for each row. None if rows repeat in it."""
    order = np.asarray(order)
    if not count or order.ndim != 1 or order.dtype.kind not in "iu" or len(np.unique(order)) < len(order):
        return None
    bits = np.zeros(order.max() + 1, dtype=bool)
    bits[order[:count]] = True
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()


def seen_first(order: Any, seen: str | None) -> Any:
    """Moves the rows that were trained on to the front of an epoch's order, and changes nothing else."""
    if seen is None:
        return order
    bits = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(seen)), dtype=np.uint8))
    order = np.asarray(order)
    return order[np.argsort(~np.isin(order, np.flatnonzero(bits)), kind="stable")]


def data_seed(args: TrainingArguments) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)


def elastic_order(args: TrainingArguments, epoch: int, length: int) -> np.ndarray:
    if args.train_sampling_strategy != "random":
        return np.arange(length)
    return np.random.default_rng([data_seed(args) % 2**64, epoch]).permutation(length)


def shuffled(seed: int, length: int) -> np.ndarray:
    """The order of Accelerate's and the Trainer's seeded samplers."""
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed)).numpy()


def of_dealer(
    args: TrainingArguments, dealer: dict[str, int], batch_size: int, length: int | None
) -> Position:
    """For an elastic checkpoint that records no position, and has its dealer's counts."""
    if length is None:
        return Position(rows=dealer["position"])
    epoch, rows = divmod(dealer["position"], length)
    pace = (length, dealer["founders"] * batch_size * args.gradient_accumulation_steps)
    return Position(epoch, rows, length, pack_rows(elastic_order(args, epoch, length), rows), pace=pace)


def of_state(args: TrainingArguments, state: dict[str, Any], workers: int, data: Any) -> Position:
    """For a fixed group's checkpoint that records no position. The Trainer's `epoch` counts batches."""
    batch_size, is_stream = state["train_batch_size"], isinstance(data, torch.utils.data.IterableDataset)
    in_a_batch = batch_size if args.accelerator_config.split_batches else workers * batch_size
    epoch, length, pace = max(math.ceil(state["epoch"]) - 1, 0), None, None
    if hasattr(data, "__len__"):
        length, drops = len(data), args.dataloader_drop_last and not is_stream
        batches = length // in_a_batch if drops else math.ceil(length / in_a_batch)
        taken = round((state["epoch"] - epoch) * batches)
        pace = (math.ceil(batches / args.gradient_accumulation_steps), 1)
        if state["global_step"] != epoch * pace[0] + math.ceil(taken / args.gradient_accumulation_steps):
            pace = (max(round(state["global_step"] / state["epoch"]), 1), 1)  # it had another accumulation
        rows = length if taken == batches else taken * in_a_batch
    else:
        batches = state["max_steps"] * args.gradient_accumulation_steps
        rows = round((state["epoch"] - epoch) * batches) * in_a_batch
    reading = Reading(args.dataloader_num_workers, in_a_batch)
    if 1 < workers <= getattr(data, "n_shards", 0):  # Accelerate gave each worker some of the files
        reading = Reading(args.dataloader_num_workers, batch_size, workers)
    return Position(epoch, rows, length, reading=reading, pace=pace)


def workers_of(checkpoint: Path, group: Group) -> int:
    """How many wrote it. Under DDP each left a file of random state, on its own host."""
    if snapshots := [path for path in folder.snapshots(checkpoint / SUBFOLDER) if folder.is_complete(path)]:
        return len(folder.Manifest.read(snapshots[-1]).workers)
    names = group.share("Trainer's resume", [path.name for path in checkpoint.glob("rng_state*.pth")])
    return max(len(set().union(*names)), 1)
