"""Training batches for whoever is a member of an elastic group, by `ElasticSampler`'s rule.

That class counts a batch when its indices are drawn, and a loader that prefetches draws them early. Here a
batch counts when the Trainer takes it, and what was prefetched for other members or places is thrown away.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainingArguments

from thinwire._utils.hashing import hash_json
from thinwire.elastic import ElasticGroup
from thinwire.elastic.dealing.dealer import Dealer, Turns
from thinwire.elastic.sampler import indices_at
from thinwire.errors import InputError, warn
from thinwire.hf.data.position import Position, Reading, elastic_order, seen_first
from thinwire.hf.data.reading import loader_options, read_pass
from thinwire.hf.data.stream_parts import Deal, parts_of
from thinwire.hf.data.streams import ROWS_COMPARED, summary_of

_ROWS_KEPT = 4096  # of a stream, that were another member's when they were read, and may yet be given to us


class ElasticLoader:
    """An endless iterator. The members take turns, or each draws from its own lane.

    Attributes:
        start: where the run was resumed, which decides the order of that pass.
        rows: taken by all workers since the run began. In a stream they count from the pass of `start`.
        length: of one epoch, or None for a stream.
        dealer: of the run in progress.
        draws_from_lane: then `rows` moves only at a checkpoint, and places count from the pass of `start`.
        deal: of a stream's parts. Those are then the places of a lane, even if the members step together.
    """

    dealer: Dealer | None = None
    deal: Deal | None = None
    draws_from_lane = has_ended = False

    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any], args: TrainingArguments, group: ElasticGroup
    ) -> None:
        self.dataset, self._collate, self._args, self._group = dataset, collate, args, group
        self.batch_size, self.start, self.rows = args.train_batch_size, Position(), 0
        self.length = None if isinstance(dataset, IterableDataset) else len(dataset)
        if self.length == 0:
            raise InputError("the training data is empty")
        if self.length is None and args.max_steps <= 0:
            raise InputError("with an ElasticGroup, an iterable data set needs max_steps")
        if self.length is None and args.dataloader_num_workers:
            warn("dataloader_num_workers has no effect on a training stream: each worker reads it in order")
        self.close()

    def close(self) -> None:
        """Lets go of the loader's processes and of the stream. The next draw opens them again."""
        self._batches: Iterator[Any] = iter(())
        self._expected: Any = ()  # what must hold for the next of them to be right
        self._turn = 0  # the batches that this step has taken
        self._stream: Iterator[tuple[int, Any]] | None = None
        self._rows_read, self._passed = 0, dict[int, Any]()

    def fingerprint(self) -> int:
        """Of the length and the first rows."""
        rows = self._repeated() if self.length is None else map(self.dataset.__getitem__, range(self.length))
        return hash_json([self.length, [summary_of(row)[0] for row in itertools.islice(rows, ROWS_COMPARED)]])

    def tell(self) -> Position:
        """The rows count from the pass of `start`, and may reach into later ones."""
        return replace(self.start, rows=self.rows - self.start.epoch * (self.length or 0))

    def seek(self, position: Position) -> None:
        old, new = ([each.epoch, each.seen, *each.reading] for each in (self.start, position))
        if new != old:
            self.close()  # what it has read ahead was in another order
        self.start, self.rows = position, position.epoch * (self.length or 0) + position.rows

    def skip_to(self, place: int) -> None:
        self.seek(replace(self.start, rows=place))

    def order(self, epoch: int) -> np.ndarray:
        assert self.length is not None
        seen = self.start.seen if epoch == self.start.epoch else None
        return np.asarray(seen_first(elastic_order(self._args, epoch, self.length), seen))

    @property
    def passes(self) -> int:
        """The batches in this worker's next step."""
        assert self.dealer is not None
        if self.draws_from_lane:
            return self.dealer.portion.batches
        return self.dealer.portions[self._group.data_place[0]].batches

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        group, dealer = self._group, self.dealer
        number = group.numbers[group.rank] if group.is_member else None
        if dealer is not None and dealer.portion.has_own_data:
            self._take_turn()  # so that it knows the run's place, for joiners and checkpoints
            if self._expected == ():
                self._batches, self._expected = self._own_batches(), None
        elif dealer is not None and (self.draws_from_lane or self.deal):
            self._take_turn()
            if self._expected != number:
                self._batches, self._expected = self._lane_batches(dealer), number
        elif turns := self._take_turn():
            first = self.rows - turns.length
            if self._expected != (first, turns):
                starts = (
                    row + offset for row in itertools.count(first, turns.length) for offset in turns.offsets
                )
                self._batches = self._open((range(s, s + self.batch_size) for s in starts), self.order)
            self._expected = self.rows, turns
        return next(self._batches)

    def _take_turn(self) -> Turns | None:
        """A step's first batch counts the rows of all, and gets the turns of that step."""
        if self.dealer is None:  # somebody looks at the batches, outside a run
            rank, size = self._group.data_place
            self.rows += size * self.batch_size
            return Turns([rank * self.batch_size], size * self.batch_size)
        turn, self._turn = self._turn, (self._turn + 1) % self.passes
        if turn or self.draws_from_lane:
            return None
        self.rows += (turns := self.dealer.turns).length
        return turns

    def _lane_batches(self, dealer: Dealer) -> Iterator[Any]:
        """All workers of a machine get the same parts, and must take their rows at the same pace."""
        if self.deal is None:
            return self._open(self._lane(dealer), self.order)
        drawn = (dealer.draw_for_replica() for _ in itertools.count())
        # The step in which a worker joins makes no use of its batches.
        places = (guess if place is None else place for guess, place in enumerate(drawn))
        rows = parts_of(self.dataset, self._args).read(self.dataset, self.deal, places)
        machine = self._group.machine
        batches = (list(itertools.islice(rows, machine.size * self.batch_size)) for _ in itertools.count())
        return (self._collate(batch[machine.rank :: machine.size]) for batch in batches)

    def _lane(self, dealer: Dealer) -> Iterator[Sequence[int]]:
        first, places = self.start.epoch * (self.length or 0), list(range(self.batch_size))
        while True:
            places = dealer.draw() or places  # the step in which a worker joins makes no use of its batches
            yield [first + place for place in places]

    def _own_batches(self) -> Iterator[Any]:
        """No checkpoint has the place in them, so each start has an order of its own."""
        machine, size = self._group.machine, self.batch_size
        first = hash_json([self._group.address, self.rows]) % 2**31 * (self.length or 0)
        starts = itertools.count(first + machine.rank * size, machine.size * size)
        order = functools.partial(elastic_order, self._args, length=self.length or 0)
        return self._open((range(start, start + size) for start in starts), order)

    def _open(self, batches: Iterator[Sequence[int]], order: Callable[[int], Any]) -> Iterator[Any]:
        if (length := self.length) is None:
            return (self._collate(list(map(self._read, places))) for places in batches)
        order = functools.lru_cache(maxsize=2)(order)
        indices = (indices_at(places, length, order) for places in batches)
        options = loader_options(self._args, self.rows)
        return iter(DataLoader(self.dataset, batch_sampler=indices, collate_fn=self._collate, **options))

    def _read(self, place: int) -> Any:
        """Every worker reads the whole stream, and passes over the others' rows."""
        if place < self._rows_read and self._passed:
            if place not in self._passed and self._group.is_member:
                warn("this worker no longer has the rows that a slower one gave it, so others are repeated")
            return self._passed.pop(place if place in self._passed else next(iter(self._passed)))
        if self._stream is None or place < self._rows_read:
            self._stream = enumerate(self._repeated())
        while (found := next(self._stream))[0] < place:
            if self.draws_from_lane and found[0] >= place - _ROWS_KEPT:
                self._passed[found[0]] = found[1]
        for old in list(itertools.islice(self._passed, max(len(self._passed) - _ROWS_KEPT, 0))):
            del self._passed[old]
        self._rows_read = place + 1
        return found[1]

    def _repeated(self) -> Iterator[Any]:
        for epoch in itertools.count(self.start.epoch):
            reading = Reading(*self.start.reading) if epoch == self.start.epoch else Reading()
            is_empty = True
            for row in read_pass(self.dataset, epoch, reading, self._args):
                is_empty = False
                yield row
            if is_empty:
                raise InputError(f"the training stream gave no rows on pass {epoch + 1}")
