"""Replaces the model in a Hugging Face folder, so that a whole one opens at every instant.

A reader starts from the file that config.json names, or else from the single weight file, or else from the
index. Only replacing one of those three is atomic. So while files with equal names are being replaced,
readers are sent to a second set of names for the new weights.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thinwire._utils import system
from thinwire._utils.weight_files import INDEX_FILE, SINGLE_FILE
from thinwire.checkpoint.durable import draft_in, flush, flush_tree, write_atomically
from thinwire.checkpoint.exporting.writer import NUMBERED_FILE

_CONFIG = "config.json"
_INTERIM = re.compile(r"interim(\.export-[0-9a-f]{8})\..+")


@contextlib.contextmanager
def replacing_model(root: Path) -> Iterator[Path]:
    """Gives an empty folder to write a model in. If the block succeeds, its files replace those in `root`.

    The earlier model's weight files are removed, and other files in `root` are left alone.
    """
    with draft_in(root) as draft:
        yield draft
        flush_tree(draft)
        _publish(draft, root)


def _publish(draft: Path, root: Path) -> None:
    new = {path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()}
    _redirect_readers(draft, root, new)
    starts = [name for name in (INDEX_FILE, SINGLE_FILE) if name in new]
    for name in (*sorted(new - {*starts, _CONFIG}), *starts):
        _move(draft, root, name)
    if starts == [INDEX_FILE]:
        _remove(root / SINGLE_FILE)
    if _CONFIG in new:
        _move(draft, root, _CONFIG)
        if "generation_config.json" not in new:
            _remove(root / "generation_config.json")
    if starts == [SINGLE_FILE]:
        _remove(root / INDEX_FILE)
    for path in list(root.iterdir()) if starts else ():
        if interim := _INTERIM.fullmatch(path.name):
            # Replicas may export to one folder at once.
            if interim[1] == draft.name or not (root / interim[1]).exists():
                _remove(path)
        elif NUMBERED_FILE.fullmatch(path.name) and path.name not in new:
            _remove(path)


def _redirect_readers(draft: Path, root: Path, new: set[str]) -> None:
    has_weights = not new.isdisjoint((INDEX_FILE, SINGLE_FILE))
    config, old_config = draft / _CONFIG, root / _CONFIG
    changes_config = _CONFIG in new and old_config.exists() and old_config.read_bytes() != config.read_bytes()
    if not has_weights or not (changes_config or (INDEX_FILE in new and (root / INDEX_FILE).exists())):
        return

    def interim(name: str) -> str:
        return f"interim{draft.name}.{name}"

    def link(name: str) -> None:
        try:
            (root / interim(name)).hardlink_to(draft / name)
        except OSError:  # FAT and most mounted buckets have no links
            shutil.copyfile(draft / name, root / interim(name))
            flush(root / interim(name))

    start = INDEX_FILE if INDEX_FILE in new else SINGLE_FILE
    index = json.loads((draft / INDEX_FILE).read_bytes()) if start == INDEX_FILE else {}
    try:
        for name in set(index["weight_map"].values()) if index else [SINGLE_FILE]:
            link(name)
    except OSError:
        for path in root.glob(interim("*")):
            path.unlink()
        raise
    flush(root)
    if index:
        index["weight_map"] = {tensor: interim(name) for tensor, name in index["weight_map"].items()}
    if changes_config:
        if index:
            _write_json(root / interim(INDEX_FILE), index)
        _write_json(old_config, {**json.loads(config.read_bytes()), "transformers_weights": interim(start)})
    if index:
        _write_json(root / INDEX_FILE, index)


def _write_json(path: Path, value: Any) -> None:
    write_atomically(path, lambda temporary: temporary.write_text(json.dumps(value)))


def _move(draft: Path, root: Path, name: str) -> None:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    system.despite_readers((draft / name).replace, root / name)
    flush((root / name).parent)  # so that a power cut keeps this order


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    flush(path.parent)
