"""Deals one stream of examples to whoever is a member."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from thinwire.elastic.dealing.dealer import Dealer, Portion
from thinwire.elastic.group import ElasticGroup
from thinwire.errors import InputError

_SPARE_STEPS = 1000


def epoch_order(length: int, seed: int, epoch: int) -> np.ndarray:
    """The shuffled indices of one epoch."""
    return np.random.default_rng([seed % 2**64, epoch]).permutation(length)


def indices_at(places: Iterable[int], length: int, order: Callable[[int], Any]) -> list[int]:
    """The indices at these places of the endless stream. `order` gives those of each epoch."""
    return [int(order(place // length)[place % length]) for place in places]


class ElasticSampler(Sampler[list[int]]):
    """A `batch_sampler` for a whole run, which divides the data again whenever the members change.

    All workers follow one shuffled stream of the examples, epoch after epoch, and no place in it is handed
    out twice. A worker that joins gets the position with the rest of the state. The batches that a lost
    worker had drawn are not trained on. If the DataLoader has `num_workers`, those include the ones that it
    had prefetched, and a new worker's first few batches are repeats.

    Workers that step together take the next batches in the order of their ranks, and the loop ends after
    `len(sampler)` draws. That is what `epochs` passes take with the workers that begin the run. It stays the
    same when workers come and go, so a scheduler that is given it ends with the loop. Fewer workers then
    cover less data. To end on the data instead, leave `epochs` out, and stop when `epoch` is high enough.

    Under `bits="auto"`, each member draws at its own speed, and the loop ends on all when the run has trained
    on `epochs` passes. With one draw for each step, `optimizer.steps` is then `len(sampler)`.

    To resume, put `state_dict()` in a checkpoint's `extra`, and load it before you ask for `len(sampler)`.

    Args:
        dataset: anything with a length.
        batch_size: of this worker. It may differ between machines, so the first draw or `len()` waits until
            the other members have made their samplers.
        group: the optimizer's group.
        epochs: sets the length of the run. None never ends.
        shuffle: gives each epoch an order of its own.
        seed: of those orders.

    Attributes:
        position: the examples handed out so far, to all workers. Under `bits="auto"` it is an estimate.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        group: ElasticGroup,
        *,
        epochs: float | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if not isinstance(group, ElasticGroup):
            raise TypeError(f"group must be an ElasticGroup, not a {type(group).__name__}")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number from 1 up, not {batch_size!r}")
        if epochs is not None and not epochs > 0:
            raise ValueError(f"epochs must be above 0, or None for no end, not {epochs!r}")
        if not len(dataset):
            raise ValueError("the data set is empty")
        self._length, self._group = len(dataset), group
        self.batch_size, self.epochs, self.position = batch_size, epochs, 0
        self._draws = self._steps_seen = self._drawn_since = 0
        self._first_step: int | None = None  # the optimizer's, at the first draw
        self._bookmark: dict[str, Any] | None = None
        shuffled = functools.lru_cache(maxsize=2)(functools.partial(epoch_order, self._length, seed))
        self._order = shuffled if shuffle else lambda epoch: range(self._length)
        name = group.track_numbered("sampler", self)
        self._dealer = Dealer(group, name, Portion(batch_size))
        group.work.batch_size = group.work.batch_size or batch_size
        settings = {"the length": self._length, "epochs": epochs, "shuffle": shuffle, "seed": seed}
        group.require({f"{key} of the {name}": value for key, value in settings.items()})

    @property
    def epoch(self) -> float:
        return self.position / self._length

    def __len__(self) -> int:
        if self.epochs is None:
            raise TypeError("an ElasticSampler without epochs never ends, and so has no len()")
        return self._steps_of(self._dealer.planned)

    def __iter__(self) -> Iterator[list[int]]:
        """Goes on from `position`. A worker that is not a member draws until it has joined."""
        work = self._group.work
        while places := self._in_turn() if (counter := work.counter()) is None else self._from_lane(counter):
            work.drawn, work.batch_size, counter = work.drawn + self.batch_size, self.batch_size, None
            yield indices_at(places, self._length, self._order)

    def state_dict(self) -> dict[str, Any]:
        state = {"draws": self._draws, "planned_batch": self._dealer.planned, "first_step": self._first_step}
        if self._dealer.has_begun:
            self._bookmark = self._dealer.bookmark
        position = self.position if self._bookmark is None else self._bookmark["beyond_all"]
        return {**state, "position": position, "bookmark": self._bookmark}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        dealer, self.position, self._bookmark = self._dealer, int(state["position"]), state.get("bookmark")
        if planned := state.get("planned_batch") or state.get("planned_size", 0) * self.batch_size:
            dealer.planned = int(planned)
        # Stored states may hold the position alone. What is left of the epochs then sets the draws.
        self._draws = int(state["draws"] if "draws" in state else self.position // dealer.planned)
        self._first_step = state.get("first_step", 0)
        dealer.join(self._bookmark if dealer.is_joining else None)

    def _steps_of(self, samples: int) -> int:
        assert self.epochs is not None
        return math.ceil(round(self.epochs * self._length, 6) / samples)  # 0.07 * 100 is a little above 7

    def _in_turn(self) -> Iterable[int] | None:
        is_over = self.epochs is not None and self._draws >= self._steps_of(self._dealer.planned)
        if is_over and self._group.is_member:
            return None
        self._dealer.end()
        [offset], length = self._dealer.turns
        start, self.position, self._draws = self.position + offset, self.position + length, self._draws + 1
        self._bookmark, self._first_step = None, self._first_step or 0
        return range(start, start + self.batch_size)

    def _from_lane(self, optimizer: Any) -> Iterable[int] | None:
        dealer, group = self._dealer, self._group
        if group.is_member and not dealer.has_begun:
            _ = dealer.planned  # while the members are still those that began
            first = optimizer.steps if self._first_step is None else self._first_step
            self._first_step = max(group.share("the sampler's start", first))  # it may be made in mid-run
            dealer.begin(self.position, self._bookmark)
        if group.is_member and (in_a_step := optimizer.global_batch_size):
            first = self._first_step or 0
            self.position = (optimizer.steps - first) * in_a_step
            self._draws = self.position // dealer.planned
            if self.epochs is not None:
                group.work.last_step = last = first + self._steps_of(in_a_step)
                if optimizer.reached(last):
                    return None
                self._require_steps(optimizer.steps, self.epochs * self._length + _SPARE_STEPS * in_a_step)
        # The step in which a worker joins makes no use of its batch.
        return dealer.draw() or range(self.position, self.position + self.batch_size)

    def _require_steps(self, steps: int, most_examples: float) -> None:
        """A loop that takes none, as for a validation, would never end."""
        self._drawn_since = self._drawn_since + self.batch_size if steps == self._steps_seen else 0
        self._steps_seen = steps
        if self._drawn_since > most_examples:
            self._group.work.last_step = None
            raise InputError(
                'under bits="auto" an ElasticSampler ends by the optimizer\'s steps, and none are taken: '
                "use it only for training"
            )
