"""Divides the user's dataset among the ranks, and moves batches to the device."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from thinwire.auto.settings import require_known
from thinwire.errors import warn


@dataclass(frozen=True)
class Batches:
    """The arguments of `auto_accelerate` that describe the data. A reader is a rank with its own batches."""

    dataset: Any = None
    dataloader_args: Mapping[str, Any] = field(default_factory=dict)
    distributed_sampler_cls: Callable[..., Any] | None = None
    sampler_seed: int = 0
    sample_batch: Any = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.dataset, DataLoader):
            raise TypeError("dataset is a Dataset. To keep your own loader, pass sample_batch instead")
        for key in self.dataloader_args:
            require_known("an option of DataLoader", key, list(inspect.signature(DataLoader).parameters)[1:])
        if self.dataloader_args.get("batch_size", 1) is None:
            raise ValueError("batch_size=None is not supported: keep your own loader, and pass sample_batch")
        if not isinstance(self.global_batch, int) or self.global_batch < 1:
            raise ValueError(f"batch_size must be a whole number from 1 up, not {self.global_batch!r}")
        for name in ("distributed_sampler_cls", "sampler_seed"):
            if getattr(self, name) and self.dataset is None:
                warn(f"{name} has no effect without dataset")
        if self.batch_size not in (None, self.global_batch):
            warn("batch_size has no effect, since dataloader_args has its own")
        if self.distributed_sampler_cls and isinstance(self.dataset, IterableDataset):
            warn("distributed_sampler_cls has no effect on an IterableDataset")

    @property
    def global_batch(self) -> int:
        size = self.dataloader_args.get("batch_size", self.batch_size)
        return 1 if size is None else size

    @property
    def has_sample(self) -> bool:
        """A stream gives none, since reading from it could use it up."""
        return self.sample_batch is not None or not isinstance(self.dataset, IterableDataset | None)

    def require_divisible(self, readers: int) -> None:
        if self.dataset is None or readers == 1:
            return
        for key in ("sampler", "batch_sampler"):
            if self.dataloader_args.get(key) is not None:
                raise ValueError(
                    f"a {key} would give every rank the same batches: use distributed_sampler_cls"
                )
        if (size := self.global_batch) % readers:
            raise ValueError(f"batch_size is global, and {size} does not divide among {readers} ranks")

    def loader(self, readers: int, reader: int) -> "Loader | None":
        if self.dataset is None:
            return None
        options = dict(self.dataloader_args)
        if options.get("batch_sampler") is not None:
            return Loader(self.dataset, **options)
        options["batch_size"] = self.global_batch // readers
        if isinstance(self.dataset, IterableDataset):
            return Loader(
                _RoundRobin(self.dataset, readers, reader) if readers > 1 else self.dataset, **options
            )
        if options.get("sampler") is None:
            settings: dict[str, Any] = {"num_replicas": readers, "rank": reader}
            settings["shuffle"] = bool(options.pop("shuffle", False))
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


class _RoundRobin(IterableDataset[Any]):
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
