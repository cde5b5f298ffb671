"""A loop over epochs, as it was written for DDP."""

import collections

from torch import nn
from torch.utils.data import DataLoader

import thinwire
from tests.support.ranks import clones, noise

DATA, LR, EPOCHS = noise(62, 4, seed=0), 0.01, 4


def prefetching(loader, count):
    """As a DataLoader with workers does."""
    queue = collections.deque()
    for batch in loader:
        queue.append(batch)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue


class Loop:
    def __init__(self, group, batch_size=4, kind=thinwire.StreamingMuon, *, data=DATA, epochs=EPOCHS):
        self.sampler = thinwire.EpochSampler(data, batch_size, group, epochs=epochs)
        self.loader = DataLoader(data, batch_size=batch_size, sampler=self.sampler)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        self.optimizer = kind(self.model, lr=LR, group=group)
        self.calls = []  # the epoch, and the steps and rate before the call

    def run(self, *, each_batch=None, each_epoch=None, ahead=0, first=0, end=None, after_step=lambda: None):
        for epoch in range(first, end or self.sampler.epochs):
            self.sampler.set_epoch(epoch)
            for batch in prefetching(self.loader, ahead):
                self.calls.append((epoch, self.optimizer.steps, self.optimizer.param_groups[0]["lr"]))
                self.optimizer.zero_grad()
                self.model(batch).square().mean().backward()
                self.optimizer.step()
                if each_batch:
                    each_batch.step()
                after_step()
            if each_epoch:
                each_epoch.step()
        return self

    @property
    def weights(self):
        return clones(self.model.parameters())
