"""Of a tensor that a joiner has with other values, only the pieces that differ are sent.

That pays where training leaves parts of a tensor as they were, such as the rows of unused tokens.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from thinwire._utils.deferred import deferred
from thinwire._utils.hashing import bytes_of
from thinwire._utils.spool import Spool
from thinwire.comm.agreement import describe_tensor

_PIECE_BYTES = 2**14  # its hash takes 8

Patch = list[Tensor]  # the numbers of whole pieces, their bytes, and the bytes after the last whole piece


def describe_pieces(held: Mapping[str, Tensor]) -> dict[str, list[Any]]:
    """On the joiner, for the tensors that differ."""
    large = {name: tensor for name, tensor in held.items() if tensor.nbytes >= 2 * _PIECE_BYTES}
    return {name: [describe_tensor(t), _hashes(_split(bytes_of(t).cpu())[0])] for name, t in large.items()}


def patch_for(described: list[Any] | None, tensor: Tensor, spool: Spool) -> Patch | None:
    """On the donor. None if the joiner has no piece of it."""
    if described is None or described[0] != describe_tensor(tensor):
        return None
    pieces, rest = _split(bytes_of(tensor).cpu())
    if len(numbers := (_hashes(pieces) != described[1]).nonzero().flatten()) == len(pieces):
        return None
    return [numbers, spool.keep(pieces[numbers]), rest.clone()]


def patched(held: Tensor, patch: Patch) -> Tensor:
    """The donor's tensor. `held` stays as it is."""

    def make() -> Tensor:
        result = held.detach().to("cpu", copy=True).contiguous()
        (pieces, rest), (numbers, their_pieces, their_rest) = _split(bytes_of(result)), patch
        pieces.index_copy_(0, numbers, their_pieces)
        rest.copy_(their_rest)
        return result

    return deferred(held, make, device="cpu")


def _split(data: Tensor) -> tuple[Tensor, Tensor]:
    end = len(data) - len(data) % _PIECE_BYTES
    return data[:end].view(-1, _PIECE_BYTES), data[end:]


def _hashes(pieces: Tensor) -> Tensor:
    hashes = np.array([xxhash.xxh3_64_intdigest(piece.data) for piece in pieces.numpy()], np.uint64)
    return torch.from_numpy(hashes.view(np.int64))
