"""Streams that are dealt by files, judged by the files that each worker opens and the rows that it gets."""

import functools
import logging
import math
import time
import warnings

import pytest
from datasets import Dataset, IterableDataset, load_dataset
from datasets.iterable_dataset import ExamplesIterable
from transformers import TrainerCallback

import thinwire
from tests.hf.data.stepwise import rows_of, run
from tests.hf.trainers import bits_of, build
from tests.support.fleet import wait_until
from tests.support.onlooker import Onlooker
from thinwire.errors import ThinwireWarning
from thinwire.hf.data.stream_parts import Deal, Shards, WholeStreamError

OPENED = []
SAVING = {"save_strategy": "steps", "save_steps": 3}


def rows_in(file):
    """Two to four, so that they end at different times. A row's token tells its file."""
    return [4 * file + row for row in range(2 + file % 3)]


def read_files(files):
    for file in files:
        OPENED.append(file)
        yield from ({"input_ids": [row] * 4, "labels": [row] * 4} for row in rows_in(file))


def files(count, read=read_files):
    return IterableDataset(ExamplesIterable(functools.partial(keyed, read), {"files": list(range(count))}))


def keyed(read, files):
    return enumerate(read(files))


def on_fixed(rank, folder, checkpoint=None, steps=6, processes=0):
    OPENED.clear()
    options = {"max_steps": steps, "dataloader_num_workers": processes, "lr_scheduler_type": "constant"}
    options |= {"dataloader_multiprocessing_context": "fork"} if processes else {}
    taken, trainer = run(folder, checkpoint, data=files(16), **SAVING, **options)
    return rows_of(taken), list(OPENED), bits_of(trainer.model.parameters())


def test_a_fixed_group_reads_its_own_files_and_any_group_goes_on_from_its_place(pair, tmp_path):
    first, second = unbroken = pair(on_fixed, tmp_path / "a")
    for rows, opened, _ in unbroken:
        assert opened[:3] == [0, 1, 0]  # for a look at the first rows
        assert rows == [row for file in opened[3:] for row in rows_in(file)][:12]
        assert opened[-1] == rows[-1] // 4
    assert not {*first[1][3:]} & {*second[1][3:]}

    checkpoint = tmp_path / "a/checkpoint-3"
    resumed = pair(on_fixed, tmp_path / "b", checkpoint)
    assert [(rows, bits) for rows, _, bits in resumed] == [(rows[6:], bits) for rows, _, bits in unbroken]
    alone, *_ = on_fixed(0, tmp_path / "c", checkpoint, steps=9)
    assert sorted(alone) == sorted(first[0][6:] + second[0][6:])

    options = {"data": files(16), "elastic": True, **SAVING}
    elastic = rows_of(run(tmp_path / "d", checkpoint, max_steps=6, **options)[0])
    back = pair(on_fixed, tmp_path / "e", tmp_path / "d/checkpoint-6", 8)
    rows = first[0][:6] + second[0][:6] + elastic + back[0][0] + back[1][0]
    assert len(set(rows)) == len(rows) == 26

    with pytest.warns(ThinwireWarning, match="rows may now repeat or be lost: to log"):
        run(tmp_path / "f", checkpoint, data=files(16), logging_strategy="epoch")


@pytest.mark.slow
def test_each_process_of_a_loader_reads_files_of_its_own(pair, tmp_path):
    first, second = pair(on_fixed, tmp_path, None, 6, 2)
    assert len({*first[0], *second[0]}) == 24
    assert not {row // 4 for row in first[0]} & {row // 4 for row in second[0]}


def on_a_record_of_the_whole(rank, folder, checkpoint):
    OPENED.clear()
    return rows_of(run(folder, checkpoint, data=files(16), max_steps=5)[0])


def test_a_run_that_read_the_whole_stream_goes_on_doing_so(pair, tmp_path):
    before = rows_of(run(tmp_path, data=files(16), max_steps=3, **SAVING)[0])
    first, second = pair(on_a_record_of_the_whole, tmp_path / "again", tmp_path / "checkpoint-3")
    assert sorted(before + first + second) == [row for file in range(16) for row in rows_in(file)][:14]


def test_a_stream_of_few_files_is_read_whole_and_the_log_says_why(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "thinwire"):
        run(tmp_path, data=files(3), elastic=True)
    assert [message for message in caplog.messages if "stream" in message] == [
        "every worker reads the whole training stream: dealing it takes 64 shards, and it has 3"
    ]


def test_only_shards_that_add_up_to_the_stream_are_dealt():
    assert Shards(files(8).map(dict), None).choose_unit(8) == ("shards", 8)
    for stream in (files(8).skip(5).map(dict), files(8).take(5), files(8).repeat(None)):
        with pytest.raises(WholeStreamError, match="after skip, take or repeat"):
            Shards(stream, None).choose_unit(8)


def test_a_generator_is_not_dealt_since_it_may_loop_over_its_files_for_ever():
    stream = IterableDataset.from_generator(read_files, gen_kwargs={"files": list(range(8))})
    with pytest.raises(WholeStreamError, match="might never end a shard"):
        Shards(stream.map(dict).shuffle(seed=0), None).choose_unit(1)


def test_a_shuffled_stream_still_mixes_its_shards(tmp_path):
    rows = Dataset.from_dict({"row": range(43 * 8)})
    stream = rows.to_iterable_dataset(43).shuffle(seed=0, buffer_size=40).map(dict)
    parts = Shards(stream, build("plain", tmp_path).args)
    assert parts.choose_unit(4) == ("tens of shards", 4)
    each = [[r["row"] for r in parts.read(stream, Deal("tens of shards", 1), iter([n]))] for n in range(4)]
    assert sorted(row for part in each for row in part) == list(range(43 * 8))
    assert min(len({row // 8 for row in part[:16]}) for part in each) > 3
    with pytest.raises(WholeStreamError, match="takes 5 tens of shards, and it has 4"):
        parts.choose_unit(5)


def test_one_parquet_file_is_dealt_by_its_row_groups(tmp_path):
    Dataset.from_dict({"row": range(24)}).to_parquet(tmp_path / "a.parquet", batch_size=3)
    stream = load_dataset("parquet", data_files=str(tmp_path / "a.parquet"), split="train", streaming=True)
    parts = Shards(stream, build("plain", tmp_path, train_sampling_strategy="sequential").args)
    assert parts.choose_unit(8) == ("row groups", 8)
    rows = parts.read(stream, Deal("row groups", 2), iter([1, 6]))
    assert [row["row"] for row in rows] == [3, 4, 5, 18, 19, 20]


class AwaitsJoiner(TrainerCallback):
    """Holds the run until the joiner is in its first step, and slows it until that one has drawn a batch."""

    def __init__(self, group, folder):
        self.group, self.waits, self.has_drawn = group, folder / "waits", folder / "has drawn"
        self.is_joiner = not group.is_member

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if self.is_joiner:
            (self.has_drawn if self.group.is_member else self.waits).touch()
        elif not self.has_drawn.exists():
            wait_until(self.waits.exists, 100)
            time.sleep(0.4)


def many_rows(files):
    for file in files:
        OPENED.append(file)
        yield from ({"input_ids": [file % 256] * 4, "labels": [file % 256] * 4} for _ in range(7))


def on_elastic(folder, optim_args, steps, resumes):
    warnings.filterwarnings("ignore", ".* was saved by", ThinwireWarning)
    with thinwire.ElasticGroup.from_env() as group:
        data = files(2048, many_rows)
        extra = {"group": group, "callbacks": [AwaitsJoiner(group, folder)]}
        options = {"optim_args": optim_args, "save_strategy": "steps", "max_steps": steps}
        trainer = build("plain", folder / "out", data=data, extra=extra, **options)
        onlooker = Onlooker(trainer)
        trainer.train(resumes)
        return [row for step in onlooker.steps.values() for row in step.rows], OPENED


@pytest.mark.slow
@pytest.mark.parametrize("optim_args", ["", "optimizer=streaming"], ids=["vote", "own pace"])
def test_members_and_a_joiner_read_only_their_own_files_also_after_a_resume(crowd, tmp_path, optim_args):
    crowd.found(2, on_elastic, tmp_path, optim_args, 50, False)
    crowd.join(on_elastic, tmp_path, optim_args, 50, False)
    results = crowd.results()
    crowd.found(2, on_elastic, tmp_path, optim_args, 56, True)
    results += crowd.results()
    everyones = []
    for rows, opened in results:
        first, *own = opened
        assert first == 0  # for a look at a row, or for the step in which a worker joins
        assert rows and rows == [file % 256 for file in own for _ in range(7)][: len(rows)]
        assert len(own) == math.ceil(len(rows) / 7)
        everyones += own
    assert len(set(everyones)) == len(everyones)
