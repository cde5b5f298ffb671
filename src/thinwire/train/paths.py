"""The paths among a run's options. A resume may come from another directory, or another host."""

import glob
import hashlib
import os
from pathlib import Path
from typing import Any

from thinwire.data.files import expand_user

# Of all programs. A model or a dataset_name may also be a name on the hub.
MODEL_OPTIONS = ("model", "model_name", "model_name_or_path", "config_name", "tokenizer_name")
_FILE_OPTIONS = ("data", "train_file", "validation_file")
PATH_OPTIONS = (*MODEL_OPTIONS, *_FILE_OPTIONS, "dataset_name")
_MODEL_FILES = ("*.safetensors", "*model*.bin", "*config.json", "tokenizer.json")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def locations_of(options: dict[str, Any]) -> dict[str, str]:
    """By each path as it was typed, its absolute form. A link keeps its name, which may tell its format."""
    paths = {text: expand_user(text) for name in PATH_OPTIONS for text in _listed(options.get(name))}
    return {text: str(path.parent.resolve() / path.name) for text, path in paths.items() if _exists(text)}


def relocated(options: dict[str, Any], locations: dict[str, str]) -> dict[str, Any]:
    """Recorded options, with paths that hold in the current directory."""

    def find(text: str) -> str:
        place = locations.get(text, text)
        is_here = os.path.realpath(expand_user(text)) == os.path.realpath(place)
        has_moved_here = not _exists(place)
        return text if _exists(text) and (is_here or has_moved_here) else place

    paths = {name: options[name] for name in PATH_OPTIONS if options.get(name)}
    return options | {
        name: find(v) if isinstance(v, str) else list(map(find, v)) for name, v in paths.items()
    }


def looks_like_a_path(text: str) -> bool:
    """Whether its start rules out a name on the hub."""
    return text.startswith((".", "~")) or bool(Path(text).anchor)


def missing_paths(name: str, value: Any) -> list[str]:
    """Those of an option that lead nowhere, and cannot be names on the hub."""
    texts = _listed(value) if name in PATH_OPTIONS else []
    return [t for t in texts if (name in _FILE_OPTIONS or looks_like_a_path(t)) and not _exists(t)]


def is_same_input(name: str, recorded: Any, given: Any) -> bool:
    """For an option whose two values are spelled differently."""
    theirs, ours = (_listed(value) if name in PATH_OPTIONS else [] for value in (recorded, given))

    def is_same(old: str, new: str) -> bool:
        if not _exists(new):
            return False
        if name in MODEL_OPTIONS and _exists(old):
            return model_identity(old) == model_identity(new)
        if name in MODEL_OPTIONS and missing_paths(name, old):  # it has moved, and nothing is left to compare
            return True
        # Version 1 of the record does not say in which directory its paths were typed.
        return str(expand_user(new).resolve()).endswith(f"/{os.path.normpath(old).lstrip('./')}")

    return len(theirs) == len(ours) > 0 and all(map(is_same, theirs, ours))


def model_identity(name: str) -> str:
    """Equal for copies of a model's folder, wherever they are. It reads only samples of a large file."""
    files = sorted({path for pattern in _MODEL_FILES for path in expand_user(name).glob(pattern)})
    digest = hashlib.sha256()
    for path in filter(Path.is_file, files):
        size = path.stat().st_size
        digest.update(os.fsencode(f"{path.name} {size}"))
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"a folder with checksum {digest.hexdigest()[:16]}" if files else name


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _exists(text: str) -> bool:
    path = str(expand_user(text))
    return os.path.lexists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH207
