"""Data sets by hub name or folder, through `datasets`."""

import contextlib
import dataclasses
import functools
import json
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import datasets
import huggingface_hub
from datasets.utils.file_utils import xopen

from thinwire._utils.hashing import hash_json
from thinwire.data.files import DataFile, Location, expand_user
from thinwire.data.source import Source
from thinwire.data.tables.records import TableRecord, cells_of
from thinwire.data.tables.shapes import Shapes
from thinwire.errors import InputError, warn

RENAMED = {"openwebtext": "Skylion007/openwebtext"}
_BATCH = 64
_SAVED = "saved"  # the form of a folder from `save_to_disk`
_HUB_URL = re.compile(r"hf://datasets/(?P<repo_id>[^@]+)@(?P<revision>[^/]+)/(?P<filename>.+)")
# With any of these in its card, a table cannot be read without the card.
_CARD_OPTIONS = ("names", "header", "skiprows", "quotechar", "quoting", "escapechar", "comment", "field")


class Listing(NamedTuple):
    form: str  # the name of the builder in `datasets`, such as "csv" or "parquet"
    splits: dict[str, list[str]]  # the paths or URLs of each one's files


@dataclasses.dataclass(frozen=True)
class _RemoteFile:
    name: str

    def __str__(self) -> str:
        return self.name

    def open(self, mode: str) -> IO[bytes]:
        file: IO[bytes] = xopen(self.name, mode)  # it retries when the connection drops
        return file


def current_name(source: Source) -> str | None:
    is_renamed = source.hub in RENAMED and not Path(source.hub).is_dir()
    return RENAMED[str(source.hub)] if is_renamed else source.hub


def cache_folder(source: Source) -> Path:
    return expand_user(source.cache_dir or str(datasets.config.HF_DATASETS_CACHE)) / "thinwire"


def has_split(source: Source) -> bool:
    """Raises InputError if that cannot be known."""
    return source.split in listing(dataclasses.replace(source, hub=current_name(source))).splits


def listing(source: Source) -> Listing:
    with _explained(source):
        if any(Path(str(source.hub), name).is_file() for name in ("dataset_dict.json", "state.json")):
            return Listing(_SAVED, {name: [] for name in _saved_splits(source)})
        return _listing(source)


def text_files(source: Source, listed: Listing, *, streaming: bool) -> dict[str, list[DataFile]]:
    """The files of each split that `source.split` names, if they are better read by our own readers.

    `datasets` would turn "007" into 7, "NA" into nothing and a date into a timestamp.
    """
    form, splits = listed
    with _explained(source):
        is_local_text = form == "text" and Path(str(source.hub)).is_dir() and source.split in splits
        if form not in ("csv", "json") and not is_local_text:
            return {}
        names = list(splits) if source.split == "all" else re.findall(r"(?:^|\+)\s*([\w.]+)", source.split)
        if not names or not splits.keys() >= set(names):
            raise ValueError(f"its splits are {', '.join(splits)}")
        if streaming and source.split not in splits:
            raise ValueError("a stream is one whole split")
        return {name: [DataFile(_located(url, streaming), True) for url in splits[name]] for name in names}


def slices(source: Source, sizes: dict[str, int]) -> list[tuple[str, tuple[int, int]]]:
    """The split, start and end of each part of a `source.split` such as "train[:10%]+test"."""
    with _explained(source):
        parts = datasets.ReadInstruction.from_spec("+".join(sizes) if source.split == "all" else source.split)
        return [(part.splitname, (part.from_, part.to)) for part in parts.to_absolute(sizes)]


def _listing(source: Source) -> Listing:
    """What the hub lists is remembered, so that its downloaded files can be found without it."""
    memory = cache_folder(source) / f"{hash_json([source.hub, source.config, source.data_dir]):016x}.json"
    try:
        builder = datasets.load_dataset_builder(source.hub, source.config, **_options(source))
    except Exception as error:
        if not (memory.is_file() and (isinstance(error, ConnectionError) or _hub_trouble(error))):
            raise
        builder = None
    if builder is None or (builder.name == "cache" and memory.is_file()):
        warn(f"the hub cannot be reached, so the data set {source.hub} is read as it was last downloaded")
        return Listing(*json.loads(memory.read_text()))
    form = builder.name + (" with options" if _has_card_options(builder) else "")
    files = builder.config.data_files or dict.fromkeys(builder.info.splits or (), ())
    splits = {str(name): list(map(str, urls)) for name, urls in files.items()}
    if form in ("csv", "json") and not Path(str(source.hub)).is_dir():
        with contextlib.suppress(OSError):  # a stream needs no cache, and the others report it
            memory.parent.mkdir(parents=True, exist_ok=True)
            draft = memory.with_suffix(f".{uuid.uuid4().hex}")
            draft.write_text(json.dumps([form, splits]))
            draft.replace(memory)
    return Listing(form, splits)


def _has_card_options(builder: Any) -> bool:
    config = builder.config
    return any(getattr(config, name, None) != getattr(type(config), name, None) for name in _CARD_OPTIONS)


def _located(url: str, streaming: bool) -> Location:
    if not (parts := _HUB_URL.fullmatch(url)):
        return Path(url)
    if streaming:
        return _RemoteFile(url)
    return Path(huggingface_hub.hf_hub_download(**parts.groupdict(), repo_type="dataset"))


def load(source: Source, form: str, *, streaming: bool) -> Any:
    with _explained(source):
        if form == _SAVED:
            splits = _saved_splits(source)
            if source.split not in splits:
                raise ValueError(f"its splits are {', '.join(splits)}")
            return splits[source.split]
        load = functools.partial(datasets.load_dataset, source.hub, source.config, **_options(source))
        if form == "csv with options":  # pandas parses it, and must not guess types
            names = next(iter(next(iter(load(streaming=True).values()))))
            texts = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
            load = functools.partial(load, features=texts, na_filter=False)
        return load(split=source.split, streaming=streaming)


def in_row_groups(source: Source, dataset: datasets.IterableDataset) -> datasets.IterableDataset:
    """With a shard for each row group, if its files are Parquet."""
    with _explained(source):
        return dataset.reshard()


def _saved_splits(source: Source) -> dict[str, Any]:
    saved = datasets.load_from_disk(source.hub)
    return saved if isinstance(saved, dict) else {"train": saved}


def read_dataset(dataset: Any, source: Source, shapes: Shapes) -> Iterator[TableRecord]:
    name, row = f"{source.hub} ({source.split})", 1
    if dataset.column_names:  # a stream may not know them
        dataset = dataset.select_columns(shapes.select(name, dataset.column_names))
    with _explained(source):
        # Unlike `for row in dataset`, `iter` keeps every shard when it runs in a DataLoader's worker.
        for batch in dataset.iter(_BATCH):
            for values in zip(*batch.values(), strict=True):
                yield TableRecord(f"{name}, row {row}", cells_of(zip(batch, values, strict=True)))
                row += 1


def _options(source: Source) -> dict[str, Any]:
    return {"data_dir": source.data_dir, "cache_dir": source.cache_dir}


def _hub_trouble(error: BaseException | None) -> int | None:
    """The status with which the hub failed. Its clients wrap that in errors which say "not found"."""
    while error is not None:
        status: int = getattr(getattr(error, "response", None), "status_code", 0)
        if status >= 500 or status == 429:
            return status
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client, fsspec, pyarrow and datasets share no base class
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
        reason = " ".join(str(cause or error).split())[:300].rstrip(".") or type(error).__name__
        advice = "Check its name and the network"
        if status := _hub_trouble(error):
            reason, advice = f"the hub is in trouble (HTTP {status})", "Try again later"
        part = f", folder {source.data_dir!r}" if source.data_dir else ""
        raise InputError(
            f"the data set {source.hub!r} (split {source.split!r}{part}) could not be loaded: {reason}. "
            f"{advice}, or give local files with --train_file"
        ) from error
