"""A source's rows as a `datasets` data set, streamed or cached on disk."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from thinwire._utils.hashing import hash_file, hash_json
from thinwire.data.files import DataFile, find_files
from thinwire.data.formats import plain
from thinwire.data.reader import RowReader, batches
from thinwire.data.source import Source, Task
from thinwire.data.tables.records import missing_extra
from thinwire.data.tables.shapes import Shapes
from thinwire.data.tables.templates import Row
from thinwire.errors import InputError, warn

try:
    import datasets
    import filelock
    import pyarrow

    from thinwire.data import hub
    from thinwire.data.parts import StreamFiles
except ImportError as error:
    raise missing_extra("loading a data set") from error

_MAX_HASHED = 2**26  # bytes
_BATCH_CHARACTERS, _BATCH_ROWS = 2**22, 1000


def load_rows(
    source: Source,
    task: Task,
    *,
    streaming: bool,
    keep_linebreaks: bool = True,
    overwrite_cache: bool = False,
) -> datasets.Dataset | datasets.IterableDataset:
    """Returns a data set of the source's rows in order, with only the task's columns.

    Without streaming, the rows are converted once to Arrow, in the folder `thinwire` under `cache_dir` or
    `HF_DATASETS_CACHE`. An edited file makes a new entry, and old entries stay until you delete them.

    Args:
        source: the files or the hub data set.
        task: "text" gives `text` and `ends_document`. "sft" gives `text`, `prompt` and `completion`, or
            `messages`. "preference" gives `prompt`, `chosen` and `rejected`.
        streaming: read the source anew on each pass, in place of caching it as Arrow.
        keep_linebreaks: for "text", whether the lines of a plain text file keep their ends, or get spaces.
        overwrite_cache: convert the source again even if it has not changed.

    Raises:
        InputError: the data cannot be used. A stream raises for its first row now, and for others
            when it reaches them.

    Examples:
        ```python
        source = Source(files=("tickets/*.csv",), columns=Columns(prompt="Subject", completion="Reply"))
        rows = load_rows(source, "sft", streaming=False)
        ```
    """
    source, splits, dataset, reader = _open(source, task, streaming, keep_linebreaks)
    rows = functools.partial(_rows, source, splits, dataset, reader)

    if streaming:
        features = _features(next(rows(notify=lambda _: None)))
        return datasets.IterableDataset.from_generator(functools.partial(rows, streaming=True), features)
    code = [_stamp(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    if dataset is None:
        files = list(chain(*splits.values()))
    else:
        files = [DataFile(Path(file["filename"]), named=True) for file in dataset.cache_files]
    stamps = [(str(file.path), file.named, _stamp(Path(str(file.path)))) for file in files]
    content = [stamps, source.split, getattr(dataset, "_fingerprint", None)]
    key = hash_json([code, content, task, keep_linebreaks, vars(source.columns)])
    return _cached(rows, hub.cache_folder(source) / f"{key:016x}", overwrite_cache)


def load_files(source: Source, task: Task, *, keep_linebreaks: bool = True) -> StreamFiles:
    """The stream that `load_rows` gives, to be read a file at a time."""
    source, splits, dataset, reader = _open(source, task, True, keep_linebreaks)
    return StreamFiles(source, splits.get(source.split, []), dataset, reader(streaming=True))


def _open(
    source: Source, task: Task, streaming: bool, keep_linebreaks: bool
) -> tuple[Source, dict[str, list[DataFile]], Any, Callable[..., RowReader]]:
    """Returns the first arguments of `_rows`."""
    if bool(source.files) == bool(source.hub):
        raise InputError("give either local files (--train_file) or a data set's name (--dataset_name)")
    if (name := hub.current_name(source)) != source.hub:
        warn(f"the data set {source.hub} is now called {name}, so that is loaded")
        source = dataclasses.replace(source, hub=name)
    lines = functools.partial(plain.lines, keep_linebreaks=keep_linebreaks)
    cut = lines if task == "text" else plain.paragraphs
    reader = functools.partial(RowReader, Shapes(task, source.columns), cut)
    if source.files:
        splits = {source.split: find_files(source.files, Path(source.exclude) if source.exclude else None)}
    else:
        splits = hub.text_files(source, listed := hub.listing(source), streaming=streaming)
    dataset = None if splits else hub.load(source, listed.form, streaming=streaming)
    return source, splits, dataset, reader


def _rows(
    source: Source,
    splits: dict[str, list[DataFile]],
    dataset: Any,
    new_reader: Callable[..., RowReader],
    **options: Any,
) -> Iterator[Row]:
    """Starts a pass over `dataset`, or if that is None over the files of `splits`."""
    reader, name = new_reader(**options), ", ".join(source.files) or str(source.hub)
    if dataset is not None:
        return reader.read_records(hub.read_dataset(dataset, source, reader.shapes), name)
    if source.split in splits:
        return reader.read_files(splits[source.split], name)
    counter = new_reader(notify=lambda _: None)
    sizes = {name: sum(1 for _ in counter.records_in(files)) for name, files in splits.items()}
    slices = (islice(reader.records_in(splits[name]), *span) for name, span in hub.slices(source, sizes))
    return reader.read_records(chain.from_iterable(slices), f"{name} ({source.split})")


def _stamp(path: Path) -> str:
    """A small file can be rewritten within one tick of the clock, so only its content tells."""
    try:
        status = path.stat()
        if status.st_size <= _MAX_HASHED:
            return hash_file(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _features(row: Row) -> datasets.Features:
    string = datasets.Value("string")
    types = {str: string, bool: datasets.Value("bool"), list: [{"role": string, "content": string}]}
    return datasets.Features({name: types[type(value)] for name, value in row.items()})


def _cached(rows: Callable[..., Iterator[Row]], folder: Path, overwrite: bool) -> datasets.Dataset:
    table, account = folder / "rows.arrow", folder / "notices.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            if overwrite or not (table.exists() and account.exists()):
                unfinished = folder / "rows.unfinished"
                notices: list[str] = []
                try:
                    _write_arrow(rows(notify=notices.append), unfinished)
                    account.write_text(json.dumps(notices))
                    unfinished.replace(table)
                finally:
                    unfinished.unlink(missing_ok=True)
            notices, dataset = json.loads(account.read_text()), datasets.Dataset.from_file(str(table))
    except OSError as error:
        raise InputError(
            f"the cache {folder} cannot be written ({error.strerror or error}): set HF_DATASETS_CACHE to "
            "another folder, or use --streaming"
        ) from error
    for notice in notices:  # rows that were left out of the cache are left out of every run that uses it
        warn(notice)
    return dataset


def _write_arrow(rows: Iterator[Row], path: Path) -> None:
    first = next(rows)
    schema = _features(first).arrow_schema
    with pyarrow.ipc.new_stream(str(path), schema) as writer:
        for batch in batches(chain([first], rows), _BATCH_CHARACTERS, _BATCH_ROWS):
            writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, schema))
