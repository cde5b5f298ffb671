"""Evaluation in an elastic group: each worker takes a part of the rows, and any of them may be lost."""

import functools
import itertools
import logging
import math
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, Subset
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_concat
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from thinwire._utils.hashing import hash_json
from thinwire.comm import Group
from thinwire.comm.serialization import hand_over
from thinwire.hf.data.reading import loader_options
from thinwire.hf.private_api import overriding, trl_metrics

logger = logging.getLogger(__name__)

_TOPIC = "Trainer's evaluation"
_LEAST_TIMED_SECONDS = 1.0
# Predictions travel if they are small, or if even a slow link carries them sooner than they are computed.
_SMALL_BYTES, _LINK_BYTES_A_SECOND = 2**20, 10e6 / 8
_PREDICTED = ("predictions", "label_ids", "inputs", "losses")  # the fields of an EvalPrediction
_TOO_LARGE = (
    "its predictions would take longer to send than to compute. Shrink them with "
    "preprocess_logits_for_metrics, or give compute_metrics as SummedMetrics"
)

Loop = Callable[[Any], EvalLoopOutput]  # the Trainer's own, on a loader


@dataclass(frozen=True)
class SummedMetrics:
    """A `compute_metrics` that lets the workers share an evaluation, and send only totals.

    In an elastic run, any other `compute_metrics` needs the predictions of all rows. The workers send each
    other theirs if they are small, as after an `argmax` in `preprocess_logits_for_metrics`. If not, every
    worker evaluates the whole set, with a warning. So it does with a stream, with `batch_eval_metrics`, and
    in `predict`.

    Attributes:
        count: gives totals over some rows, such as the right guesses and all guesses.
        finish: gives the metrics from the sums of those totals.
    """

    count: Callable[[EvalPrediction], Mapping[str, float]]
    finish: Callable[[Mapping[str, float]], dict[str, float]]

    def __call__(self, evaluation: EvalPrediction) -> dict[str, float]:
        return self.finish(self.count(evaluation))


class _Part(NamedTuple):
    """What a worker has found. It is JSON."""

    first: int  # its place in the order of the rows
    rows: int
    means: dict[str, float]
    totals: dict[str, float]
    of_trl: dict[str, list[float]]  # a sum over the batches, and their number
    seconds: float
    predicted_bytes: int


class SharedEvaluation:
    """Every worker makes the same calls, and all get the same metrics."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._speed: float | None = None  # in rows a second, at the last evaluation
        self._too_large: set[tuple[Any, ...]] = set()  # so that only one attempt is wasted
        self._told: set[str] = set()

    def run(self, loop: Loop, loader: Any, prefix: str, *, needs_predictions: bool) -> EvalLoopOutput:
        trainer, group = self._trainer, self._trainer.group
        obstacle = "its caller wants all predictions" if needs_predictions else self._obstacle(loader)
        order = [] if obstacle else [int(row) for batch in loader.batch_sampler for row in batch]
        case = prefix, len(order), id(trainer.compute_metrics), id(trainer.preprocess_logits_for_metrics)
        own = [obstacle or (_TOO_LARGE if case in self._too_large else None), hash_json(order)]
        obstacles, hashes = zip(*group.share(_TOPIC, own), strict=True)
        obstacle = next(filter(None, obstacles), "their data differ" if len(set(hashes)) > 1 else None)
        output = None
        if order and len(hashes) > 1 and not obstacle:
            output = self._in_parts(loop, loader, prefix, order)
            if output is None:
                self._too_large.add(case)
                obstacle = _TOO_LARGE
        if obstacle and len(hashes) > 1:
            self._tell(logging.WARNING, f"every worker goes through all of the {prefix} data: {obstacle}")
        if output is None:
            output = loop(loader)
            self._take_first_workers(output.metrics)
        if not group.is_member:
            logger.warning("this worker is not a member, so these metrics are not those of the run")
        return output

    def _tell(self, level: int, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            logger.log(level, message)

    def _obstacle(self, loader: Any) -> str | None:
        """Why the rows cannot be shared out."""
        if getattr(loader, "batch_sampler", None) is None or isinstance(loader.dataset, IterableDataset):
            return "it is a stream, or its loader has no batch sampler"
        if self._trainer.compute_metrics is not None and self._trainer.args.batch_eval_metrics:
            return "with batch_eval_metrics, compute_metrics must see every batch"
        return None

    def _take_first_workers(self, metrics: Any) -> None:
        """Machines round apart, so all take the first one's metrics."""
        of_trl = trl_metrics(self._trainer, "eval")
        numbers, theirs = self._trainer.group.share(_TOPIC, [_numbers(metrics), of_trl])[0]
        metrics.update(numbers)
        of_trl.update(theirs)

    def _in_parts(self, loop: Loop, loader: Any, prefix: str, order: list[int]) -> EvalLoopOutput | None:
        """None if the predictions are not worth sending."""
        trainer, group, parts = self._trainer, self._trainer.group, list[_Part]()
        predicted: dict[int, Any] = {}  # by each part's first place
        while gap := _first_gap(parts, len(order)):  # again, for the rows of a worker that was lost
            speeds, sizes = zip(
                *group.share(_TOPIC, [self._speed, trainer.args.eval_batch_size]), strict=True
            )
            rank = group.rank if group.is_member else group.machine.rank
            start, stop = (gap.start + cut for cut in _cuts(len(gap), sizes[0], speeds)[rank : rank + 2])
            own, arrays = self._own_part(loop, loader, start, order[start:stop])
            found = [_Part(*theirs) for theirs in group.share(_TOPIC, own)]
            if any(part.predicted_bytes for part in found):
                if not parts and not _is_worth_sending(found):
                    trl_metrics(trainer, "eval").clear()
                    return None
                pairs = group.together(_TOPIC, functools.partial(_everyones, (list(own), arrays)))
                found = [_Part(*theirs) for theirs, _ in pairs]
                predicted |= {
                    part.first: pair[1] for part, pair in zip(found, pairs, strict=True) if part.rows
                }
            parts += found
        sent = "predictions" if predicted else "totals"
        self._tell(logging.INFO, f"the workers share the {prefix} data, and send each other their {sent}")
        metrics = self._merge(parts, [predicted[first] for first in sorted(predicted)], prefix)
        if predicted:  # compute_metrics may draw at random
            self._take_first_workers(metrics)
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=len(order))

    def _merge(self, parts: list[_Part], predicted: list[dict[str, Any]], prefix: str) -> dict[str, float]:
        trainer, rows, finished = self._trainer, sum(part.rows for part in parts), {}
        sums = _sums([{name: mean * part.rows for name, mean in part.means.items()} for part in parts])
        means = {name: total / rows for name, total in sums.items()}
        if totals := _sums([part.totals for part in parts]):
            finished = trainer.compute_metrics.finish(totals)
        elif predicted:
            join = nested_concat if trainer.args.eval_do_concat_batches else operator.add
            whole = {
                name: functools.reduce(join, (each[name] for each in predicted)) for name in predicted[0]
            }
            finished = denumpify_detensorize(trainer.compute_metrics(EvalPrediction(**whole)))
        sums, counts = (
            _sums([{n: pair[i] for n, pair in part.of_trl.items()} for part in parts]) for i in (0, 1)
        )
        trl_metrics(trainer, "eval").update({name: [sums[name] / counts[name]] for name in sums})
        return means | {f"{prefix}_{name.removeprefix(f'{prefix}_')}": v for name, v in finished.items()}

    def _own_part(self, loop: Loop, loader: Any, first: int, rows: list[int]) -> tuple[_Part, dict[str, Any]]:
        """Also returns what an ordinary `compute_metrics` would have been given."""
        trainer, args, began = self._trainer, self._trainer.args, time.monotonic()
        if not rows:
            return _Part(first, 0, {}, {}, {}, 0.0, 0), {}
        given, of_trl = trainer.compute_metrics, trl_metrics(trainer, "eval")
        totals, arrays = dict[str, float](), dict[str, Any]()

        def collect(evaluation: EvalPrediction) -> dict[str, float]:
            if isinstance(given, SummedMetrics):
                totals.update({name: float(total) for name, total in given.count(evaluation).items()})
            else:
                arrays.update({n: v for n in _PREDICTED if (v := getattr(evaluation, n)) is not None})
            return {}

        options = {"collate_fn": loader.collate_fn, **loader_options(args, first)}
        part = DataLoader(Subset(loader.dataset, rows), args.eval_batch_size, **options)
        of_trl.clear()
        with overriding(trainer, compute_metrics=None if given is None else collect):
            output = loop(trainer.accelerator.prepare_data_loader(part))
        if (seconds := time.monotonic() - began) >= _LEAST_TIMED_SECONDS:
            self._speed = len(rows) / seconds
        of_batches = {name: [math.fsum(values), len(values)] for name, values in of_trl.items() if values}
        means = _numbers(output.metrics or {})
        return _Part(first, len(rows), means, totals, of_batches, seconds, _bytes_in(arrays)), arrays


def _first_gap(parts: Sequence[_Part], rows: int) -> range:
    """Of places that no part has. It is empty once all are evaluated."""
    start = 0
    for first, length in sorted((part.first, part.rows) for part in parts if part.rows):
        if first > start:
            return range(start, first)
        start = first + length
    return range(start, rows)


def _is_worth_sending(parts: Sequence[_Part]) -> bool:
    """Otherwise each worker evaluates all rows, and all wait for the slowest."""
    size, rows = sum(part.predicted_bytes for part in parts), sum(part.rows for part in parts)
    seconds = max(part.seconds * (rows / part.rows - 1) for part in parts if part.rows)
    return size <= max(_SMALL_BYTES, seconds * _LINK_BYTES_A_SECOND)


def _everyones(own: Any, members: Group) -> list[Any]:
    return [hand_over(members, lambda: own, source) for source in range(members.size)]


def _bytes_in(arrays: Any) -> int:
    if isinstance(arrays, Mapping | list | tuple):
        return sum(map(_bytes_in, arrays.values() if isinstance(arrays, Mapping) else arrays))
    return int(getattr(arrays, "nbytes", 0))


def _cuts(rows: int, batch_size: int, speeds: Sequence[float | None]) -> list[int]:
    """Whole batches, in proportion to the speeds. One that was not timed counts as the fastest."""
    fastest, batches = max(speed or 0 for speed in speeds) or 1, math.ceil(rows / batch_size)
    sums = list(itertools.accumulate((speed or fastest for speed in speeds), initial=0.0))
    return [min(round(batches * each / sums[-1]) * batch_size, rows) for each in sums]


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


def _sums(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: sum(part.get(name, 0.0) for part in parts) for name in names}
