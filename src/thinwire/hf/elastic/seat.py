"""Makes the Trainer and Accelerate believe that they are one process, so that only the group talks."""

import os
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from transformers import TrainingArguments

from thinwire.elastic import ElasticGroup
from thinwire.errors import warn


class Seat:
    """Stands in for `args.distributed_state`, from which the Trainer learns whether it logs and saves.

    Attributes:
        writes: while files are being written, whether this worker was chosen for its disk.
    """

    distributed_type = DistributedType.NO
    num_processes = 1

    def __init__(self, group: ElasticGroup, device: torch.device) -> None:
        self._group, self.device = group, device
        self.writes: bool | None = None

    @property
    def process_index(self) -> int:
        return self._group.rank if self._group.is_member else max(self._group.rank, 1)

    @property
    def local_process_index(self) -> int:
        if self.writes is None:
            return self.process_index
        return 0 if self.writes and self._group.is_member else 1

    def __reduce__(self) -> tuple[Any, ...]:
        """The Trainer pickles its arguments into each checkpoint, and a group cannot go there."""
        names = ("distributed_type", "num_processes", "process_index", "local_process_index", "device")
        return SimpleNamespace, (), {name: getattr(self, name) for name in names}


def take_seat(args: TrainingArguments, group: ElasticGroup) -> None:
    """A process group that `args` has made stays, unused: a script may well destroy it at its end."""
    device = args.device
    if args.world_size == 1 and device.type == "cuda" and "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    elif args.n_gpu > 1:
        warn(f"a worker uses one GPU, here {device}: choose it with CUDA_VISIBLE_DEVICES")
    args._n_gpu = min(args.n_gpu, 1)
    vars(args)["_setup_devices"] = device  # a cached property
    alone = {"num_processes": 1, "process_index": 0, "local_process_index": 0}
    PartialState._shared_state.update(alone, distributed_type=DistributedType.NO, backend=None, device=device)
    args.distributed_state = Seat(group, device)
