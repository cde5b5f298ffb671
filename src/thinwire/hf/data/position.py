"""A place in the training data, in terms that hold for any workers, batch size and kind of group."""

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import IterableDataset
from transformers import TrainingArguments

from thinwire.checkpoint import folder
from thinwire.comm import resolve_group
from thinwire.elastic import ElasticGroup
from thinwire.elastic.sampler import epoch_order
from thinwire.errors import warn
from thinwire.hf.checkpoints.folders import SUBFOLDER, read_state


class Reading(NamedTuple):
    """What decides the order of a stream's rows.

    Attributes:
        processes: of the loader. Each reads some of the files, and they take turns.
        chunk: the rows of one turn.
        parts: the stream is first split into this many, which also take turns.
    """

    processes: int = 0
    chunk: int = 1
    parts: int = 1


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
    return epoch_order(length, data_seed(args), epoch)


def shuffled(seed: int, length: int) -> np.ndarray:
    """The order of Accelerate's and the Trainer's seeded samplers."""
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed)).numpy()


def inferred_position(
    args: TrainingArguments, checkpoint: Path, counts: Any, data: Any, group: ElasticGroup | None
) -> Position:
    """Works out the position of a checkpoint that records none.

    `counts` are what an elastic run stored with each worker's state. A fixed group stored None.
    """
    state = read_state(checkpoint)
    length = None if isinstance(data, IterableDataset) else len(data)
    if counts and length:
        epoch, rows = divmod(counts["position"], length)
        pace = (length, counts["founders"] * state["train_batch_size"] * args.gradient_accumulation_steps)
        return Position(epoch, rows, length, pack_rows(elastic_order(args, epoch, length), rows), pace=pace)
    if counts:
        return Position(rows=counts["position"])
    # How many workers wrote it. Under DDP each left a file of random state, on its own host.
    if snapshots := [path for path in folder.snapshots(checkpoint / SUBFOLDER) if folder.is_complete(path)]:
        workers = len(folder.Manifest.read(snapshots[-1]).workers)
    else:
        names = [path.name for path in checkpoint.glob("rng_state*.pth")]
        workers = max(len(set().union(*resolve_group(group).share("Trainer's resume", names))), 1)
    found = _of_trainer_state(args, state, workers, data)
    if group is not None and length and args.train_sampling_strategy == "random":
        return replace(found, seen=pack_rows(shuffled(data_seed(args) + found.epoch, length), found.rows))
    return found


def _of_trainer_state(args: TrainingArguments, state: dict[str, Any], workers: int, data: Any) -> Position:
    """The Trainer's `epoch` counts batches."""
    batch_size, is_stream = state["train_batch_size"], isinstance(data, IterableDataset)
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
