"""An elastic group shares an evaluation. Functions named `on_...` run in worker processes."""

import logging
import math
from unittest import mock

import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

import thinwire
from tests.hf.trainers import build, dataset
from tests.support.onlooker import die
from thinwire.hf.evaluation import SummedMetrics

ROWS = 11


def count(evaluation):
    return {"labels": evaluation.label_ids.sum(), "rows": len(evaluation.label_ids)}


def finish(totals):
    return {"label_sum": totals["labels"] / totals["rows"]}


def evaluated(kind, folder, extra, *, dies=False, votes=True):
    extra = {**extra, "eval_dataset": dataset(kind).select(range(ROWS))}
    trainer, batches = build(kind, folder, votes=votes, extra=extra, per_device_eval_batch_size=2), []
    step = trainer.prediction_step
    trainer.prediction_step = die if dies else lambda *a, **k: (batches.append(1), step(*a, **k))[1]
    trainer.evaluate()
    timings = ("runtime", "second", "time")
    return {k: v for k, v in trainer.state.log_history[-1].items() if not k.endswith(timings)}, len(batches)


def on_evaluating(kind, folder, metrics, victim=None):
    never_timed = mock.patch("thinwire.hf.evaluation._LEAST_TIMED_SECONDS", math.inf)  # so shares are equal
    with never_timed, thinwire.ElasticGroup.from_env() as group:
        extra = {"group": group, "compute_metrics": metrics}
        return evaluated(kind, folder, extra, dies=group.rank == victim)


def whole(evaluation):
    return finish(count(evaluation))


@pytest.mark.parametrize(
    ("kind", "metrics", "batches"),
    [("plain", SummedMetrics(count, finish), 3), ("plain", whole, 3), ("sft", None, 3)],
)
def test_the_metrics_are_those_of_one_stock_trainer(crowd, tmp_path, kind, metrics, batches):
    crowd.found(2, on_evaluating, kind, tmp_path, metrics)
    expected, _ = evaluated(kind, tmp_path, {"compute_metrics": metrics and whole}, votes=False)
    first, second = crowd.results()
    assert first == second == (pytest.approx(expected, rel=1e-5), batches)


def on_asking_the_loop(folder):
    """As the question-answering trainer among transformers' examples does."""
    with thinwire.ElasticGroup.from_env() as group:
        trainer = build("plain", folder, extra={"group": group}, per_device_eval_batch_size=2)
        loader = trainer.get_eval_dataloader(dataset("plain").select(range(ROWS)))
        output = trainer.evaluation_loop(loader, description="Evaluation", prediction_loss_only=None)
        return output.label_ids.tolist()


def test_a_subclass_that_asks_the_loop_for_predictions_gets_them_all(crowd, tmp_path):
    crowd.found(2, on_asking_the_loop, tmp_path)
    assert list(crowd.results()) == [dataset("plain")[:ROWS]["labels"]] * 2


def in_order(evaluation):
    return {"order": float(evaluation.label_ids[:, 1] @ range(ROWS))}


def padded(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    return {"input_ids": pad_sequence(ids, True, 0), "labels": pad_sequence(ids, True, -100)}


def seen_by_metrics(folder, group=None, *, shrinks=True, **options):
    """Of two evaluations of rows that differ in length: what `compute_metrics` got, and the batches."""
    seen, batches = [], []

    def note(evaluation):
        seen.append([evaluation.predictions, evaluation.label_ids, evaluation.inputs, evaluation.losses])
        return {"rank": group.rank if group else 0}

    def shrink(logits, labels):
        batches.append(1)
        logits = logits[0] if isinstance(logits, tuple) else logits
        return (logits.argmax(-1), logits[..., 0]) if shrinks else logits

    rows = Dataset.from_dict({"input_ids": [list(range(row, 2 * row + 2)) for row in range(ROWS)]})
    extra = {"eval_dataset": rows, "data_collator": padded, "compute_metrics": note}
    extra |= {"preprocess_logits_for_metrics": shrink, **({"group": group} if group else {})}
    options |= {"per_device_eval_batch_size": 2, "include_for_metrics": ["inputs", "loss"]}
    trainer = build("plain", folder, votes=group is not None, extra=extra, **options)
    assert [trainer.evaluate()["eval_rank"] for _ in range(2)] == [0, 0]
    return seen, len(batches)


CASES = ({}, {"eval_do_concat_batches": False}, {"shrinks": False})


def on_sending_predictions(folder):
    """The link carries nothing but what is small. That is all here but the logits."""
    limits = {"_LEAST_TIMED_SECONDS": math.inf, "_SMALL_BYTES": 20_000, "_LINK_BYTES_A_SECOND": 0}
    with (
        mock.patch.multiple("thinwire.hf.evaluation", logger=(logger := mock.Mock()), **limits),
        thinwire.ElasticGroup.from_env() as group,
    ):
        results = [seen_by_metrics(folder, group, **options) for options in CASES]
    return results, [call.args for call in logger.log.call_args_list]


def test_ordinary_metrics_get_one_stock_trainers_arrays_which_travel_only_if_small(crowd, tmp_path):
    crowd.found(2, on_sending_predictions, tmp_path)
    expected = [seen_by_metrics(tmp_path, **options)[0] for options in CASES]
    for results, messages in crowd.results():
        seen, batches = zip(*results, strict=True)
        torch.testing.assert_close(list(seen), expected)
        assert batches == (3 + 3, 3 + 3, 3 + 6 + 6)
        assert [level for level, _ in messages] == [logging.INFO, logging.INFO, logging.WARNING]
        assert "their predictions" in messages[0][1] and "preprocess_logits_for_metrics" in messages[2][1]


@pytest.mark.slow
@pytest.mark.parametrize("metrics", [SummedMetrics(count, finish), in_order])
def test_the_others_take_over_the_rows_of_a_worker_that_is_lost(crowd, tmp_path, metrics):
    crowd.found(3, on_evaluating, "plain", tmp_path, metrics, 1)
    expected, _ = evaluated("plain", tmp_path, {"compute_metrics": metrics}, votes=False)
    first, _, last = crowd.results()
    assert first == last == (pytest.approx(expected, rel=1e-5), 3)
