"""The strategies that a search may choose from, and advice on those that it may not."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from thinwire.auto.cost.cluster import Cluster
from thinwire.auto.cost.model import Prediction, predict
from thinwire.auto.cost.workload import Workload
from thinwire.auto.settings import INEXACT, STAGES, Config, method_name, read_methods, require_compatible
from thinwire.auto.strategy import RankGrid, Strategy

WORTH_ADVISING = 1.5  # times faster
Ranked = list[tuple[Strategy, Prediction]]


@dataclass(frozen=True)
class SearchSpace:
    """`forced` methods are in every candidate, and `allowed` ones may stand in for averaged gradients."""

    forced: Mapping[str, Config]
    allowed: Mapping[str, Config]
    excluded: Collection[str]

    @classmethod
    def read(cls, included: Iterable[Any], excluded: Iterable[Any], start: Strategy) -> Self:
        """`start` is kept, but for its division of the ranks."""
        wanted = read_methods(included)
        unwanted = sorted(map(method_name, [excluded] if isinstance(excluded, str) else excluded))
        if "parallel_mode" in unwanted:
            raise ValueError("parallel_mode cannot be excluded, since all ranks train one model")
        allowed = {name: wanted.pop(name) for name in INEXACT if name in wanted}
        forced = {**{name: config for name, config in start if name != "parallel_mode"}, **wanted}
        if both := set(unwanted).intersection([*forced, *allowed]):
            raise ValueError(f"{min(both)} is both included and excluded")
        require_compatible(forced)
        return cls(forced, {} if forced.keys() & INEXACT else allowed, unwanted)

    def choices(self, rivals: Collection[str]) -> list[str | None]:
        """None is for none of them."""
        forced: list[str | None] = [name for name in rivals if name in self.forced]
        return forced or [None, *(name for name in rivals if name not in self.excluded)]


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def candidates(space: SearchSpace, workload: Workload, workers: int) -> Iterator[Strategy]:
    """Plainer ones first, so that they win a tie."""
    forced = space.forced
    if workers == 1:
        layouts = [RankGrid()]
    elif "dims" in forced.get("parallel_mode", {}):
        layouts = [Strategy([("parallel_mode", forced["parallel_mode"])]).layout]
    else:
        tensors = [1] * ("tensor_parallel" not in forced) + list(workload.splits)
        layouts = [RankGrid(workers // t // z, z, t) for t in tensors for z in divisors(workers // t)]
    recomputing = space.choices(["checkpoint"] if workload.blocks or "checkpoint" in forced else [])
    for layout, checkpoint, stage in itertools.product(layouts, recomputing, space.choices(STAGES)):
        if (stage is None) != (layout.zero == 1) and not (workers == 1 and stage in forced):
            continue
        methods = {**{name: {} for name in (stage, checkpoint) if name}, **forced}
        if workers > 1:
            methods["parallel_mode"] = {"dims": layout.dims()}
        if layout.tensor > 1:
            methods.setdefault("tensor_parallel", {})
        if layout.data > 1 or workers == 1 or not forced.keys() & INEXACT:
            yield Strategy(methods.items())
        if layout.data > 1:
            yield from (Strategy([*methods.items(), inexact]) for inexact in space.allowed.items())


def with_offload(strategies: Iterable[Strategy]) -> Iterator[Strategy]:
    return (Strategy([*strategy, "offload"]) for strategy in strategies)


def ranked(strategies: Iterable[Strategy], workload: Workload, cluster: Cluster) -> Ranked:
    """Those that are predicted to fit, fastest first, and then the others, smallest first."""

    def order(entry: tuple[Strategy, Prediction]) -> tuple[float, float]:
        return max(entry[1].memory, cluster.memory), entry[1].seconds

    return sorted(((strategy, predict(strategy, workload, cluster)) for strategy in strategies), key=order)


def advice(chosen: Strategy, space: SearchSpace, workload: Workload, cluster: Cluster) -> Iterator[str]:
    """Tells of the methods that change the mathematics, if they would be much faster than `chosen`."""
    if cluster.workers == 1 or chosen.one_of(INEXACT):
        return
    for name in INEXACT:
        if name in space.allowed or name in space.excluded:
            continue
        wider = SearchSpace(space.forced, read_methods([name]), space.excluded)
        theirs = (one for one in candidates(wider, workload, cluster.workers) if name in one)
        for _, best in ranked(theirs, workload, cluster)[:1]:
            gain = predict(chosen, workload, cluster).seconds / max(best.seconds, 1e-9)
            if gain >= WORTH_ADVISING and best.memory <= cluster.memory:
                yield (
                    f"Predicted: with {name}, steps would be {gain:.1f}x faster on this link. It changes the "
                    f'mathematics, so it is a candidate only with included=["{name}"].'
                )


def label(strategy: Strategy) -> str:
    """Such as "zero 4 x data 2, fsdp, vote"."""
    dims = " x ".join(f"{name} {size}" for name, size in strategy.layout.dims())
    names = [name for name, _ in strategy if name not in ("parallel_mode", "tensor_parallel")]
    return ", ".join(filter(None, [dims, *names])) or "plain"
