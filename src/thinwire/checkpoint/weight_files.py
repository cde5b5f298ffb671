"""The weight files of a Hugging Face folder, written a tensor at a time.

The safetensors library wants all of a file's tensors in memory at once, which for most models is the
whole model. The format is only a JSON header and then the bytes, so it is written here.
"""

import json
import re
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.hashing import bytes_of

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
NUMBERED_FILE = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")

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


class WeightFiles:
    """Lays out files for tensors like `outlines`. Each must then be given to `write`, in any order."""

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
