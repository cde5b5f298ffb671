"""Writes the weight files of a Hugging Face folder, a tensor at a time."""

import json
import re
import struct
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, TensorSpec
from torch import Tensor

from thinwire._utils.hashing import bytes_of
from thinwire._utils.tensors import in_batches
from thinwire._utils.weight_files import INDEX_FILE, SINGLE_FILE

NUMBERED_FILE = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


class WeightWriter:
    """Lays out files for tensors like `outlines`. Each must then be given to `write`, in any order.

    The safetensors library wants all of a file's tensors in memory at once, which for most models is the
    whole model. The format is only a JSON header and then the bytes, so it is written here.
    """

    def __init__(self, folder: Path, outlines: dict[str, Tensor], max_file_bytes: int) -> None:
        self._places: dict[str, tuple[Path, int]] = {}
        files = in_batches(outlines, max_file_bytes) or [{}]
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
            dtype = str(tensor.dtype).removeprefix("torch.")
            try:
                spec = TensorSpec(dtype=dtype, shape=tensor.shape, data_ptr=0, data_len=0)
            except SafetensorError as error:
                raise ValueError(f"{name} has dtype {tensor.dtype}, which safetensors cannot hold") from error
            span = [end, end + tensor.nbytes]
            fields[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": span}
            end += tensor.nbytes
        text = json.dumps({"__metadata__": {"format": "pt"}, **fields}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        header = struct.pack("<Q", len(text)) + text
        path.write_bytes(header)
        self._places.update({name: (path, len(header) + f["data_offsets"][0]) for name, f in fields.items()})
