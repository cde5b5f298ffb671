"""Training and validation sets, from data on disk or from a stream."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset

from thinwire._utils.hashing import hash_file, hash_json
from thinwire.data import Source
from thinwire.data.files import find_files
from thinwire.errors import InputError, warn
from thinwire.hf.data.stream_parts import PARTS_ATTRIBUTE
from thinwire.recipes.dealt_stream import DealtStream, Origin

Rows: TypeAlias = Dataset | IterableDataset

_ROWS_AT_ONCE = 1000


def fingerprint(source: Source, rows: Rows) -> str:
    """Of the content, wherever it lies. A stream from the hub is known by its first rows."""
    parts: list[Any]
    if isinstance(rows, Dataset):
        parts = [hash_json(batch) for batch in rows.iter(_ROWS_AT_ONCE)]
    elif source.files or Path(str(source.hub)).is_dir():
        places = source.files or [str(Path(str(source.hub), source.data_dir or ""))]
        files = find_files(places, Path(source.exclude) if source.exclude else None)
        parts = [[hash_file(Path(str(file.path))) for file in files], source.split, source.config]
    else:
        parts = list(rows.take(_ROWS_AT_ONCE))
    return f"{hash_json(parts):016x}"


def count_up_to(rows: Rows, most: int) -> int:
    return min(len(rows), most) if isinstance(rows, Dataset) else sum(1 for _ in rows.take(most))


def first(rows: Rows, count: int | None) -> Rows:
    return rows if count is None else rows.take(min(count, len(rows)) if isinstance(rows, Dataset) else count)


def hold_out(rows: Rows, count: int) -> tuple[Rows, Dataset]:
    """Returns the rest, and the first `count` rows."""
    if count_up_to(rows, count + 1) <= count:
        raise InputError("there is too little data to hold any out: add more, or give --validation_file")
    return rows.skip(count), in_memory(rows.take(count))


def in_memory(rows: Rows) -> Dataset:
    return rows if isinstance(rows, Dataset) else Dataset.from_list(list(rows), features=rows.features)


def endless(rows: Rows, origin: Origin, most: int | None, config: Any, buffer_size: int) -> Rows:
    """At `most` so many rows. A stream repeats, shuffled anew. Data on disk is left to the Trainer."""
    rows = first(rows, most)
    if isinstance(rows, Dataset):
        return rows
    if config.max_steps <= 0:
        raise InputError("streamed data has no length, so it needs --max_steps")
    if config.train_sampling_strategy != "random":
        warn(f"sampling by {config.train_sampling_strategy} has no effect on a stream")
    seed = config.seed if config.data_seed is None else config.data_seed
    passes = functools.partial(_passes, rows, seed, buffer_size)
    obstacle = "--max_train_samples counts from its beginning" if most else None
    if getattr(config, "shuffle_dataset", False):
        obstacle = "--shuffle_dataset reads it on threads of its own"
    parts = DealtStream(passes, origin, seed, buffer_size, obstacle)
    stream = IterableDataset.from_generator(parts.rows, features=rows.features)
    setattr(stream, PARTS_ATTRIBUTE, parts)
    return stream


def _passes(rows: IterableDataset, seed: int, buffer_size: int) -> Iterator[Any]:
    for number in itertools.count():
        row = None
        for row in rows.shuffle(seed=seed + number, buffer_size=buffer_size):
            yield row
        if row is None:
            raise InputError("there is no training data left after the held-out part")
