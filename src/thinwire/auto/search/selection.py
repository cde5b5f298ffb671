"""The automatic choice: measure, rank by the cost model, dry-run the best few."""

import copy
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import nn

from thinwire._utils.console import quantity
from thinwire.auto.apply.resolve import resolve
from thinwire.auto.cost.cluster import measure_cluster
from thinwire.auto.cost.model import Prediction, predict
from thinwire.auto.search.candidates import (
    Ranked,
    SearchSpace,
    advice,
    candidates,
    label,
    ranked,
    with_offload,
)
from thinwire.auto.search.dry_run import FEWEST_STEPS, OUT_OF_TIME, DryRunResult, dry_run
from thinwire.auto.search.profile import profile
from thinwire.auto.search.sandbox import sandbox
from thinwire.auto.settings import INEXACT, STAGES
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import Task
from thinwire.comm import Group
from thinwire.errors import warn

BEST_FEW = 4
HOPELESS = 1.6  # times the best measured step, or the memory limit: a prediction is seldom so far off
CLEAR_GAIN = 1.03  # timing is noisy, so less than this does not unseat a plainer or an earlier candidate
LONGEST_TIMING, LONGEST_PROFILE = 2.0, 2.0  # seconds
_DIVIDING = (*STAGES, "tensor_parallel", "parallel_mode")


class Search:
    """Every rank runs it. Each decision follows from figures that all ranks share, so all decide alike."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        world: Group,
        space: SearchSpace,
        *,
        time_limit: float,
        memory_limit: float | None,
        say: Callable[[str], None],
    ) -> None:
        self._deadline = time.monotonic() + 0.95 * time_limit
        self._model, self._task, self._world = model, task, world
        self._space, self._say = space, say
        self._tried: list[tuple[Strategy, DryRunResult]] = []
        self._cluster = measure_cluster(world, task.device, memory_limit, time_limit / 4)
        say(f"measured {self._cluster}")
        self._profile = profile(model, self._task, world, space, min(LONGEST_PROFILE, time_limit / 20))

    def run(self) -> tuple[bool, Strategy]:
        """Returns whether it found a strategy, and that one or else the one that needs least memory."""
        space = replace(self._space, forced={**self._profile.extras, **self._space.forced})
        wanted = list(candidates(space, self._profile.workload, self._world.size))
        self._try_best_of(queue := self._ranked(wanted))
        may_offload = self._cluster.host_memory and "offload" not in (*space.forced, *space.excluded)
        if may_offload and self._best() is None:  # the last resort, since the host's step is slow
            offloading = self._ranked(with_offload(wanted))
            self._try_best_of(offloading)
            queue += offloading
        for name in self._profile.extras:
            if (best := self._best()) is not None:
                plainer = self._resolved(best.without([name]))
                plainer.dropped = best.dropped
                self._try(plainer)
        if (best := self._best()) is not None:
            return True, self._explained(best)
        failed = [strategy for strategy, outcome in self._tried if outcome.failure != OUT_OF_TIME]
        for strategy, cost in queue:
            if strategy not in failed and cost.memory <= self._cluster.memory and self._fits_host(cost):
                why = self._profile.obstacle or "time_limit left no time for one"
                warn(f"the strategy was chosen by prediction alone, with no dry run: {why}")
                return True, self._explained(strategy)
        smallest = self._explained(min(queue, key=lambda entry: entry[1].memory)[0])
        smallest.notes.insert(0, f"No strategy ran within {self._limit}. This one needs the least memory.")
        return False, smallest

    def _try_best_of(self, queue: Ranked) -> None:
        for strategy, cost in [] if self._profile.obstacle else queue:
            if self._is_worth_trying(strategy, cost):
                self._try(strategy)

    def _ranked(self, wanted: Iterable[Strategy]) -> Ranked:
        found, refusal = [], None
        with sandbox(self._task.device):
            for strategy in wanted:
                try:
                    found.append(self._resolved(strategy))
                except ValueError as error:
                    refusal = refusal or error
        if not found:
            methods = ", ".join(self._space.forced)
            raise refusal or ValueError(f"no division of {self._world.size} ranks suits all of {methods}")
        return ranked(found, self._profile.workload, self._cluster)

    def _fits_host(self, cost: Prediction) -> bool:
        """No dry run may find that out, since the system ends a process that takes too much."""
        return cost.offloaded <= self._cluster.host_memory

    def _predict(self, strategy: Strategy) -> Prediction:
        return predict(strategy, self._profile.workload, self._cluster)

    @property
    def _limit(self) -> str:
        return f"{quantity(self._cluster.memory, 'B')} a worker"

    def _resolved(self, strategy: Strategy) -> Strategy:
        return resolve(strategy, self._model, self._task, self._world.size)

    def _is_worth_trying(self, strategy: Strategy, cost: Prediction) -> bool:
        ran = [(tried, outcome.seconds) for tried, outcome in self._tried if not outcome.failure]
        if len(ran) >= BEST_FEW or cost.memory > HOPELESS * self._cluster.memory or not self._fits_host(cost):
            return False
        # Recomputing only ever saves memory.
        return all(cost.seconds <= HOPELESS * s and one != strategy.without(["checkpoint"]) for one, s in ran)

    def _try(self, strategy: Strategy) -> None:
        left = min(self._world.share("the time", self._deadline - time.monotonic()))
        if left > (FEWEST_STEPS + 1) * self._predict(strategy).seconds:
            limits = {"memory": self._cluster.memory, "timed": min(LONGEST_TIMING, left / 8), "limit": left}
            outcome = dry_run(strategy, self._model, self._task, self._world, **limits)
            self._tried.append((strategy, outcome))
            self._say(f"tried {label(strategy)}: {outcome}")

    def _best(self) -> Strategy | None:
        best, seconds = None, float("inf")
        for strategy, outcome in self._tried:
            is_plainer = best is not None and all(method in list(best) for method in strategy)
            if outcome.seconds < (seconds * CLEAR_GAIN if is_plainer else seconds / CLEAR_GAIN):
                best, seconds = strategy, outcome.seconds
        return best

    def _explained(self, chosen: Strategy) -> Strategy:
        strategy, cost = copy.deepcopy(chosen), self._predict(chosen)
        for name, _ in strategy:
            strategy.reasons[name] = "asked for" if name in self._space.forced else self._reason(chosen, name)
        offloaded, host = quantity(cost.offloaded, "B"), quantity(self._cluster.host_memory, "B")
        strategy.notes = [
            f"Measured: {self._cluster}.",
            *self._profile.notes,
            f"Predicted: {quantity(cost.seconds, 's')} and {quantity(cost.sent_bytes, 'B')} sent a step, "
            f"{quantity(cost.memory, 'B')} of {self._limit}.",
            *([f"Offloaded: {offloaded} of {host} of host memory a worker."] if cost.offloaded else []),
            *(f"Dry run of {label(tried)}: {outcome}." for tried, outcome in self._tried),
            *advice(chosen, self._space, self._profile.workload, self._cluster),
        ]
        return strategy

    def _reason(self, chosen: Strategy, name: str) -> str:
        ran = [(strategy, outcome.seconds) for strategy, outcome in self._tried if not outcome.failure]
        if name == "parallel_mode":
            return "the fastest that fits, " + ("in dry runs" if ran else "by prediction")
        if name == "offload":
            return f"nothing {'ran' if ran else 'is predicted to fit'} within {self._limit} without it"
        if others := [seconds for strategy, seconds in ran if name not in strategy]:
            own = next(seconds for strategy, seconds in ran if strategy == chosen)
            return f"measured {min(others) / own:.2f}x as fast as the best without it"
        other = chosen.without(_DIVIDING if name in _DIVIDING else [name])
        if name in _DIVIDING:
            other.put("parallel_mode", {"dims": [["data", self._world.size]]})
        ours, theirs = self._predict(chosen), self._predict(other)
        if theirs.seconds > ours.seconds and (name in INEXACT or theirs.memory <= self._cluster.memory):
            return f"predicted {theirs.seconds / ours.seconds:.1f}x as fast as without it"
        if theirs.memory > ours.memory:
            return f"without it, memory is predicted at {quantity(theirs.memory, 'B')} of {self._limit}"
        return "it seldom slows a step, and no dry run without it succeeded"
