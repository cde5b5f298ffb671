"""One pass over a stream, through the loader's processes."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from thinwire._utils.hashing import hash_json
from thinwire.hf.data.position import Reading, data_seed


def read_pass(stream: Any, epoch: int, reading: Reading, args: TrainingArguments) -> Iterator[Any]:
    def chunks(index: int) -> Any:
        part = stream if reading.parts == 1 else stream.shard(num_shards=reading.parts, index=index)
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
        elif isinstance(getattr(part, "generator", None), torch.Generator):
            part.generator.manual_seed(epoch)  # as Accelerate does, so that all workers shuffle alike
        options = {**loader_options(args, epoch), "num_workers": reading.processes, "pin_memory": False}
        if not reading.processes:
            options |= {"prefetch_factor": None, "multiprocessing_context": None}
        return DataLoader(part, reading.chunk, collate_fn=list, **options)

    for turn in itertools.zip_longest(*map(chunks, range(reading.parts)), fillvalue=()):
        yield from itertools.chain(*turn)


def loader_options(args: TrainingArguments, place: int) -> dict[str, Any]:
    return {
        "num_workers": args.dataloader_num_workers,
        "pin_memory": args.dataloader_pin_memory,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": args.dataloader_multiprocessing_context,
        # Without one, each new loader would take a number from the generator that dropout uses.
        "generator": torch.Generator().manual_seed(hash_json([data_seed(args), place]) % 2**63),
    }
