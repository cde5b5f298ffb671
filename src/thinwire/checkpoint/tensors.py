"""The safetensors files of a snapshot."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from thinwire.checkpoint.durable import write_atomically


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    storages, separate = set(), {}
    for name, tensor in tensors.items():
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        # safetensors refuses views of one buffer.
        separate[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    write_atomically(path, lambda temporary: save_file(separate, temporary, metadata))


class TensorFiles:
    """Reads tensors by name from several files."""

    def __init__(self, paths: list[Path]) -> None:
        self._files: list[Any] = [safe_open(path, framework="pt") for path in paths]
        self._file_of = {name: file for file in self._files for name in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def metadata(self, key: str) -> Any:
        return json.loads(self._files[0].metadata()[key])

    def read(self, name: str) -> Tensor:
        """The result may be mapped from the file."""
        tensor: Tensor = self._file_of[name].get_tensor(name)
        return tensor
