"""64-bit fingerprints that are equal on every device. They catch accidents, not attacks."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

_CHUNK_BYTES = 2**24


def bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's elements in row-major order, as uint8. A view if the tensor is contiguous."""
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def hash_tensors(tensors: Iterable[Tensor]) -> int:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        data = bytes_of(tensor)
        for chunk in data.split(_CHUNK_BYTES) if len(data) > _CHUNK_BYTES else [data]:
            digest.update(chunk.cpu().numpy().data)
    return digest.intdigest()


def hash_json(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(value, sort_keys=True).encode())


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
