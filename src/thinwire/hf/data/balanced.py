"""Deals a step's batches by the counts of an `AccumulationBalancer`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import SequentialSampler
from transformers import TrainerState

from thinwire.elastic import ElasticGroup
from thinwire.elastic.dealing.dealer import Dealer, Portion
from thinwire.errors import InputError
from thinwire.hf.checkpoints.loading import CheckpointLoader
from thinwire.hf.data.fixed_progress import FixedProgress, recording_sampler
from thinwire.hf.data.streams import own_share
from thinwire.train.balance import AccumulationBalancer


class BalancedDealer(Dealer):
    """For an elastic group. A member that the last step did not have takes its usual batches."""

    def __init__(
        self, group: ElasticGroup, name: str, portion: Portion, balancer: AccumulationBalancer
    ) -> None:
        self._balancer = balancer
        super().__init__(group, name, portion)

    @property
    def portions(self) -> list[Portion]:
        counts = self._balancer.counts
        pairs = itertools.zip_longest(super().portions, self._group.numbers)
        return [Portion(size, counts.get(number, usual), is_own) for (size, usual, is_own), number in pairs]


class BalancedProgress(FixedProgress):
    """For a fixed group. A step has the rows that it has without balancing, so its checkpoints do too."""

    def __init__(self, trainer: Any, loader: Any, checkpoints: CheckpointLoader) -> None:
        sampler = recording_sampler(loader)
        # Other samplers draw from generators that workers with unequal passes would advance unequally.
        if sampler is None or not isinstance(sampler.sampler, SeedableRandomSampler | SequentialSampler):
            raise InputError(
                "in a fixed group, balance needs the Trainer's own loader and seeded sampler, with "
                "train_sampling_strategy random or sequential, and data that is not streamed. An elastic run "
                "can balance a stream"
            )
        if not len(loader):
            raise InputError("the training data does not fill one batch for each worker")
        super().__init__(trainer, loader, checkpoints, sampler)
        self._usual = self._args.gradient_accumulation_steps

    def count(self, batches: int) -> None:
        super().count(min(self._usual, self._batches_left))

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        state.epoch = self.epoch + self.rows / (self.length or 1)

    def _options_of_pass(self, *, is_first: bool) -> dict[str, Any]:
        workers, batches = self._args.world_size, list[list[Any]]()
        for shared in self._shared_batches():
            batches += (own_share(shared, rank, workers) for rank in range(workers))
        size, balancer = workers * self._usual, self._trainer.balancer
        steps = [batches[first : first + size] for first in range(0, len(batches), size)]

        def counts() -> list[int]:
            return [balancer.counts.get(rank, self._usual) for rank in range(workers)]

        loader = _StepLoader(steps, counts, self._args.process_index, self._load)
        return self._start_of_pass(is_first=is_first) | {"train_dataloader": loader}


class _StepLoader:
    """One pass. In each step the workers take batches in turn, until all have their `counts`."""

    def __init__(
        self,
        steps: Sequence[Sequence[Any]],
        counts: Callable[[], list[int]],
        rank: int,
        load: Callable[[list[Any]], Any],
    ) -> None:
        self._steps, self._counts, self._rank, self._load = steps, counts, rank, load
        self._step, self._loaded_for = 0, list[int]()
        self._batches: Iterator[Any] = iter(())

    @property
    def has_ended(self) -> bool:
        return self._step >= len(self._steps)

    @property
    def passes(self) -> int:
        return len(self._own(self._steps[self._step], self._counts()))

    def __iter__(self) -> Self:
        """Comes before each step. What was loaded ahead for other counts is thrown away."""
        if (counts := self._counts()) != self._loaded_for:
            own = [batch for step in self._steps[self._step :] for batch in self._own(step, counts)]
            self._batches, self._loaded_for = iter(self._load(own)), counts
        self._step += 1
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def _own(self, step: Sequence[Any], counts: list[int]) -> list[Any]:
        """An epoch's last step may end before the turns do."""
        turns = (rank for turn in range(max(counts)) for rank, count in enumerate(counts) if turn < count)
        return [batch for batch, rank in zip(step, turns, strict=False) if rank == self._rank]
