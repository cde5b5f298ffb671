"""A stream's files, which can each be read without the others."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets

from thinwire.data import hub
from thinwire.data.files import DataFile
from thinwire.data.reader import RowReader
from thinwire.data.source import Source
from thinwire.data.tables.templates import Row

_ENOUGH_SHARDS = 64  # with fewer, it is worth reading every Parquet file's footer to find its row groups


class StreamFiles:
    """Read in order, they give the rows of the stream. They are the shards of `dataset`, if there is one."""

    def __init__(self, source: Source, files: Sequence[DataFile], dataset: Any, reader: RowReader) -> None:
        self._source, self._files, self._reader = source, reader.data_among(files), reader
        self._is_sharded = isinstance(dataset, datasets.IterableDataset)
        has_few = self._is_sharded and dataset.num_shards < _ENOUGH_SHARDS
        self._dataset = hub.in_row_groups(source, dataset) if has_few else dataset
        if dataset is None:
            next(reader.read_some(self._files), None)  # the first row's shape is the one that all must have

    def __len__(self) -> int:
        return int(self._dataset.num_shards) if self._is_sharded else max(len(self._files), 1)

    def are_alike(self, least: int) -> bool:
        """Whether there are so many, and none is over twice as large as one of so many equal parts.

        Files on the hub are taken to have one size.
        """
        sizes = [file.path.stat().st_size for file in self._files if isinstance(file.path, Path)]
        return len(self) >= least and max(sizes, default=0) * least <= 2 * sum(sizes)

    def read(self, index: int) -> Iterator[Row]:
        if self._dataset is None:
            yield from self._reader.read_some([self._files[index]])
            return
        shard = self._dataset.shard(len(self), index) if self._is_sharded else self._dataset
        source = dataclasses.replace(self._source, split=f"{self._source.split}, shard {index + 1}")
        records = hub.read_dataset(shard, source, self._reader.shapes)
        if (first := next(records, None)) is not None:
            yield from self._reader.convert(itertools.chain([first], records), str(source.hub))
