"""The weight files of a Hugging Face folder, read a slice at a time and written a tensor at a time."""

import json
import os
import pickle
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from thinwire._utils.hashing import bytes_of
from thinwire.errors import CheckpointError, first_line

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
NUMBERED_FILE = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
NAMES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
Region = tuple[slice, ...]
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class UnknownFileError(CheckpointError):
    """The hub gave no answer, and its cache does not say whether the file exists."""


def find_files(source: str | os.PathLike[str]) -> list[Path]:
    if (path := _first_file(source)).suffix != ".json":
        return [path]
    try:
        parts = sorted(set(json.loads(path.read_text())["weight_map"].values()))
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


def read_regions(path: Path, regions: Iterable[tuple[str, Region]]) -> Iterator[Tensor]:
    if path.suffix != ".safetensors":
        tensors = _map_archive(path)
        yield from (tensors[key][region] for key, region in regions)
        return
    for key, region in regions:
        # Pages that were read count as this process's memory until the file is closed.
        with safe_open(path, "pt") as file:
            yield file.get_slice(key)[region] if region else file.get_tensor(key)


def _map_archive(path: Path) -> Mapping[str, Tensor]:
    try:
        entries = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"{path} is not an archive of plain tensors from torch 1.6 or later. Convert it to safetensors"
        ) from error
    return {key: entry for key, entry in entries.items() if torch.is_tensor(entry)}


class WeightWriter:
    """Lays out files for tensors like `outlines`. Each must then be given to `write`, in any order.

    The safetensors library wants all of a file's tensors in memory at once, which for most models is the
    whole model. The format is only a JSON header and then the bytes, so it is written here.
    """

    def __init__(self, folder: Path, outlines: dict[str, Tensor], max_file_bytes: int) -> None:
        self._places: dict[str, tuple[Path, int]] = {}
        files = _split(outlines, max_file_bytes)
        for number, tensors in enumerate(files, 1):
            name = SINGLE_FILE if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
            self._write_header(folder / name, tensors)
        if len(files) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in outlines.values())},
                "weight_map": {name: path.name for name, (path, _) in self._places.items()},
            }
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def write(self, name: str, tensor: Tensor) -> None:
        path, offset = self._places[name]
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(bytes_of(tensor).cpu().numpy().data)

    def _write_header(self, path: Path, tensors: dict[str, Tensor]) -> None:
        fields: dict[str, Any] = {}
        end = 0
        # Widest first, which aligns them all: the format allows no gaps.
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
            if tensor.dtype not in _DTYPES:
                raise ValueError(f"{name} has dtype {tensor.dtype}, which safetensors cannot hold")
            span = [end, end + tensor.nbytes]
            fields[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
            end += tensor.nbytes
        text = json.dumps({"__metadata__": {"format": "pt"}, **fields}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        header = struct.pack("<Q", len(text)) + text
        path.write_bytes(header)
        self._places.update({name: (path, len(header) + f["data_offsets"][0]) for name, f in fields.items()})


def _split(outlines: dict[str, Tensor], max_file_bytes: int) -> list[dict[str, Tensor]]:
    files: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, tensor in outlines.items():
        if files[-1] and filled + tensor.nbytes > max_file_bytes:
            files.append({})
            filled = 0
        files[-1][name] = tensor
        filled += tensor.nbytes
    return files
