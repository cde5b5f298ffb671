"""A recipe's training stream, of which each worker reads, or at least tokenizes, only its own parts."""

import functools
import itertools
import logging
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from datasets import IterableDataset

from thinwire.data.parts import StreamFiles
from thinwire.data.reader import batches
from thinwire.elastic.sampler import epoch_order
from thinwire.hf.data.stream_parts import Deal, WholeStreamError, read_files

logger = logging.getLogger(__name__)

ROWS_AT_ONCE = 1000
_CHUNKS_KEPT = 256  # that were another member's when they were read, and may yet be given to us


@dataclass
class Origin:
    """Where a training stream's rows come from.

    Attributes:
        rows: the source's, with those that are held out.
        open_files: gives the same rows, file by file.
        held_out: the rows at the beginning that are not trained on.
        prepare: turns some rows into those of the training stream.
        chunk_size: the characters or rows at which a chunk ends.
    """

    rows: IterableDataset
    open_files: Callable[[], StreamFiles]
    held_out: int = 0
    prepare: Callable[[list[Any]], Iterable[Any]] = list
    chunk_size: tuple[float, int] = (math.inf, 32)


class DealtStream:
    """Its `Parts` are files. Where those are too few, they are chunks of rows, which all read and one keeps.

    TRL tokenizes and packs on top of `rows`, and cannot pass on which parts are wanted. So `read` leaves them
    here, for the `rows` that it starts.

    Args:
        whole: gives the stream to a worker that reads all of it.
        obstacle: why it must be read so.
    """

    def __init__(
        self,
        whole: Callable[[], Iterator[Any]],
        origin: Origin,
        seed: int,
        buffer_size: int,
        obstacle: str | None,
    ) -> None:
        self._whole, self._origin, self._obstacle = whole, origin, obstacle
        self._seed, self._buffer_size = seed, buffer_size
        self._wanted: tuple[Deal, Iterator[int]] | None = None

    def __deepcopy__(self, memo: Any) -> "DealtStream":
        return self  # `datasets` copies a generator, which must still see what `read` leaves

    def choose_unit(self, least: int) -> tuple[str, int | None]:
        if self._obstacle:
            raise WholeStreamError(self._obstacle)
        if (files := self._files).are_alike(least):
            return "files", len(files)
        if sum(1 for _ in itertools.islice(self._chunks(), least)) < least:
            raise WholeStreamError("it is too short to be dealt in parts")
        logger.warning(
            "every worker reads the whole training stream, and tokenizes only its own rows: dealing it by "
            "files takes %d of about one size, and it has %s",
            least,
            len(files) if len(files) < least else "some much larger than the others",
        )
        return "chunks", None

    def read(self, stream: Any, deal: Deal, places: Iterator[int]) -> Iterator[Any]:
        self._wanted = deal, places
        yield from stream.shard(1, 0)  # a copy, since a stream keeps the state of its one reader

    def rows(self) -> Iterator[Any]:
        wanted, self._wanted = self._wanted, None
        if wanted is None:
            yield from self._whole()
            return
        deal, places = wanted
        numbered = self._own_files(places) if deal.unit == "files" else self._own_chunks(places, deal)
        size = math.ceil(self._buffer_size / deal.workers)
        for epoch, rows in itertools.groupby(numbered, key=lambda pair: pair[0]):
            yield from _shuffled((row for _, row in rows), size, random.Random(f"{self._seed} {epoch}"))

    @functools.cached_property
    def _files(self) -> StreamFiles:
        return self._origin.open_files()

    @functools.cached_property
    def _held_out_by_file(self) -> dict[int, int]:
        counts, left = {}, self._origin.held_out
        for index in range(len(self._files)):
            if not left:
                break
            counts[index] = sum(1 for _ in itertools.islice(self._files.read(index), left))
            left -= counts[index]
        return counts

    def _own_files(self, places: Iterator[int]) -> Iterator[tuple[int, Any]]:
        """Rows are prepared across the ends of files, or short files would give blocks of mostly padding."""

        def read(epoch: int, index: int) -> Iterator[Any]:
            return itertools.islice(self._files.read(index), self._held_out_by_file.get(index, 0), None)

        count = len(self._files)
        numbered = read_files(places, count, functools.partial(epoch_order, count, self._seed), read)
        for epoch, rows in itertools.groupby(numbered, key=lambda pair: pair[0]):
            for batch in batches((row for _, row in rows), math.inf, ROWS_AT_ONCE):
                yield from ((epoch, row) for row in self._origin.prepare(batch))

    def _chunks(self) -> Iterator[list[Any]]:
        origin = self._origin
        return batches(itertools.islice(origin.rows.shard(1, 0), origin.held_out, None), *origin.chunk_size)

    def _own_chunks(self, places: Iterator[int], deal: Deal) -> Iterator[tuple[int, Any]]:
        """A lane's places mostly rise. One that lies too far back is left until the next pass."""
        chunks = ((epoch, chunk) for epoch in itertools.count() for chunk in self._chunks())
        kept: dict[int, tuple[int, list[Any]]] = {}
        most_kept, passed = _CHUNKS_KEPT if deal.start is None else 1, 0
        for place in places:
            while passed <= place:
                kept[passed] = next(chunks)
                kept.pop(passed - most_kept, None)
                passed += 1
            if place in kept:
                epoch, chunk = kept.pop(place)
                yield from ((epoch, row) for row in self._origin.prepare(chunk))


def _shuffled(rows: Iterator[Any], size: int, generator: random.Random) -> Iterator[Any]:
    """It takes a row for each that it gives, so a member draws its places at an even pace."""
    buffer = list(itertools.islice(rows, size))
    for row in rows:
        index = generator.randrange(size)
        yield buffer[index]
        buffer[index] = row
    generator.shuffle(buffer)
    yield from buffer
