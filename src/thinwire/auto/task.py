"""What the user wants trained: how to make batches, run the model on one, and build the optimizer."""

import contextlib
import inspect
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate
from torch.utils.weak import WeakTensorKeyDictionary

from thinwire.auto.methods import require_known
from thinwire.optim import Muon

_PER_PARAMETER = ("params", "param_names")
_NEEDS = {
    "optim_args": "optim_func",
    "optim_param_func": "optim_func",
    "distributed_sampler_cls": "dataset",
    "sampler_seed": "dataset",
}


class Loader(DataLoader[Any]):
    def __iter__(self) -> Any:
        with torch.device("cpu"):  # it draws a seed on the default device
            return super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        """Shuffles anew, alike on all ranks."""
        for part in (self.sampler, self.batch_sampler, self.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)  # type: ignore[union-attr]


class _Sampler(DistributedSampler[Any]):
    def __iter__(self) -> Iterator[Any]:
        with torch.device("cpu"):  # its generator is there, whatever the default device
            return super().__iter__()


class _Turns(IterableDataset[Any]):
    """One rank's items of a stream. An unfinished last round is left out, so that all ranks end together."""

    def __init__(self, stream: Any, readers: int, reader: int) -> None:
        self._stream, self._readers, self._reader = stream, readers, reader

    def __iter__(self) -> Iterator[Any]:
        for turn in zip(*[iter(self._stream)] * self._readers, strict=False):
            yield turn[self._reader]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)


def map_tensors(change: Callable[[Tensor], Tensor], data: Any) -> Any:
    if isinstance(data, Tensor):
        return change(data)
    if isinstance(data, Mapping):
        changed = {key: map_tensors(change, value) for key, value in data.items()}
        with contextlib.suppress(TypeError):
            return type(data)(changed)  # type: ignore[call-arg]
        return changed
    if isinstance(data, tuple | list):
        items = [map_tensors(change, value) for value in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return data


def to_device(batch: Any, device: torch.device) -> Any:
    return map_tensors(
        lambda tensor: tensor.to(device, non_blocking=torch.device(device).type != "cpu"), batch
    )


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def leaves_of(roots: Iterable[Tensor]) -> set[Tensor]:
    """The tensors to which a backward pass from `roots` would give gradients."""
    seen: set[Any] = {None}
    waiting: list[Any] = [root.grad_fn for root in roots]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if type(node).__name__ == "AccumulateGrad"}


def on_each_gradient(params: Iterable[Tensor], method: Callable[[], None]) -> None:
    """Calls `method` when one of them gets a gradient, for as long as its object lives. FSDP does so too."""
    reference = weakref.WeakMethod(method)
    for param in params:
        if param.requires_grad:
            handle = param.register_post_accumulate_grad_hook(lambda _: (alive := reference()) and alive())
            weakref.finalize(method.__self__, handle.remove)  # type: ignore[attr-defined]


def first_loss(result: Any) -> Tensor:
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss_func must return a tensor, or a sequence that starts with one, not {result!r}")
    return loss


@contextlib.contextmanager
def own_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Gradients(contextlib.AbstractContextManager["Gradients"]):
    """Puts back those of the user's tensors that a loss reaches, such as a learnt temperature."""

    def __init__(self) -> None:
        self._earlier = WeakTensorKeyDictionary()

    def set_aside(self, loss: Tensor) -> None:
        for leaf in leaves_of([loss]):
            if leaf not in self._earlier:
                self._earlier[leaf], leaf.grad = leaf.grad, None

    def __exit__(self, *_: object) -> None:
        for leaf, gradient in list(self._earlier.items()):
            leaf.grad = gradient


@dataclass(frozen=True)
class Task:
    """See `auto_accelerate`."""

    device: torch.device
    optim_func: Callable[..., Optimizer] | None = None
    optim_args: Mapping[str, Any] = field(default_factory=dict)
    optim_param_func: Callable[[nn.Module], Any] | None = None
    loss_func: Callable[[Any, Any], Any] | None = None
    prepare_input: Callable[[Any, torch.device], Any] = to_device
    model_input_format: str | None = None
    find_unused_parameters: bool = False
    dataset: Any = None
    dataloader_args: Mapping[str, Any] = field(default_factory=dict)
    distributed_sampler_cls: Callable[..., Any] | None = None
    sampler_seed: int = 0
    sample_batch: Any = None
    batch_size: int | None = None
    scheduler: Callable[[Optimizer], Any] | None = None
    lacks: frozenset[str] = frozenset()  # what any rank does, so that all settle on the same methods
    is_rehearsal: bool = False

    def __post_init__(self) -> None:
        if self.model_input_format is not None:
            require_known("an input format", self.model_input_format, ["unpack_sequence", "unpack_dict"])
        if isinstance(self.optim_func, Optimizer):
            raise TypeError("optim_func is a class such as torch.optim.AdamW, not an optimizer built already")
        if isinstance(self.dataset, DataLoader):
            raise TypeError("dataset is a Dataset. To keep your own loader, pass sample_batch instead")
        for key in self.dataloader_args:
            require_known("an option of DataLoader", key, list(inspect.signature(DataLoader).parameters)[1:])
        if self.dataloader_args.get("batch_size", 1) is None:
            raise ValueError("batch_size=None is not supported: keep your own loader, and pass sample_batch")
        if not isinstance(self.global_batch, int) or self.global_batch < 1:
            raise ValueError(f"batch_size must be a whole number from 1 up, not {self.global_batch!r}")

    @property
    def global_batch(self) -> int:
        size = self.dataloader_args.get("batch_size", self.batch_size)
        return 1 if size is None else size

    @property
    def can_run(self) -> bool:
        # Reading from a stream could use it up.
        has_rows = self.dataset is not None and not isinstance(self.dataset, IterableDataset)
        return self.loss_func is not None and (self.sample_batch is not None or has_rows)

    def idle_options(self) -> Iterator[str]:
        """Says which arguments have no effect."""
        for name, needed in _NEEDS.items():
            if getattr(self, name) and getattr(self, needed) is None:
                yield f"{name} has no effect without {needed}"
        if self.batch_size not in (None, self.global_batch):
            yield "batch_size has no effect, since dataloader_args has its own"
        if self.distributed_sampler_cls and isinstance(self.dataset, IterableDataset):
            yield "distributed_sampler_cls has no effect on an IterableDataset"

    def obstacle_to(self, readers: int) -> str | None:
        if self.dataset is None or readers == 1:
            return None
        for key in ("sampler", "batch_sampler"):
            if self.dataloader_args.get(key) is not None:
                return f"a {key} would give every rank the same batches: use distributed_sampler_cls"
        if self.global_batch % readers:
            return f"batch_size is global, and {self.global_batch} does not divide among {readers} ranks"
        return None

    def loader(self, readers: int, reader: int) -> Loader | None:
        if self.dataset is None:
            return None
        options = dict(self.dataloader_args)
        if options.get("batch_sampler") is not None:
            return Loader(self.dataset, **options)
        options["batch_size"] = self.global_batch // readers
        if isinstance(self.dataset, IterableDataset):
            return Loader(_Turns(self.dataset, readers, reader) if readers > 1 else self.dataset, **options)
        if options.get("sampler") is None:
            settings: dict[str, Any] = {
                "num_replicas": readers,
                "rank": reader,
                "shuffle": bool(options.pop("shuffle", False)),
            }
            if self.sampler_seed:
                settings["seed"] = self.sampler_seed
            options["sampler"] = (self.distributed_sampler_cls or _Sampler)(self.dataset, **settings)
        return Loader(self.dataset, **options)

    def sample(self, readers: int) -> Any:
        """A batch of one rank's size."""
        if self.sample_batch is not None:
            return self.sample_batch
        if not (length := len(self.dataset)):
            raise ValueError("the dataset is empty")
        size = getattr(self.dataloader_args.get("batch_sampler"), "batch_size", self.global_batch // readers)
        rows = [self.dataset[index % length] for index in range(max(1, size))]
        return (self.dataloader_args.get("collate_fn") or default_collate)(rows)

    def forward(self, model: nn.Module, batch: Any) -> Any:
        if self.model_input_format == "unpack_dict":
            return model(**batch)
        return model(*batch) if self.model_input_format == "unpack_sequence" else model(batch)

    def optimizer(self, model: nn.Module) -> Optimizer | None:
        if self.optim_func is None:
            return None
        params = self.optim_param_func(model) if self.optim_param_func else None
        build = getattr(self.optim_func, "func", self.optim_func)  # of a partial
        tells_layers_apart = isinstance(build, type) and issubclass(build, Muon)
        default = model if tells_layers_apart else model.parameters()
        optimizer, own = self.optim_func(params or default, **self.optim_args), set(model.parameters())
        if own.isdisjoint(parameters_of(optimizer)):
            raise ValueError(
                "the optimizer has none of the model's parameters. Dry runs and sharding make new ones, so "
                "optim_func and optim_param_func must take them from their argument"
            )
        if self.is_rehearsal:  # any others are the user's real ones, such as those of a loss
            for group in optimizer.param_groups:
                kept = [index for index, param in enumerate(group["params"]) if param in own]
                group.update({key: [group[key][i] for i in kept] for key in group.keys() & _PER_PARAMETER})
        return optimizer
