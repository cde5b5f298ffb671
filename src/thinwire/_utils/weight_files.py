"""The weight files of a Hugging Face folder, found on disk or on the hub, and read a slice at a time."""

import json
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from thinwire.errors import CheckpointError, first_line

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
NAMES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")


class UnknownFileError(CheckpointError):
    """The hub gave no answer, and its cache does not say whether the file exists."""


def find_files(source: str | os.PathLike[str]) -> list[Path]:
    if (path := _first_file(source)).suffix != ".json":
        return [path]
    try:
        parts = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is not an index of weights: {error!r}") from error
    paths = {part: fetch(source, part) for part in parts}
    if absent := [part for part, found in paths.items() if found is None]:
        raise CheckpointError(f"{source} lacks {absent[0]}, which its index lists")
    return [found for found in paths.values() if found is not None]


def _first_file(source: str | os.PathLike[str]) -> Path:
    try:
        path = next(filter(None, (fetch(source, name) for name in NAMES)), None)
    except UnknownFileError:  # the cache may hold the weights under a later name
        from huggingface_hub import try_to_load_from_cache

        for name in NAMES:
            if isinstance(cached := try_to_load_from_cache(str(source), name), str):
                return Path(cached)
        raise
    if path is None:
        raise CheckpointError(f"found none of {', '.join(NAMES)} in {source}")
    return path


def fetch(source: str | os.PathLike[str], name: str) -> Path | None:
    """None only if the file is known not to exist."""
    if Path(source).is_dir():
        path = Path(source, name)
        if path.is_symlink() and not path.exists():  # as in a copy of a cache's snapshot
            raise CheckpointError(f"{path} is a link to {path.readlink()}, which is missing")
        return path if path.is_file() else None
    if not isinstance(source, str) or Path(source).is_absolute() or Path(source).exists():
        raise CheckpointError(f"{source} is not a folder")
    try:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
    except ImportError as error:
        raise CheckpointError(f"{source} is not a folder, and a hub name needs thinwire[hf]") from error
    try:
        return Path(hf_hub_download(source, name))
    except errors.LocalEntryNotFoundError as error:
        if try_to_load_from_cache(source, name) is not None:  # it remembers an earlier "not found"
            return None
        raise UnknownFileError(
            f"{source} is not a folder, and its {name} is not cached and could not be asked for: "
            f"{first_line(error.__cause__ or error)}"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # the hub's own, and those of whichever HTTP client it uses
        raise CheckpointError(
            f"{source} is not a folder, and the hub did not give its {name}: {error}"
        ) from error


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    if path.suffix != ".safetensors":
        return {key: tuple(tensor.shape) for key, tensor in _map_archive(path).items()}
    try:
        with safe_open(path, "pt") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from error


def read_slices(path: Path, wanted: Iterable[tuple[str, tuple[slice, ...]]]) -> Iterator[Tensor]:
    if path.suffix != ".safetensors":
        tensors = _map_archive(path)
        yield from (tensors[key][slices] for key, slices in wanted)
        return
    for key, slices in wanted:
        # Pages that were read count as this process's memory until the file is closed.
        with safe_open(path, "pt") as file:
            yield file.get_slice(key)[slices] if slices else file.get_tensor(key)


def _map_archive(path: Path) -> Mapping[str, Tensor]:
    try:
        entries = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"{path} is not an archive of plain tensors from torch 1.6 or later. Convert it to safetensors"
        ) from error
    return {key: entry for key, entry in entries.items() if torch.is_tensor(entry)}
