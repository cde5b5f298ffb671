"""Training batches for whoever is a member, by `ElasticSampler`'s rule.

That class counts a batch when its indices are drawn, and a loader that prefetches draws them early. Here a
batch counts when the Trainer takes it, and what was prefetched for other members or places is thrown away.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainingArguments

from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError, warn
from thinwire.hf.position import Position, elastic_order, seen_first
from thinwire.hf.streams import Reading, loader_options, read_pass


class Dealer:
    """An endless iterator. At each draw, the members take the next batches in the order of their ranks.

    Attributes:
        position: the examples dealt so far, to all workers. In a stream it counts from the pass of `start`.
        start: where the run was resumed, which decides the order of that pass.
        length: of one epoch, or None for a stream.
    """

    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any], args: TrainingArguments, group: ElasticGroup
    ) -> None:
        self.dataset, self._collate, self._args, self._group = dataset, collate, args, group
        self.batch_size, self.position = args.train_batch_size, 0
        self.length = None if isinstance(dataset, IterableDataset) else len(dataset)
        self.start = Position()
        if self.length == 0:
            raise InputError("the training data is empty")
        if self.length is None and args.max_steps <= 0:
            raise InputError("with an ElasticGroup, an iterable data set needs max_steps")
        if self.length is None and args.dataloader_num_workers:
            warn("dataloader_num_workers has no effect on a training stream: each worker reads it in order")
        self.close()

    def close(self) -> None:
        """Lets go of the loader's processes and of the stream. The next draw opens them again."""
        self._source: Iterator[Any] = iter(())
        self._foreseen: tuple[int, int] | None = None  # the start and the stride of the loader's next batch
        self._rows_read: int | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        start, stride = self.position + self._group.rank * self.batch_size, self._group.size * self.batch_size
        batch = self._read(start) if self.length is None else self._load(start, stride)
        self.position += stride
        return batch

    def _load(self, start: int, stride: int) -> Any:
        if self._foreseen != (start, stride):
            batches, options = self._indices(start, stride), loader_options(self._args, start)
            self._source = iter(
                DataLoader(self.dataset, batch_sampler=batches, collate_fn=self._collate, **options)
            )
        self._foreseen = (start + stride, stride)
        return next(self._source)

    def order(self, epoch: int) -> np.ndarray:
        assert self.length is not None
        seen = self.start.seen if epoch == self.start.epoch else None
        return np.asarray(seen_first(elastic_order(self._args, epoch, self.length), seen))

    def _indices(self, start: int, stride: int) -> Iterator[list[int]]:
        length, size, order = self.length, self.batch_size, functools.lru_cache(maxsize=2)(self.order)
        assert length is not None

        def example(place: int) -> int:
            epoch, offset = divmod(place, length)
            return int(order(epoch)[offset])

        return (list(map(example, range(first, first + size))) for first in itertools.count(start, stride))

    def _read(self, start: int) -> Any:
        """Every worker reads the whole stream, and passes over the others' rows."""
        if self._rows_read is None or start < self._rows_read:
            self._source, self._rows_read = self._repeated(), 0
        others = start - self._rows_read
        self._rows_read = start + self.batch_size
        return self._collate(list(itertools.islice(self._source, others, others + self.batch_size)))

    def _repeated(self) -> Iterator[Any]:
        for epoch in itertools.count(self.start.epoch):
            reading = Reading(*self.start.reading) if epoch == self.start.epoch else Reading()
            is_empty = True
            for row in read_pass(self.dataset, epoch, reading, self._args):
                is_empty = False
                yield row
            if is_empty:
                raise InputError(f"the training stream gave no rows on pass {epoch + 1}")
