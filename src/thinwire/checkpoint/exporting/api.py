"""Export to an ordinary Hugging Face folder. Weights are gathered and written a layer at a time."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinwire._utils.deferred import resolved
from thinwire._utils.shards import is_sharded
from thinwire.checkpoint import state
from thinwire.checkpoint.exporting.conventions import conventions_of
from thinwire.checkpoint.exporting.publishing import replacing_model
from thinwire.checkpoint.exporting.writer import WeightWriter
from thinwire.comm.same_call import MeshWorkers
from thinwire.errors import CheckpointError

_EXPORT = "thinwire.export()"


def export(
    path: str | os.PathLike[str],
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    tokenizer: Any = None,
    max_file_bytes: int = 5 * 10**9,
) -> None:
    """Writes the model as a folder that `from_pretrained` opens, or for a plain module just its safetensors.

    Every rank of a sharded model's mesh must call it, and the first one writes. Other replicas need not
    call it, and a model that is not sharded involves no other worker. Nobody holds the whole model.
    PEFT and quantized models are refused.

    Args:
        path: a folder, made if need be. An earlier export in it is replaced once this one is whole.
        model: bare, sharded, or wrapped by DDP or torch.compile. It is not changed.
        dtype: what floating-point tensors are cast to. None keeps each one's own.
        tokenizer: saved beside the model. Anything with `save_pretrained` will do.
        max_file_bytes: the most tensor data in one file. A larger tensor gets a file to itself.

    Raises:
        ThinwireError: on all ranks of the mesh, if the folder could not be written, or a weight would
            overflow in float16.

    Examples:
        >>> export(folder, torch.nn.Linear(4, 1), dtype=torch.bfloat16)
        >>> [file.name for file in folder.iterdir()]
        ['model.safetensors']
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a floating-point type such as torch.bfloat16, not {dtype!r}")
    if not isinstance(max_file_bytes, int) or max_file_bytes < 1:
        raise ValueError(f"max_file_bytes must be a whole number from 1 up, not {max_file_bytes!r}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must have save_pretrained(), which a {type(tokenizer).__name__} lacks")
    weights = _exportable_weights(model)
    conventions, mesh = conventions_of(state.unwrap(model)), MeshWorkers(weights.values())
    mesh.require_same_call(_EXPORT)
    batches = conventions.batches(weights)
    root, replacing = Path(path), contextlib.ExitStack()
    on_first_rank = partial(_on_first_rank, mesh, root)
    files: WeightWriter

    def dtype_of(tensor: Tensor) -> torch.dtype:
        return dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype

    def outline(names: list[str]) -> dict[str, Tensor]:
        shells = {n: torch.empty(weights[n].shape, dtype=dtype_of(weights[n]), device="meta") for n in names}
        return conventions.convert(shells)

    def begin() -> None:
        nonlocal files
        if root.is_file():
            raise ValueError(f"{root} is a file, and an export is a folder")
        outlines = {name: tensor for batch in batches for name, tensor in outline(batch).items()}
        for name, tensor in outline([name for batch in batches for name in batch]).items():
            if name not in outlines or outlines[name].shape != tensor.shape:
                raise ValueError(f"{name} is fused from distant layers: use save_pretrained() for this model")
        draft = replacing.enter_context(replacing_model(root))
        conventions.write_settings(draft, dtype)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        files = WeightWriter(draft, outlines, max_file_bytes)

    def write(tensors: dict[str, Tensor]) -> None:
        cast = {name: _cast(name, tensor, dtype_of(tensor)) for name, tensor in tensors.items()}
        for name, tensor in conventions.convert(cast).items():
            files.write(name, tensor)

    with replacing:
        on_first_rank(begin)
        for batch in batches:
            on_first_rank(partial(write, {name: _gather(resolved(weights[name])) for name in batch}))
        on_first_rank(replacing.close)


def _on_first_rank(mesh: MeshWorkers, root: Path, action: Callable[[], None]) -> None:
    """All ranks wait for `action`, and raise if it fails."""
    problem, cause = None, None
    if all(axis.rank == 0 for axis in mesh.axes):
        try:
            action()
        except Exception as error:
            problem, cause = str(error) or type(error).__name__, error
    for axis in mesh.axes:
        problem = axis.share(_EXPORT, problem)[0]
    if problem is not None:
        raise CheckpointError(f"the model was not exported to {root}: {problem}") from cause


def _exportable_weights(model: nn.Module) -> dict[str, Tensor]:
    weights = state.weights_of(model)
    for name, value in weights.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise ValueError(f"{name} is not a dense tensor, so safetensors cannot hold it")
        if value.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values to export")
    return weights


def _gather(tensor: Any) -> Tensor:
    # An offloaded shard must return to the device that its mesh communicates on.
    whole: Tensor = tensor.to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor
    return whole


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype)
    if dtype == torch.float16 != tensor.dtype and (cast.isinf() & tensor.isfinite()).any():
        raise ValueError(f"{name} has values too large for float16: export it as bfloat16 or float32")
    return cast
