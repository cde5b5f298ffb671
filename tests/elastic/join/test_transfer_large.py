"""States that are too large for a second copy in memory, or that the joiner has in part."""

from functools import partial

import pytest
import torch

from tests.support.allocations import Allocations
from tests.support.fleet import Worker, assert_identical, train, train_until, wait_until
from tests.support.joining import has_members, hold_first_offer, pace, record_offers
from tests.support.ranks import clones, momenta, same_bits
from thinwire._utils import deferred, spool
from thinwire.comm import serialization
from thinwire.elastic.join import transfer
from thinwire.errors import ExchangeError

LAYER = 4 * 192**2  # bytes
deep = partial(Worker, shapes=[(192, 192)] * 24)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 0)
    monkeypatch.setattr(spool, "_SPARE_BYTES", 0)
    monkeypatch.setattr(serialization, "_CHUNK_BYTES", 100_001)  # so that values straddle chunks
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_neither_side_holds_a_copy_of_the_state(fleet, monkeypatch):
    peaks = {}

    def watch(owner, name):
        def watched(*args, plain=getattr(owner, name)):  # noqa: B008
            with Allocations() as allocations:
                result = plain(*args)
            peaks.setdefault(name, []).append(allocations.peak - allocations.held * (owner is transfer))
            return result

        monkeypatch.setattr(owner, name, watched)

    monkeypatch.setattr(deferred, "LEAST_BYTES", 2**10)  # steps too
    watch(transfer.Transfer, "offer_copy")
    watch(transfer.Transfer, "_send_offer")
    watch(transfer, "_take_offer")  # which also makes the joiner's momentum
    [first] = train(fleet.found(1, worker=deep), 2)
    pace([first])
    joiner = fleet.add(first, worker=deep)
    offers = record_offers(joiner)
    hold_first_offer(joiner, lambda: wait_until(lambda: first.steps > joiner.steps + 1))
    train_until(fleet.workers, has_members(2), more=0)
    assert_identical(fleet.workers)
    assert [len(names) for names in offers] == [24, 0] and all(m.any() for m in momenta(joiner.optimizer))
    assert len(peaks) == 3 and max(map(max, peaks.values())) < 6 * LAYER, peaks


def test_a_transfer_that_breaks_off_leaves_the_joiner_as_it_was(fleet, monkeypatch):
    [first] = train(fleet.found(1, worker=deep), 2)
    pace([first])
    joiner, fills, unchanged = fleet.add(first, worker=deep), [], []
    before, fill, load = clones(joiner.params), serialization._Incoming.fill, joiner.group.tracked.load

    def break_off(self, tensor):
        fills.extend([1] * (tensor.nbytes == LAYER))
        if len(fills) == 12:
            fills.append(1)
            raise ExchangeError("Connection reset by peer")
        return fill(self, tensor)

    monkeypatch.setattr(serialization._Incoming, "fill", break_off)
    joiner.group.tracked.load = lambda *args: (
        unchanged.append(same_bits(before, joiner.params)),
        load(*args),
    )
    train_until(fleet.workers, has_members(2), more=0)
    assert_identical(fleet.workers)
    assert unchanged[0] and len(fills) >= 13 + 24


def test_only_the_rows_that_differ_are_sent(fleet, caplog):
    def make(group, seed):
        worker = Worker(group, 0, shapes=[(1025, 1025)], weight_decay=0.0)

        def use_few_rows(step):
            worker.params[0].grad[8:-1] = 0

        worker.before_step = use_few_rows
        return worker

    [first] = train(fleet.found(1, worker=make), 3)
    pace([first])
    joiner = fleet.add(first, worker=make)
    assert not torch.equal(joiner.params[0][-1], first.params[0][-1])  # which ends after the last whole piece
    train_until(fleet.workers, has_members(2), more=0)
    assert_identical(fleet.workers)
    # The bf16 momentum is 2.1 MB, and the weights are 4.2.
    assert "fetching 6.3 MB" in caplog.text and "only 2.2 MB of that differed" in caplog.text
