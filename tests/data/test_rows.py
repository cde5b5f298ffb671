"""Plain text, streams, the cache and hub data sets."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest
from torch.utils.data import DataLoader

from thinwire.data import Source
from thinwire.data.formats.plain import MAX_PIECE
from thinwire.data.rows import load_rows
from thinwire.errors import InputError, ThinwireWarning

NUMBERS = [f"{number:03}" for number in range(100)]
TABLE = "text\n" + "\n".join(NUMBERS)
both_ways = pytest.mark.parametrize("streaming", [False, True])


def texts(rows):
    return [row["text"] for row in rows]


@both_ways
def test_plain_text_is_lines_or_paragraphs(save, streaming):
    source = Source((save("a.txt", "one\r\ntwo\r\n \r\n\r\nthree"), save("b.txt", "four\n")))
    rows = list(load_rows(source, "text", streaming=streaming))
    assert texts(rows) == ["one\n", "two\n", " \n", "\n", "three", "four\n"]
    assert [row["ends_document"] for row in rows] == [False, False, False, False, True, True]
    bare = load_rows(source, "text", streaming=streaming, keep_linebreaks=False)
    assert texts(bare) == ["one ", "two ", "  ", " ", "three", "four "]
    assert texts(load_rows(source, "sft", streaming=streaming)) == ["one\ntwo", "three", "four"]


def test_a_long_line_is_cut_between_words(rows_of):
    text = "seventy " * 20_000 + "\n" + "a" * 70_000
    pieces = texts(rows_of("a.txt", text, "text"))
    assert "".join(pieces) == text and max(map(len, pieces)) == MAX_PIECE
    assert [piece[:3] for piece in pieces] == ["sev", " se", " se", "aaa", "aaa"]


def test_a_stream_repeats_and_supports_the_usual_operations(save):
    rows = load_rows(Source((save("a.csv", TABLE),)), "sft", streaming=True)
    assert rows.features == {"text": datasets.Value("string")}
    assert texts(rows) == texts(rows) == texts(pickle.loads(pickle.dumps(rows))) == NUMBERS
    assert texts(rows.take(2).map(lambda row: {"text": row["text"] + "!"})) == ["000!", "001!"]
    shuffled = rows.skip(10).shuffle(seed=1, buffer_size=20)
    assert sorted(texts(shuffled)) == NUMBERS[10:] != texts(shuffled) == texts(shuffled)


def test_a_stream_raises_for_its_first_record_at_once_and_for_others_later(save):
    with pytest.raises(InputError, match="line 1: no usable columns"):
        load_rows(Source((save("a.jsonl", '{"body": "a"}'),)), "sft", streaming=True)
    rows = load_rows(Source((save("a.jsonl", '{"text": "a"}\n{'),)), "sft", streaming=True)
    with pytest.raises(InputError, match="line 2: not valid JSON"):
        list(rows.shuffle(seed=0, buffer_size=4).map(dict))


def test_a_stream_tells_of_an_empty_cell_before_its_end(save):
    rows = load_rows(Source((save("a.csv", "id,text\n1,\n2,a\n3,\n4,b\n"),)), "sft", streaming=True)
    with pytest.warns(ThinwireWarning, match="so far, passed over 1 of the rows.*line 2"):
        assert next(iter(rows)) == {"text": "a"}
    with pytest.warns(ThinwireWarning) as notices:
        assert texts(rows) == ["a", "b"]
    assert str(notices[-1].message).startswith("passed over 2 of the rows")


def test_the_cache_is_reused_until_the_file_changes(save, tmp_path):
    source = Source((save("a.csv", "text\nold\n"),), cache_dir=str(tmp_path / "cache"))
    written = (tmp_path / "a.csv").stat().st_mtime_ns

    def load(**options):
        rows = load_rows(source, "sft", streaming=False, **options)
        (table,) = [
            path for path in tmp_path.rglob("*.arrow") if [{"filename": str(path)}] == rows.cache_files
        ]
        return texts(rows.map(lambda row: {"text": row["text"].upper()})), table.stat().st_ino

    first = load()
    assert first[0] == ["OLD"] and load() == first != load(overwrite_cache=True)
    os.utime(save("a.csv", "text\nnew\n"), ns=(written, written))
    assert load()[0] == ["NEW"]


def test_several_callers_share_one_cache(save):
    source = Source((save("a.csv", TABLE),))
    with ThreadPoolExecutor(4) as pool:
        loads = [
            pool.submit(load_rows, source, "sft", streaming=False, overwrite_cache=True) for _ in range(8)
        ]
    assert [texts(load.result()) for load in loads] == [NUMBERS] * 8


def test_a_cache_that_cannot_be_written_is_explained(save):
    path = save("a.csv", TABLE)
    with pytest.raises(InputError, match="cache .* cannot be written"):
        load_rows(Source((path,), cache_dir=path), "sft", streaming=False)


@both_ways
def test_a_data_set_folder_has_parts_and_splits_and_keeps_its_text(save, tmp_path, streaming):
    save("data/rl/train.csv", "Text\n007\nNA\n"), save("data/rl/test.csv", "text\n1.50\n")
    save("data/other/train.csv", "text\nno\n")
    for split, expected in (("train", ["007", "NA"]), ("test", ["1.50"])):
        source = Source(hub=str(tmp_path), data_dir="data/rl", split=split)
        assert texts(load_rows(source, "sft", streaming=streaming)) == expected
    with pytest.raises(InputError, match="split 'absent'.*--train_file"):
        load_rows(Source(hub=str(tmp_path), data_dir="data/rl", split="absent"), "sft", streaming=streaming)


@both_ways
@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_a_typed_data_set_is_read_anew_after_an_edit(tmp_path, streaming, form):
    for answer in "AB":
        table = datasets.Dataset.from_dict({"Question": ["Q"], "answer": [answer], "id": [1]})
        table.save_to_disk(tmp_path) if form == "saved" else table.to_parquet(tmp_path / "train.parquet")
        rows = load_rows(Source(hub=str(tmp_path)), "sft", streaming=streaming)
        assert list(rows) == [{"prompt": "Question: Q\n\nAnswer:", "completion": f" {answer}"}]
    with pytest.raises(InputError, match=r"^[^:]*: no usable columns"):
        load_rows(Source(hub=str(tmp_path)), "preference", streaming=streaming)


def test_loader_workers_lose_no_shard_of_a_streamed_data_set(tmp_path):
    for shard in range(2):
        table = datasets.Dataset.from_dict({"text": NUMBERS[50 * shard :][:50]})
        table.to_parquet(tmp_path / f"train-{shard}.parquet")
    rows = load_rows(Source(hub=str(tmp_path)), "sft", streaming=True)
    assert texts(DataLoader(rows, batch_size=None, num_workers=2)) == NUMBERS


@both_ways
def test_an_unreachable_data_set_points_to_local_files(streaming):
    with (
        pytest.warns(ThinwireWarning, match="now called Skylion007/openwebtext"),
        pytest.raises(InputError, match="'Skylion007/openwebtext'.*could not be loaded.*--train_file"),
    ):
        load_rows(Source(hub="openwebtext"), "text", streaming=streaming)


def test_only_parquet_and_data_sets_need_the_extra(save, tmp_path):
    save("a.csv", TABLE), save("a.jsonl", '{"text": "a"}'), save("a.parquet", "PAR1")
    code = """
import pathlib, sys
sys.modules.update(datasets=None, pyarrow=None, transformers=None)
from thinwire.data import write_tokens
tokens = pathlib.Path("tokens")
write_tokens(tokens, ["a.csv", "a.jsonl"], 1)
for attempt in (lambda: write_tokens(tokens, ["a.parquet"], 1), lambda: __import__("thinwire.data.rows")):
    try:
        attempt()
    except ValueError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).splitlines()
    assert len(lines) == 2 and all(line.endswith('pip install ".[hf]"') for line in lines)
