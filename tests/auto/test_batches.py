"""How the loader divides the data among the ranks."""

import pytest
import torch
from torch.utils.data import IterableDataset

from tests.auto.runs import BATCH, accelerate, dataset
from tests.support.pool import on_ranks


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(21))


def reading(rank, source, methods):
    options = {"batch_size": BATCH, "shuffle": not isinstance(source, Stream)}
    loader = accelerate(dataset=source, dataloader_args=options, load_strategy=methods)[1].dataloader
    epochs = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([batch.tolist() for batch in loader])
    return epochs


def test_the_loader_splits_a_global_batch_but_not_within_a_tensor_group():
    ranks = on_ranks(4, reading, list(range(16)), [("parallel_mode", ([("tensor", 2), ("data", 2)], None))])
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3] and ranks[0][0] != ranks[0][1]
    assert sorted(torch.tensor([ranks[0][0], ranks[2][0]]).flatten().tolist()) == list(range(16))
    assert len(ranks[0][0][0]) == BATCH / 2


def test_a_stream_gives_every_rank_as_many_batches():
    first, second = (epochs[0] for epochs in on_ranks(2, reading, Stream(), []))
    assert first == [[0, 2, 4, 6], [8, 10, 12, 14], [16, 18]]
    assert second == [[1, 3, 5, 7], [9, 11, 13, 15], [17, 19]]


def uneven(rank):
    with pytest.raises(ValueError, match="3 does not divide among 2"):
        accelerate(dataset=dataset(), dataloader_args={"batch_size": 3}, load_strategy=[])
    return True


def test_a_batch_that_does_not_divide_is_refused():
    assert all(on_ranks(2, uneven))
