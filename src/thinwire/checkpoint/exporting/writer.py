"""Writes the weight files of a Hugging Face folder, a tensor at a time."""

import json
import re
from pathlib import Path

from torch import Tensor

from thinwire._utils.tensors import in_batches
from thinwire._utils.weight_files import INDEX_FILE, SINGLE_FILE
from thinwire.checkpoint.format.tensor_files import write_header, write_values

NUMBERED_FILE = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


class WeightWriter:
    """Lays out files for tensors like `outlines`. Each must then be given to `write`, in any order."""

    def __init__(self, folder: Path, outlines: dict[str, Tensor], max_file_bytes: int) -> None:
        self._places: dict[str, tuple[Path, int]] = {}
        files = in_batches(outlines, max_file_bytes) or [{}]
        for number, tensors in enumerate(files, 1):
            name = SINGLE_FILE if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
            offsets = write_header(folder / name, tensors, {"format": "pt"})
            self._places.update({key: (folder / name, offset) for key, offset in offsets.items()})
        if len(files) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in outlines.values())},
                "weight_map": {name: path.name for name, (path, _) in self._places.items()},
            }
            (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def write(self, name: str, tensor: Tensor) -> None:
        write_values(*self._places[name], tensor)
