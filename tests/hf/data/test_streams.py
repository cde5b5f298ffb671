"""Streams that workers cannot share evenly, against the stock Trainer."""

import warnings

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node

from tests.hf.data.stepwise import rows_of, run
from tests.hf.trainers import bits_of, build
from tests.support import tiny
from thinwire.errors import ThinwireWarning


def read(files):
    for row in (row for file in files for row in file):
        yield {"input_ids": torch.arange(6) * row % 61, "labels": torch.arange(6) * row % 61}


def stream(*files):
    return datasets.IterableDataset.from_generator(read, gen_kwargs={"files": [list(f) for f in files]})


STREAMS = {
    "uneven files": lambda rank: stream(range(3), range(3, 13)),
    "an empty file": lambda rank: stream(range(7), []),
    "fewer rows than workers": lambda rank: stream([5], []),
    "a shorter one on the second host": lambda rank: stream(range(11 - 6 * rank)),
    "a longer one on the second host": lambda rank: stream(range(5 + 6 * rank)),
    "none on the second host": lambda rank: stream(range(7 - 7 * rank)),
}


def on_streaming(rank, name, folder):
    warnings.filterwarnings("ignore", "every worker has the same gradients")  # from one row
    data, outputs = STREAMS[name](rank), []
    for votes in (False, True):
        trainer = build("plain", folder, votes=votes, model=tiny.model("llama"), per_device_eval_batch_size=2)
        outputs.append(trainer.predict(data))
    theirs, ours = outputs
    assert ours.label_ids.tolist() == theirs.label_ids.tolist()
    assert ours.predictions == pytest.approx(theirs.predictions, abs=1e-5)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"])
    for strategy in ("no", "epoch"):
        options = {"eval_strategy": strategy, "gradient_accumulation_steps": 2, "max_steps": 4}
        trainer = build("plain", folder, data=data, extra={"eval_dataset": data}, **options)
        assert trainer.train().global_step == 4
    return bits_of(trainer.model.parameters())


@pytest.mark.parametrize("name", STREAMS)
def test_uneven_streams_train_and_are_predicted_as_by_the_stock_trainer(pair, name, tmp_path):
    first, second = pair(on_streaming, name, tmp_path)
    assert first == second


class Numbered(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ({"input_ids": [row] * 4, "labels": [row] * 4} for row in self.rows)


class Sized(Numbered):
    def __len__(self):
        return len(self.rows)


def on_own_streams(rank, folder, name, options):
    rows = [range(4), range(10, 18)][rank]
    if name == "split by rank":
        data = split_dataset_by_node(
            datasets.Dataset.from_list([*Numbered(range(16))]).to_iterable_dataset(), rank, 2
        )
    else:
        data = {"own": Numbered, "sized": Sized}[name](rows)
    options = {"data": data, "max_steps": 8, "save_strategy": "steps", "save_steps": 1, **options}
    with pytest.warns(ThinwireWarning, match="each is trained on in full"):
        steps, trainer = run(folder, **options)
        for start in (4,) if options["save_strategy"] == "epoch" else (3, 4):
            later, resumed = run(folder / "again", folder / f"checkpoint-{start}", **options)
            assert later == {step: rows for step, rows in steps.items() if step > start}
            assert bits_of(resumed.model.parameters()) == bits_of(trainer.model.parameters())
    with pytest.warns(ThinwireWarning, match="only a part of each is evaluated"):
        trainer.evaluate(Numbered(rows))
    return rows_of(steps)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("split by rank", {}),
        ("own", {}),
        ("own", {"save_strategy": "epoch"}),
        ("sized", {"max_steps": -1, "num_train_epochs": 2}),
    ],
    ids=str,
)
def test_workers_with_streams_of_their_own_train_on_every_row(pair, tmp_path, name, options):
    expected = [*range(4)] * 4, [*range(10, 18)] * 2
    if name == "split by rank":
        expected = [*range(0, 16, 2)] * 2, [*range(1, 16, 2)] * 2
    assert pair(on_own_streams, tmp_path, name, options) == expected


class Measured(Numbered):
    def __iter__(self):
        return ({**row, "level": 0.3 + 1e-7 * torch.distributed.get_rank()} for row in super().__iter__())


def on_reading_once(rank, folder):
    return rows_of(run(folder, data=Measured(iter(range(8))), max_steps=2)[0])


def test_one_stream_is_shared_though_it_can_be_read_only_once_and_machines_round_apart(pair, tmp_path):
    assert pair(on_reading_once, tmp_path) == ([0, 1, 4, 5], [2, 3, 6, 7])


def on_running_out(rank, folder):
    with pytest.warns(ThinwireWarning, match="each is trained on in full"):
        return rows_of(run(folder, data=Numbered(iter(range(rank, 10, 2))), max_steps=9)[0])


def test_training_ends_with_own_streams_that_can_be_read_only_once(pair, tmp_path):
    assert pair(on_running_out, tmp_path) == ([0, 2, 4, 6, 8], [1, 3, 5, 7, 9])
