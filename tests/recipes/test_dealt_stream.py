"""What each worker of a recipe opens, tokenizes and trains on, seen from outside the stream."""

import contextlib
import functools
import json
import logging
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from datasets import Dataset
from transformers import PreTrainedTokenizerBase, Trainer

from tests.support import tiny
from tests.support.ranks import raw_bytes
from tests.support.recipes import QUICK, run_recipe
from thinwire.data import Source, reader
from thinwire.data.rows import load_files, load_rows
from thinwire.errors import InputError
from thinwire.hf.data.stream_parts import Deal, WholeStreamError
from thinwire.recipes import run_clm
from thinwire.recipes.dealt_stream import DealtStream, Origin


def numbers_in(text):
    return [int(number) for number in re.findall(r"<(\d+)>", str(text))]


def save_rows(folder, sizes):
    first = 0
    for index, size in enumerate(sizes):
        rows = [{"text": f"<{number:05}>"} for number in range(first, first + size)]
        first += size
        tiny.save_jsonl(rows, folder / f"{index:03}.jsonl")
    return folder


def watch(folder, recipe, flags):
    """Notes the files and texts from the first batch on. Before it, all look at the stream's beginning."""
    seen = SimpleNamespace(opened=[], tokenized=[], trained=[], log=[], is_training=False)
    tokenizer = tiny.tokenizer()

    def spy(owner, name, note):
        real = getattr(owner, name)

        def noting(*args, **options):
            note(*args, **options)
            return real(*args, **options)

        return mock.patch.object(owner, name, noting)

    def tokenizing(_, text=None, **options):
        seen.tokenized += numbers_in(text) * seen.is_training

    def training(_, model, inputs, *args):
        seen.trained += numbers_in(tokenizer.batch_decode(inputs["input_ids"]))

    with (
        contextlib.chdir(folder),
        spy(reader, "open_content", lambda path, *_: seen.opened.extend([path.name] * seen.is_training)),
        spy(PreTrainedTokenizerBase, "__call__", tokenizing),
        spy(Trainer, "get_batch_samples", lambda *_: setattr(seen, "is_training", True)),
        spy(Trainer, "training_step", training),
        spy(logging.Logger, "handle", lambda _, record: seen.log.append(record.getMessage())),
    ):
        trainer, _ = run_recipe(recipe, flags)
    seen.held_out = numbers_in(tokenizer.batch_decode(list(trainer.eval_dataset["input_ids"])))
    seen.weights = [raw_bytes(param) for param in trainer.model.parameters() if param.requires_grad]
    seen.log = [line for line in seen.log if "whole training stream" in line]
    return seen


def on_fixed(rank, *arguments):
    return watch(*arguments)


def flags_of(recipe, model, data):
    flags = f"{QUICK} --model_name_or_path {model} --train_file {data} --output_dir out --streaming"
    flags += " --do_train --do_eval --lion --async_grad --save_steps 4"
    if recipe == "run_clm":
        return f"{flags} --block_size 16 --validation_split_percentage 1"
    return f"{flags} --load_in_4bit False --size_valid_set 10 --shuffle_buffer 20 --seq_length 16"


def assert_dealt(workers):
    trained = [number for worker in workers for number in worker.trained]
    assert all(worker.trained for worker in workers) and len(set(trained)) == len(trained)
    assert workers[0].held_out and not set(trained) & set(workers[0].held_out)


@pytest.mark.parametrize(
    ("recipe", "files"), [("run_clm", 12), pytest.param("sft_llama2", 1, marks=pytest.mark.slow)]
)
def test_each_worker_tokenizes_only_its_own_rows_and_resumes_exactly(pair, gpt2, tmp_path, recipe, files):
    flags = flags_of(recipe, gpt2, save_rows(tmp_path / "data", [4800 // files] * files))
    first, second = pair(on_fixed, tmp_path, recipe, flags)
    assert_dealt([first, second])
    assert first.tokenized and not set(first.tokenized) & set(second.tokenized)
    assert not {*first.tokenized, *second.tokenized} & set(first.held_out)
    if files == 1:
        assert len(first.log) == 1 and "by files takes 8 of about one size, and it has 1" in first.log[0]
    else:
        assert not first.log and set(first.opened) & set(second.opened) <= {"000.jsonl"}  # its held-out rows
    (tmp_path / "out/checkpoint-6/trainer_state.json").unlink()
    resumed = pair(on_fixed, tmp_path, recipe, flags)
    assert (
        resumed[0].weights == first.weights
        and resumed[1].trained == second.trained[-len(resumed[1].trained) :]
    )


@pytest.mark.slow
def test_members_tokenize_only_their_own_rows_also_after_a_resume(crowd, gpt2, tmp_path):
    flags = flags_of("run_clm", gpt2, save_rows(tmp_path / "data", [99000]))  # no lane comes to the end
    workers = []
    for steps in (4, 8):
        crowd.found(
            2,
            watch,
            tmp_path,
            "run_clm",
            f"{flags} --elastic --lion False --streaming_muon --max_steps {steps}",
        )
        workers += crowd.results()
    assert_dealt(workers)
    tokenized = [number for worker in workers for number in worker.tokenized]
    assert len(set(tokenized)) == len(tokenized)


@pytest.mark.parametrize(("blocks", "rows"), [(0, 0), (20, 41), (500, 1000), (600, 1201)])
def test_the_rows_of_held_out_blocks_are_left_out_with_at_most_one_more(blocks, rows):
    text = [{"text": "7 bytes", "ends_document": True}] * 1500  # with their ends, two fill a block
    cut = functools.partial(run_clm._blocks_of_rows, tokenizer=tiny.tokenizer(), block_size=16)
    assert run_clm._rows_behind(blocks, text, cut) == rows


def dealt(source, held_out=0):
    origin = Origin(load_rows(source, "sft", streaming=True), lambda: load_files(source, "sft"), held_out)
    return DealtStream(None, origin, 0, 8, None)


def rows_at(stream, unit, places):
    pipeline = mock.Mock(shard=lambda *_: stream.rows())
    return numbers_in(list(stream.read(pipeline, Deal(unit, 2), iter(places))))


@pytest.mark.parametrize("form", ["jsonl", "parquet", "uneven"])
def test_the_parts_of_a_pass_are_all_rows_but_the_held_out_once_in_any_order(tmp_path, form):
    if form == "parquet":
        rows = Dataset.from_dict({"text": [f"<{number}>" for number in range(301)]})
        rows.to_parquet(tmp_path / "train.parquet", batch_size=38)
        source = Source(hub=str(tmp_path))
    else:
        sizes = [38] * 7 + [35] if form == "jsonl" else [294] + [1] * 7
        source = Source(files=(str(save_rows(tmp_path, sizes)),))
    stream = dealt(source, held_out=45)  # which reach into the second part
    unit, _ = stream.choose_unit(8)
    assert unit == ("chunks" if form == "uneven" else "files")
    for first in (0, 8):
        places = [first + offset for offset in (0, 3, 2, 7, 1, 4, 6, 5)]
        rows = rows_at(stream, unit, places[:3]) + rows_at(stream, unit, places[3:])
        assert sorted(rows) == list(range(45, 301)) != rows
    with pytest.raises(WholeStreamError, match="too short"):
        stream.choose_unit(9)


def test_short_files_fill_whole_blocks(tmp_path):
    source = Source(files=(str(save_rows(tmp_path, [1] * 8)),))  # of 8 tokens each
    cut = functools.partial(run_clm._blocks_of_rows, tokenizer=tiny.tokenizer(), block_size=16)
    stream = DealtStream(None, Origin(None, lambda: load_files(source, "text"), 0, cut), 0, 8, None)
    blocks = stream.read(mock.Mock(shard=lambda *_: stream.rows()), Deal("files", 2), iter(range(8)))
    assert [len(block["input_ids"]) for block in blocks] == [16] * 4


def test_a_file_of_another_shape_is_named(tmp_path):
    save_rows(tmp_path, [3, 3])
    Path(tmp_path, "001.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}))
    with pytest.raises(InputError, match="001.jsonl.*use one shape throughout"):
        list(load_files(Source(files=(str(tmp_path),)), "sft").read(1))
