"""Tables as people save them."""

import bz2
import datetime
import gzip
import io
import itertools
import json
import lzma
import math
import tracemalloc
import zipfile

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from thinwire.data import Source, write_tokens
from thinwire.data.files import CHUNK
from thinwire.data.rows import load_rows
from thinwire.data.tables.records import MAX_RECORD
from thinwire.errors import InputError, ThinwireWarning

ROWS = [
    {"prompt": 'Café, "hot";\nor not?', "completion": "NA"},
    {"prompt": "007", "completion": "1.50"},
]
BODY = '"Café, ""hot"";\nor not?",NA\n007,1.50\n'
CSV = "prompt,completion\n" + BODY
SEMICOLONS = 'prompt;completion\n"Café, ""hot"";\nor not?";NA\n007;1.50\n'
TSV = 'prompt\tcompletion\n"Café, ""hot"";\nor not?"\tNA\n007\t1.50\n'
FIRST = '{"prompt": "Café, \\"hot\\";\\nor not?", "completion": "NA"}'
SECOND = '{"prompt": "007", "completion": 1.50}'
JSONL = f"{FIRST}\n{SECOND}\n"
ARRAY = f"[\n{FIRST},\n{SECOND}\n]\n"
PROSE = "One asks, and the other replies.\nSo it goes.\nFirst, second, third."
CLEAN = {"a.csv": CSV, "a.tsv": TSV, "a.jsonl": JSONL, "a.json": ARRAY}


def parquet(rows, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def workbook(*sheets):
    """A cell is a value, or a value and its number format."""
    book, file = openpyxl.Workbook(), io.BytesIO()
    for number, rows in enumerate(sheets, 1):
        sheet = book.create_sheet(str(number))
        for y, row in enumerate(rows, 1):
            for x, cell in enumerate(row, 1):
                value, form = cell if isinstance(cell, tuple) else (cell, None)
                written = sheet.cell(y, x, value)
                written.number_format = form or written.number_format
    book.save(file)
    return file.getvalue()


def archive(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as writer:
        for name, content in members.items():
            writer.writestr(name, content)
    return file.getvalue()


def cases(*rows):
    return [pytest.param(*row, id=row[0]) for row in rows]


@pytest.mark.parametrize("name", CLEAN)
def test_encodings_line_endings_and_gzip(rows_of, name):
    for encoding, newline in itertools.product(("utf-8", "utf-8-sig", "utf-16"), ("\n", "\r\n", "\r")):
        content = CLEAN[name].replace("\n", newline).encode(encoding)
        assert rows_of(name, content) == rows_of(f"{name}.gz", gzip.compress(content)) == ROWS
    with pytest.warns(ThinwireWarning, match="is not UTF-8"):
        assert rows_of(name, CLEAN[name].encode("cp1252")) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    cases(
        ("semicolons.csv", SEMICOLONS),
        ("stated.csv", "sep=;\n" + SEMICOLONS),
        ("tabs.csv", TSV),
        ("excel-unicode.txt", TSV.encode("utf-16")),
        ("NAMES.CSV", " Prompt ,COMPLETION \n" + BODY),
        ("spaced.csv", 'completion, prompt\nNA, "Café, ""hot"";\nor not?"\n1.50, 007\n'),
        ("blanks.csv", "\n\n" + CSV.replace("007", "\n,\n  \n007") + ",\n\n"),
        ("pandas.csv", ',prompt,completion,\n0,"Café, ""hot"";\nor not?",NA,\n1,007,1.50,,'),
        ("joined.csv", CSV.replace("007", "\ufeffprompt,completion\n007")),
        ("lines.json", JSONL),
        ("array.jsonl", ARRAY),
        ("lines.txt", JSONL),
        ("blanks.jsonl", f"\n{FIRST}\n \n\n\ufeff{SECOND}"),
        ("names.jsonl", f"{FIRST}\n{SECOND.replace('prompt', ' Prompt')}"),
        ("commas.jsonl", f"{FIRST},\n{SECOND},\n"),
        ("pasted.json", f"```json\n// exported today\n{ARRAY}```"),
        ("indented.json", "".join(json.dumps(row, indent=2) for row in ROWS)),
        ("wrapped.json", f'{{"version": 1.5, "tags": ["a"], "data": {ARRAY}, "by": {{"a": 1}}}}'),
        ("last-comma.json", f"[\n{FIRST},\n{SECOND},\n]"),
        ("table.txt", CSV),
        ("priced.csv", SEMICOLONS.replace("completion", "completion;price, net")),
        ("a.csv.bz2", bz2.compress(CSV.encode())),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())),
        ("a.zip", archive({"set/a.csv": CSV, "__MACOSX/set/._a.csv": "\0"})),
        ("a.xlsx", workbook([["prompt", "completion"], *(list(row.values()) for row in ROWS)])),
        ("a.parquet", parquet(ROWS, row_group_size=1)),
        ("a.parquet.gz", gzip.compress(parquet(ROWS))),
        (
            "part-0",
            parquet([{"Prompt": r["prompt"], "Completion ": r["completion"], "n": [1]} for r in ROWS]),
        ),
    ),
)
def test_each_form_gives_the_clean_rows(rows_of, name, content):
    assert rows_of(name, content) == ROWS


# Past one chunk, a document is streamed by another library.
both_sizes = pytest.mark.parametrize("padding", ["", "x" * CHUNK], ids=["small", "large"])


@both_sizes
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "list"])
def test_every_layout_of_pandas_gives_the_rows(rows_of, orient, padding):
    table = pandas.DataFrame(ROWS, index=[7, 3]).assign(notes=[padding, None], score=[math.nan, 1.5])
    table = table.rename(columns={"prompt": "Prompt"})
    content = json.dumps(table.to_dict("list")) if orient == "list" else table.to_json(orient=orient)
    assert rows_of("a.json", content) == ROWS


@both_sizes
@pytest.mark.parametrize("form", ["```json\n// pasted\n[\n{},\n{},\n]\n```", "{}\n{}", '{{"a": [{}, {}]}}'])
def test_json_reads_the_same_at_any_size(rows_of, form, padding):
    first = FIRST.replace("{", f'{{\n"notes": "{padding}", "score": NaN,\n')
    assert rows_of("a.json", form.format(first, SECOND)) == ROWS
    with pytest.raises(InputError, match=r"a.json, line [347]: not valid JSON"):
        rows_of("a.json", form.format(first, SECOND.replace(":", "")))


def test_nan_in_a_large_document_is_empty_only_outside_strings(save):
    records = [{"text": f'"a": NaN {index}', "score": math.nan} for index in range(40_000)]
    rows = load_rows(Source((save("a.json", json.dumps(records)),)), "sft", streaming=False)
    assert rows["text"] == [record["text"] for record in records]


def test_a_text_that_may_be_a_table_is_text_with_a_notice(rows_of):
    with pytest.warns(ThinwireWarning, match="a.txt is read as plain text: .* name it .csv"):
        assert rows_of("a.txt", "Question, Answer\nWell, then") == [{"text": "Question, Answer\nWell, then"}]


def test_a_workbook_may_have_a_title_and_other_sheets(rows_of):
    with pytest.warns(ThinwireWarning) as notices:
        assert rows_of(
            "a.xlsx", workbook([["Notes"]], [["Title"], [], [None, "id", "text"], [None, 1, "a"]])
        ) == [{"text": "a"}]
    assert "sheet '2': the header is on row 3" in str(notices[0].message)
    assert "without usable columns: '1'" in str(notices[1].message)


@pytest.mark.parametrize("title", ["Text\n\n", "Sales, 2024\n,\n", "Export;;\nby me\n"])
def test_a_title_is_passed_over_with_a_notice(rows_of, title):
    with pytest.warns(ThinwireWarning, match="a.csv: the header is on line 3"):
        assert rows_of("a.csv", title + CSV) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    cases(
        ("lone.csv", 'text\none, two\n"a ""b"""\ntext\n', ["one, two", 'a "b"', "text"]),
        ("unquoted.tsv", 'id\ttext\n1\t"Go," he said\n2\t"No"\n', ['"Go," he said', '"No"']),
        ("wide.csv", "id,text\n1," + "a" * 200_000, ["a" * 200_000]),
        ("numbers.jsonl", '{"text": 1e3}\n{"text": -0.10}\n{"text": true}', ["1e3", "-0.10", "true"]),
        ("separator.jsonl", '{"text": "a\u2028b\\r\\n"}', ["a\u2028b\r\n"]),
        ("strings.json", '["a", "b"]', ["a", "b"]),
        ("column.json", '{"text": ["a", "b"]}', ["a", "b"]),
        ("one.json", '{"tags": [{"name": "x"}], "text": "a"}', ["a"]),
        ("typed.parquet", parquet([{"text": 7}]), ["7"]),
        ("prose.txt", "Text, they say\n", ["Text, they say"]),
        ("heading.txt", f"Question, Answer\n\n{PROSE}", ["Question, Answer", PROSE]),
        ("tight.txt", f"Question,Answer\n\n{PROSE}", ["Question,Answer", PROSE]),
        ("series.json", pandas.Series(["a", "b"]).to_json(), ["a", "b"]),
        (
            "numbers.xlsx",
            workbook([["text"], [(7, "000")], [(1.1, "0.00")], [(0.125, "0%")], [0.1 + 0.2], [12], [True]]),
            ["007", "1.10", "13%", "0.3", "12", "TRUE"],
        ),
        (
            "typed.xlsx",
            workbook([["text"], [datetime.date(2024, 3, 4)], ["null"], ["a_x000D_\nb"]]),
            ["2024-03-04", "null", "a\nb"],
        ),
    ),
)
def test_cells_keep_their_text(rows_of, name, content, texts):
    assert rows_of(name, content) == [{"text": text} for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "place"),
    cases(
        ("a.csv", CSV + "a, \nb\n", "line 5: 'completion' is empty"),
        ("a.jsonl", JSONL + '\n{"prompt": NaN, "completion": "a"}\n{"id": 3}', "line 4: 'prompt' is empty"),
        ("first.jsonl", '{"prompt": "a"}\n' + JSONL + "null", "line 1: a column is missing"),
        ("a.parquet", parquet([*ROWS, {"prompt": "a"}, {"prompt": ""}]), "row 3: 'completion' is empty"),
    ),
)
def test_rows_with_an_empty_cell_get_one_notice_even_from_the_cache(rows_of, name, content, place):
    for _ in range(2):
        with pytest.warns(ThinwireWarning, match=f"passed over 2 of the rows.*{name}, {place}") as notices:
            assert rows_of(name, content) == ROWS
        assert len(notices) == 1


@pytest.mark.parametrize(
    ("name", "content", "match"),
    cases(
        ("extra.csv", CSV + "a,b,c\n", ", line 5: 3 cells under a header of 2"),
        ("open.csv", CSV + 'a,"b\nc,d\n', ", line 5: a quote is unmatched"),
        ("twice.csv", "text,Text\na,b\n", ", line 2: two columns are called 'text'"),
        ("other.csv", "Title\nkind;body\ntext;a\n", r", line 2: no usable columns \(found 'kind', 'body'\)"),
        ("inside.csv", 'id,body\n1,"a\ntext\nb"\n', ", line 1: no usable columns.*--text_column"),
        ("header.csv", "text\n", " has no records"),
        ("hollow.csv", "id,text\n1,\n", ", line 2: 'text' is empty"),
        ("nul.csv", "text\na\0\n", " is a binary file"),
        ("cut.jsonl", JSONL + '{"prompt": "a\n' + JSONL, ", line 3: not valid JSON: a string is unclosed"),
        ("python.jsonl", "{'text': 'a'}", ", line 1: not valid JSON: expecting property name"),
        ("cut.json", ARRAY[:-2], ", line 3: not valid JSON: it ends too early"),
        ("inner.json", f'{{"data": [\n{FIRST},\n{{"a" 1}}]}}', ", line 3: not valid JSON"),
        ("two.json", f'{{"train": [{FIRST}],\n"test": [{SECOND}]}}', ": both 'train' and 'test'"),
        ("uneven.json", '{"prompt": ["a", "b"], "completion": ["c"]}', ": the columns .* the same rows"),
        ("values.json", '[["a", "b"]]', ", line 1, record 1: .* which names its columns"),
        ("cut.xlsx", workbook([["text"], ["a"]])[:-99], " is not an .xlsx workbook"),
        ("two.xlsx", workbook([["text"], ["a"]], [["text"], ["b"]]), ": the sheets '1' and '2' both hold"),
        ("other.xlsx", workbook([], [["body"], ["a"]]), r", sheet '2', row 1: no usable columns \(found 'b"),
        ("cut.zip", archive({"a.csv": CSV})[:-9], " cannot be read as a zip archive"),
        ("inner.zip", archive({"a.csv": CSV + "a,b,c"}), "/a.csv, line 5: 3 cells"),
        ("number.json", "[1]", ", line 1, record 1: a record must be a JSON object"),
        ("object.jsonl", '{"id": 1, "text": {"a": 1}}', ", line 1: 'text' holds an object"),
        ("twice.jsonl", '{"text": "a", "text": "b"}', ", line 1: two columns"),
        ("half.jsonl", '{"text": "\\ud83d"}', ", line 1: 'text' is not valid Unicode"),
        ("deep.json", "[" * 100_000, ", line 1: the JSON is nested too deeply"),
        ("mixed.jsonl", JSONL + '{"text": "a"}', ", line 3 gives text, but .*line 1 gives prompt/completion"),
        ("cut.parquet", parquet(ROWS)[:-9], " is not a valid Parquet file"),
        ("other.parquet", parquet([{"body": "a"}]), r": no usable columns \(found 'body'\)"),
    ),
)
def test_a_fault_is_one_line_with_its_place_and_cause(rows_of, name, content, match):
    with pytest.raises(InputError, match=name + match) as error:
        rows_of(name, content)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.csv", 'text\n"'), ("a.txt", "\n")]
)
def test_a_huge_record_is_refused_before_its_end(rows_of, name, start):
    # Had the reader reached the end, it would complain of the damaged gzip there.
    content = gzip.compress(start.encode()) + gzip.compress(b"a" * CHUNK) * 200 + b"damage"
    with pytest.raises(InputError, match=f"{name}.gz, line 2: .*limit of 16,777,216 characters"):
        rows_of(f"{name}.gz", content)


def test_a_huge_parquet_record_is_refused(rows_of):
    with pytest.raises(InputError, match="a.parquet, row 1: .*limit"):
        rows_of("a.parquet", parquet([{"text": "a" * (MAX_RECORD + 1)}]))


@pytest.mark.parametrize("form", ["[{}]", '{{"data": [{}]}}'])
def test_an_array_may_be_longer_than_the_limit(save, form):
    records = ",".join(f'{{"text": "{index:09999}"}}' for index in range(2000))
    rows = load_rows(Source((save("a.json", form.format(records)),)), "sft", streaming=True)
    assert [int(row["text"][-9:]) for row in rows] == list(range(2000))


@pytest.mark.parametrize(("name", "start", "row"), [("a.json", "[", '"{}",'), ("a.csv", "text\n", "{}\n")])
def test_memory_does_not_grow_with_the_file(save, tmp_path, name, start, row):
    path = save(name, start + row.format("a" * 9999) * 4000 + ("]" if start == "[" else ""))
    tracemalloc.start()
    try:
        write_tokens(tmp_path / "tokens", [path], context=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "tokens").stat().st_size == 40_000_000 and peak < 10_000_000


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize("task", ["sft", "text"])
def test_documentation_beside_tables_is_not_data(save, tmp_path, pattern, task):
    save("README.md", "# About"), save("set.LICENSE", "MIT")
    save("1.csv", "text\none\n"), save("2.jsonl", '{"text": "two"}')
    with pytest.warns(ThinwireWarning, match="README.md, .*set.LICENSE beside the tables"):
        rows = load_rows(Source((str(tmp_path / pattern),)), task, streaming=False)
    assert rows["text"] == ["one", "two"]


def test_other_files_in_a_folder_of_tables_are_accounted_for(save, tmp_path):
    save("a.csv", "text\none\n"), save("info.json", '{"rows": 1}'), save("notes.txt", "two")
    for task, texts, match in (("sft", ["one"], "passed over"), ("text", ["one", "two"], "reading")):
        with pytest.warns(ThinwireWarning) as notices:
            assert load_rows(Source((str(tmp_path),)), task, streaming=False)["text"] == texts
        assert str(notices[0].message).startswith(f"{match} {tmp_path}/notes.txt")
        assert "info.json, line 1: no usable columns" in str(notices[1].message)
