"""Writes and reads safetensors files a tensor at a time.

The safetensors library wants all of a file's tensors in the host's memory at once, which for most models is
the whole model. The format is only a JSON header and then the bytes, so it is written here.
"""

import contextlib
import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, TensorSpec, safe_open
from torch import Tensor

from thinwire._utils.hashing import bytes_of

_MAPPED_BYTES = 2**24


def save_file(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """The tensors may be views of one buffer, on any device, or `Deferred`."""
    for name, offset in write_header(path, tensors, metadata).items():
        write_values(path, offset, tensors[name])


def write_header(
    path: Path, outlines: Mapping[str, Tensor], metadata: dict[str, str] | None
) -> dict[str, int]:
    """Begins a file for tensors of these shapes and dtypes, and returns where each one's values belong."""
    fields: dict[str, Any] = {}
    end = 0
    # Widest first, which aligns them all: the format allows no gaps.
    for name, tensor in sorted(outlines.items(), key=lambda item: -item[1].element_size()):
        dtype = str(tensor.dtype).removeprefix("torch.")
        try:
            spec = TensorSpec(dtype=dtype, shape=tensor.shape, data_ptr=0, data_len=0)
        except SafetensorError as error:
            raise ValueError(f"{name} has dtype {tensor.dtype}, which safetensors cannot hold") from error
        fields[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    first = {} if metadata is None else {"__metadata__": metadata}
    text = json.dumps(first | fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    path.write_bytes(header)
    return {name: len(header) + field["data_offsets"][0] for name, field in fields.items()}


def write_values(path: Path, offset: int, tensor: Tensor) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes_of(tensor).cpu().numpy().data)


class TensorFile:
    """Its tensors are mapped, so only the slices that are used leave the disk."""

    def __init__(self, path: Path) -> None:
        self._path, self._mapped = path, 0
        self._file: Any = safe_open(path, framework="pt")
        self._passing: Any = None
        self.names = set(self._file.keys())

    def tree(self) -> Any:
        return json.loads(self._file.metadata()["tree"])

    def get(self, name: str) -> Tensor:
        """What is read of it stays in the process's memory for as long as the file is open."""
        tensor: Tensor = self._file.get_tensor(name)
        return tensor

    def get_briefly(self, name: str) -> Tensor:
        """From a mapping that is soon replaced, which gives its pages back."""
        if self._passing is None or self._mapped > _MAPPED_BYTES:
            self._passing, self._mapped = self._file, 0
            # A run that saves meanwhile may remove this snapshot. The first mapping outlasts that.
            with contextlib.suppress(OSError, RuntimeError, SafetensorError):
                self._passing = safe_open(self._path, framework="pt")
        tensor: Tensor = self._passing.get_tensor(name)
        self._mapped += tensor.nbytes
        return tensor
