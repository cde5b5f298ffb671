"""The limit on pinned memory, and on a GPU the order and the lifetimes of the copies."""

import pytest
import torch

from tests.support.ranks import noise
from thinwire._utils import side_stream
from thinwire._utils.side_stream import await_downloads, pinned_like, start_download, start_upload
from thinwire.errors import ThinwireWarning

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BUSY_CYCLES = 2**31  # about a second


def test_pinned_memory_counts_against_the_limit_until_its_last_view_is_gone(monkeypatch):
    pinned = []
    monkeypatch.setattr(side_stream, "_pin", lambda size: pinned.append(size) or torch.UntypedStorage(size))
    monkeypatch.setattr(side_stream, "_pinned_bytes", {})
    monkeypatch.setattr(side_stream, "MOST_PINNED_BYTES", 2000)
    side_stream._warn_of_limit.cache_clear()
    like = torch.zeros(10, 15, dtype=torch.bfloat16).T
    view = pinned_like(like, torch.float32).detach()
    assert (view.shape, view.stride(), view.dtype) == (like.shape, like.stride(), torch.float32)
    with pytest.warns(ThinwireWarning, match="pinned memory"):  # 600 bytes take 1024
        assert pinned_like(view).shape == like.shape
    assert pinned == [600]
    del view
    pinned_like(like, torch.float32)
    assert pinned == [600, 600]


@pytest.mark.gpu
@needs_a_gpu
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_copies_keep_their_values_and_hold_up_no_thread(has_own_stream):
    values, device = noise(2**10, 2**10, seed=0).T, torch.device("cuda", 0)
    with torch.cuda.stream(torch.cuda.Stream(device) if has_own_stream else None):
        weights = values.to(device)
        for cycles in (0, BUSY_CYCLES):  # the first time, allocations and loading kernels may wait
            ones = [pinned_like(values).fill_(1) for _ in range(2)]
            torch.cuda._sleep(cycles)
            before = start_download(weights * 2)
            torch.empty_like(weights).fill_(torch.nan)  # it would get the memory that the download reads
            result = weights - start_upload(ones.pop(), device)
            start_upload(ones.pop().fill_(torch.nan), device)  # and this one what the subtraction reads
            assert not (cycles and torch.cuda.current_stream(device).query())
            await_downloads()
            assert before.is_pinned() and torch.equal(before, values * 2)
            assert torch.equal(result.cpu(), values - 1)
            del before, result
