"""A stream that is dealt in parts, such as its files, so that each worker reads only its own.

The parts of all passes are numbered by their *places*. An elastic group's members draw those from their
lanes. In a fixed group they form `Strands`.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import datasets
from torch.utils.data import IterableDataset
from transformers import TrainingArguments

from thinwire.errors import InputError, warn
from thinwire.hf.data.position import Reading, elastic_order
from thinwire.hf.data.reading import read_pass

logger = logging.getLogger(__name__)

PARTS_ATTRIBUTE = "thinwire_parts"  # of a stream that brings its own `Parts`
_TOPIC = "the parts of a stream"
_LEAST_IF_ELASTIC = 64  # a lost member or a resume leaves a few unread until the next pass
_LEAST_FOR_A_READER = 4  # one may begin the next pass while the others are in their last part
_MIXED, _TENS = 10, "tens of "  # `shuffle` mixes the rows of so many shards, so a part must have them


@dataclass(frozen=True)
class Deal:
    """How a run deals its stream. It is JSON, as `vars` gives it.

    Attributes:
        unit: what a part is.
        workers: that began the deal.
        processes: of each one's loader, which read different parts.
        drawn: a place beyond all that were begun, as of the last checkpoint.
        start: the place and the row at which a fixed group's strands began. None in an elastic group.
    """

    unit: str
    workers: int
    processes: int = 1
    drawn: int = 0
    start: Sequence[int] | None = None


class WholeStreamError(Exception):
    """Says why a stream cannot be dealt in parts."""


class Parts(Protocol):
    def choose_unit(self, least: int) -> tuple[str, int | None]:
        """One that gives at least so many parts, and their number if it is known. Or `WholeStreamError`."""

    def read(self, stream: Any, deal: Deal, places: Iterator[int]) -> Iterator[Any]:
        """The stream's rows in these places."""


class Shards:
    """The parts of any `datasets.IterableDataset`."""

    def __init__(self, stream: Any, args: TrainingArguments) -> None:
        self._stream, self._args = stream, args

    def choose_unit(self, least: int) -> tuple[str, int | None]:
        if not isinstance(stream := self._stream, datasets.IterableDataset):
            raise WholeStreamError("it is not a datasets.IterableDataset, so it has no shards")
        if stream.info.builder_name == "generator":
            raise WholeStreamError("it comes from a generator, which might never end a shard")
        unit, count = shards, _ = _parts_in(stream, "shards")
        if count < least:
            with contextlib.suppress(NotImplementedError):
                unit, count = _parts_in(stream.reshard(), "row groups")
        if count < least:
            raise WholeStreamError(f"dealing it takes {least} {shards}, and it has {count}")
        return unit, count

    def read(self, stream: Any, deal: Deal, places: Iterator[int]) -> Iterator[Any]:
        stream = stream if deal.unit.endswith("shards") else stream.reshard()
        count = stream.num_shards // (_MIXED if deal.unit.startswith(_TENS) else 1)

        def rows_of(epoch: int, index: int) -> Iterator[Any]:
            return read_pass(stream.shard(count, index, contiguous=False), epoch, Reading(), self._args)

        rows = read_files(places, count, lambda epoch: elastic_order(self._args, epoch, count), rows_of)
        return (row for _, row in rows)


def _parts_in(stream: Any, unit: str) -> tuple[str, int]:
    next(iter(stream), None)  # only then does its state show how it was made
    state = str(stream.state_dict())
    if any(counter in state for counter in ("skipped'", "taken'", "repeat_index'")):
        raise WholeStreamError("after skip, take or repeat, its shards have other rows than the whole")
    mixes_shards = "previous_states'" in state
    return (_TENS + unit, stream.num_shards // _MIXED) if mixes_shards else (unit, stream.num_shards)


def parts_of(stream: Any, args: TrainingArguments) -> Parts:
    return getattr(stream, PARTS_ATTRIBUTE, None) or Shards(stream, args)


def read_files(
    places: Iterable[int],
    count: int,
    order: Callable[[int], Any],
    read: Callable[[int, int], Iterable[Any]],
) -> Iterator[tuple[int, Any]]:
    """Each row, and before it its pass. `order` takes a pass, and `read` a pass and a file's index."""
    empty_in_a_row, order = 0, functools.lru_cache(maxsize=2)(order)
    for place in places:
        epoch, offset = divmod(place, count)
        empty_in_a_row += 1
        for row in read(epoch, int(order(epoch)[offset])):
            empty_in_a_row = 0
            yield epoch, row
        if empty_in_a_row > 16 * count:  # several passes, since a reader gets only some files of each
            raise InputError("this worker's parts of the training stream gave no rows")


def choose_deal(
    stream: Any, args: TrainingArguments, group: Any, record: Mapping[str, Any] | None, *, is_elastic: bool
) -> Deal | None:
    """All members call it together. None means that each reads the whole stream.

    Args:
        record: of the checkpoint whose place in the data the run goes on from.
    """
    saved = Deal(**record["deal"]) if record and record.get("deal") else None
    parts = parts_of(stream, args)
    processes = max(args.dataloader_num_workers, 1) if isinstance(parts, Shards) and not is_elastic else 1
    unit, count, cause = saved.unit if saved else None, None, None
    try:
        if not is_elastic and "epoch" in (args.logging_strategy, args.eval_strategy, args.save_strategy):
            raise WholeStreamError("to log, evaluate or save by epoch, all must see where it ends")
        if saved:
            parts.choose_unit(1)  # the stream may since have been changed so that it cannot be dealt
        elif record is not None:
            raise WholeStreamError("the run that is resumed did so, and its place means nothing otherwise")
        elif is_elastic or group.size > 1:
            least = _LEAST_IF_ELASTIC if is_elastic else _LEAST_FOR_A_READER * group.size * processes
            unit, count = parts.choose_unit(least)
    except WholeStreamError as error:
        unit, cause = None, str(error)
    choices = group.share(_TOPIC, [unit, count, processes])
    if any(list(choice[:2]) != [unit, count] for choice in choices):
        unit, cause = None, cause or "the workers' streams differ in their parts"
    if unit is None:
        if saved:
            warn(f"the saved run dealt its stream in parts, so rows may now repeat or be lost: {cause}")
        elif is_elastic or group.size > 1:
            logger.warning("every worker reads the whole training stream: %s", cause)
        return None
    deal = saved or Deal(unit, len(choices), choices[0][2])
    if is_elastic or deal.start is not None:
        return replace(deal, start=None) if is_elastic else deal
    rows = record["position"]["rows"] if record else 0
    return Deal(unit, len(choices), choices[0][2], deal.drawn, [deal.drawn, rows])


class _Strand(IterableDataset[tuple[int, Any]]):
    """The rows of every n-th place. Each comes with a place beyond those that were begun for it."""

    def __init__(self, stream: Any, args: TrainingArguments, deal: Deal, first: int) -> None:
        self._stream, self._args, self._deal, self._first = stream, args, deal, first

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        deal, begun = self._deal, [self._first]

        def note(place: int) -> int:
            begun[0] = place
            return place

        places = map(note, itertools.count(self._first, deal.workers * deal.processes))
        for row in parts_of(self._stream, self._args).read(self._stream, deal, places):
            yield begun[0] + 1, row


class Strands:
    """A fixed group's rows. Each of n strands reads every n-th part, and they give a row in turn.

    That order depends on no batch size or number of workers, so any group can go on from a row's number. The
    group that began it has its own strands on each worker, and another one shares some between neighbours.

    Attributes:
        drawn: a place beyond all that this worker has begun.
    """

    def __init__(self, stream: Any, args: TrainingArguments, deal: Deal) -> None:
        assert deal.start is not None
        self._stream, self._args, self._deal, self.drawn = stream, args, deal, deal.drawn
        self._first_place, self._first_row = deal.start
        self._open: dict[int, Iterator[tuple[int, tuple[int, Any]]]] = {}

    def close(self) -> None:
        """Lets go of the files and of the loader's processes."""
        self._open.clear()

    def by_reader(self, numbers: Iterable[int]) -> list[int]:
        """Sorts the numbers of a batch's rows, so that each worker's share lies in few strands."""
        return sorted(numbers, key=lambda number: (number - self._first_row) % self._deal.workers)

    def row(self, number: int) -> Any:
        """Within a strand the numbers must rise."""
        index, strand = divmod(number - self._first_row, self._deal.workers * self._deal.processes)
        if strand not in self._open:
            source = _Strand(self._stream, self._args, self._deal, self._first_place + strand)
            reading = Reading(min(self._args.dataloader_num_workers, 1), self._args.train_batch_size)
            self._open[strand] = enumerate(read_pass(source, 0, reading, self._args))
        drawn, row = next(found for passed, found in self._open[strand] if passed == index)
        self.drawn = max(self.drawn, drawn)
        return row
