"""Streamed data in a fixed group: each worker reads its own parts, or else all of it and takes its own rows.

Accelerate would give each worker some of the stream's files for good. If those differ in length, one worker
leaves the others waiting, and a place in the data means nothing to another number of workers.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from transformers import TrainingArguments

from thinwire._utils.hashing import hash_json
from thinwire.comm import resolve_group
from thinwire.comm.serialization import Payload
from thinwire.errors import warn
from thinwire.hf.data.position import Reading
from thinwire.hf.data.reading import read_pass
from thinwire.hf.data.stream_parts import Deal, Strands, choose_deal

T = TypeVar("T")

_TOPIC = "the reading of a stream"
ROWS_COMPARED = 4


def own_share(rows: Sequence[T], rank: int, size: int) -> list[T]:
    """Shares differ by one row at most. A row is used twice only if a worker would have none."""
    least, more = divmod(len(rows), size)
    start = rank * least + min(rank, more)
    return list(rows[start : start + least + (rank < more)]) or [rows[rank % len(rows)]]


def summary_of(row: Any) -> tuple[int, float]:
    """A hash of all but the floats, and their sum, since machines round apart."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else None

    floats: list[str] = []
    others = json.loads(json.dumps(row, default=plain, skipkeys=True), parse_float=floats.append)
    return hash_json(others), sum(abs(float(text)) for text in floats)


def _is_alike(summary: Sequence[Any], other: Sequence[Any]) -> bool:
    return summary[0] == other[0] and math.isclose(summary[1], other[1], rel_tol=1e-5)


class StreamLoader:
    """All workers get the same number of batches, and a pass ends with the first worker's.

    Attributes:
        rows: of this pass, that all workers together have been given.
        length: the rows of a pass, where that is known.
    """

    def __init__(
        self, stream: Any, collate: Callable[[list[Any]], Any], batch_size: int, args: TrainingArguments
    ) -> None:
        self._args, self._group = args, resolve_group(None, near=torch.empty(0, device=args.device))
        if args.accelerator_config.split_batches:
            batch_size = max(batch_size // self._group.size, 1)
        self.dataset, self.batch_size, self.collate_fn = stream, batch_size, collate
        self.total_batch_size = batch_size * self._group.size
        self._own_reading = self.reading = Reading(args.dataloader_num_workers, batch_size)
        self.epoch = self.rows = 0
        self.length = len(stream) if hasattr(stream, "__len__") else None
        self._resumed: Iterator[Any] | None = None
        self._has_compared = False
        # Hosts may have streams of their own. Their ends matter only if something happens there.
        self._compares = "epoch" in (args.logging_strategy, args.eval_strategy, args.save_strategy)

    def __len__(self) -> int:
        return math.ceil(self.length / self.total_batch_size)  # type: ignore[operator]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def _find_peers(self) -> list[int]:
        """The workers whose stream begins as this one's does. The next iteration keeps the rows it reads."""
        self.rows, self.reading = 0, self._own_reading
        source = read_pass(self.dataset, self.epoch, self.reading, self._args)
        ahead = list(itertools.islice(source, ROWS_COMPARED))
        self._resumed = itertools.chain(ahead, source)
        everyones = self._group.share(_TOPIC, list(map(summary_of, ahead)))
        own = everyones[self._group.rank] if all(everyones) else []  # a worker with no rows is sent batches
        return [rank for rank, theirs in enumerate(everyones) if all(map(_is_alike, own, theirs))]

    def _open(self, epoch: int, reading: Reading) -> Iterator[Any]:
        """Some streams can be read only once, so a pass that is open and still whole is kept."""
        source, self._resumed = self._resumed, None
        if source is None or (epoch, 0, reading) != (self.epoch, self.rows, self.reading):
            return read_pass(self.dataset, epoch, reading, self._args)
        return source

    def seek(self, epoch: int, rows: int, reading: Reading) -> None:
        """Reads up to a place, which may lie in a later pass. The next iteration goes on from there."""
        while True:
            source = self._open(epoch, reading)
            skipped = sum(1 for _ in itertools.islice(source, rows))
            ahead = list(itertools.islice(source, 1))
            if ahead or not skipped:
                break
            epoch, rows, reading = epoch + 1, rows - skipped, self._own_reading
        self.epoch, self.rows, self.reading = epoch, skipped, reading
        self._resumed = itertools.chain(ahead, source)

    def __iter__(self) -> Iterator[Any]:
        source, self._resumed = self._resumed, None
        if source is None:
            self.rows, self.reading = 0, self._own_reading
            source = read_pass(self.dataset, self.epoch, self.reading, self._args)
        while True:
            rows = list(itertools.islice(source, self.total_batch_size))
            counts = [len(rows)]
            if self._compares or not self._has_compared:
                counts, self._has_compared = self._group.share(_TOPIC, len(rows)), True
            if not counts[0]:
                return
            self.rows += counts[0]
            if min(counts) < counts[0]:
                self._compares = True
                yield self._from_first_worker(rows)
            else:
                yield self._batch(rows[: counts[0]], self._group.rank)

    def _batch(self, rows: list[Any], rank: int) -> Any:
        return self.collate_fn(own_share(rows, rank, self._group.size))

    def _from_first_worker(self, rows: list[Any]) -> Any:
        """As the stock Trainer does for every batch, but without pickle."""
        group = self._group
        if group.rank:
            return Payload.receive(group, 0).open()[group.rank]
        batches = [self._batch(rows, rank) for rank in range(group.size)]
        Payload.of([dict(batch) if isinstance(batch, Mapping) else batch for batch in batches]).send(group)
        return batches[0]


class TrainingStreamLoader(StreamLoader):
    """Where streams differ, as when each host has its own data, only workers with the same one share it.

    A pass then lasts until the longest stream ends, and shorter ones start again. Every batch is full, so
    `rows` tells each worker its own place.
    """

    _peers: list[int] | None = None  # None if all have the same stream
    _numbered: Iterator[tuple[int, Any]] | None = None
    _strands: Strands | None = None  # None if every worker reads the whole stream
    deal: Deal | None = None

    @property
    def waits_at_each_batch(self) -> bool:
        return self._group.size > 1 and self._compares and (self._peers is None or self.length is None)

    def compare_streams(self) -> None:
        """Every worker calls it before training, while their random states are still equal."""
        group = self._group
        if group.size == 1:
            return
        peers = self._find_peers()
        counts, lengths = zip(*group.share(_TOPIC, [len(peers), self.length]), strict=True)
        if min(counts) == group.size:
            return
        warn("the workers' streams begin with different rows, so each is trained on in full")
        self._peers, self.length = peers, None
        if None not in lengths:
            own_rows = max(length / count for length, count in zip(lengths, counts, strict=True))
            self.length = math.ceil(own_rows * group.size / self.total_batch_size) * self.total_batch_size

    def begin_deal(self, record: Mapping[str, Any] | None) -> None:
        """Every worker calls it before `seek`, with the record of the checkpoint that it goes on from."""
        if self._peers is None:
            self.deal = choose_deal(self.dataset, self._args, self._group, record, is_elastic=False)
        if self.deal:
            self._strands, self._resumed = Strands(self.dataset, self._args, self.deal), None

    def update_deal(self) -> None:
        """Every worker calls it before a checkpoint."""
        if self.deal and self._strands:
            self.deal = replace(self.deal, drawn=max(self._group.share(_TOPIC, self._strands.drawn)))

    def seek(self, epoch: int, rows: int, reading: Reading) -> None:
        if self._strands:  # which read up to a row when it is asked for
            self.epoch, self.rows = epoch, rows
            return
        if self._peers is None:
            super().seek(epoch, rows, reading)
            return
        source = itertools.islice(self._laps(epoch), rows * len(self._peers) // self._group.size, None)
        ahead = list(itertools.islice(source, 1))
        self.epoch, self.rows, self._numbered = epoch, rows, itertools.chain(ahead, source)
        if self._has_ended(ahead):
            self.epoch, self.rows, self._numbered = epoch + 1, 0, None

    def __iter__(self) -> Iterator[Any]:
        if self._strands:
            yield from self._dealt(self._strands)
        if (peers := self._peers) is None:
            yield from super().__iter__()
            return
        source, self._numbered = self._numbered, None
        if source is None:
            source, self.rows = self._laps(self.epoch), 0
        size = self.total_batch_size // self._group.size * len(peers)
        while not self._has_ended(numbered := list(itertools.islice(source, size))):
            self.rows += self.total_batch_size
            rows = [row for _, row in numbered]
            yield self.collate_fn(own_share(rows, peers.index(self._group.rank), len(peers)))

    def _dealt(self, strands: Strands) -> Iterator[Any]:
        """For ever."""
        with contextlib.closing(strands):
            while True:
                numbers = strands.by_reader(range(self.rows, self.rows + self.total_batch_size))
                self.rows += self.total_batch_size
                own = own_share(numbers, self._group.rank, self._group.size)
                yield self.collate_fn(list(map(strands.row, own)))

    def _laps(self, epoch: int) -> Iterator[tuple[int, Any]]:
        """How often the stream has started again, and a row. It ends if the stream can be read only once."""
        for lap in itertools.count():
            is_empty = True
            for row in self._open(epoch + lap, self._own_reading):
                is_empty = False
                yield lap, row
            if is_empty:
                return

    def _has_ended(self, ahead: list[tuple[int, Any]]) -> bool:
        if self.length is None and self._compares:
            laps = self._group.share(_TOPIC, ahead[0][0] if ahead else None)
            return None in laps or all(laps)
        return not ahead or self.rows >= (self.length or math.inf)


class EvaluationStreamLoader(StreamLoader, DataLoaderStateMixin):
    """Gathers need batches of one size, so the last are padded, and Accelerate is told what to drop."""

    _first_rows: Sequence[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        self.gradient_state, self._compares, self._first_rows = GradientState(), True, ()
        if len(self._find_peers()) < self._group.size:
            warn("the workers' streams differ, so only a part of each is evaluated: give all the same stream")
        self.begin()
        try:
            batches = super().__iter__()
            ahead = list(itertools.islice(batches, 1))
            while ahead:
                batch, ahead = ahead[0], list(itertools.islice(batches, 1))
                self.end_of_dataloader, self.remainder = not ahead, self.rows % self.total_batch_size
                yield batch
        finally:
            self.end()

    def _batch(self, rows: list[Any], rank: int) -> Any:
        self._first_rows = self._first_rows or rows
        padding = itertools.islice(itertools.cycle(self._first_rows), -len(rows) % self._group.size)
        return super()._batch([*rows, *padding], rank)
