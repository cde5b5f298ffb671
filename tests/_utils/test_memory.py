import gc

import pytest
import torch

from thinwire._utils import memory
from thinwire._utils.memory import copy_like, empty, zeros

CPU, LENGTH = torch.device("cpu"), 2**17


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_copy_keeps_the_strides_and_can_be_saved(tmp_path, dtype):
    param = torch.empty(64, 64, 32, 32).to(memory_format=torch.channels_last)
    values = torch.randn(param.shape, generator=torch.Generator().manual_seed(0))
    torch.save(copy_like(param, values, dtype), tmp_path / "copy")
    copy = torch.load(tmp_path / "copy")
    assert copy.stride() == param.stride() and torch.equal(copy, values.to(dtype))


@pytest.fixture
def idle_bytes(monkeypatch):
    gc.collect()  # or another test's tensors could come in meanwhile
    monkeypatch.setattr(memory, "_idle", {})
    return lambda: sum(map(len, memory._idle.values()))


def test_memory_is_used_again_only_after_its_last_view_is_gone(idle_bytes):
    first = copy_like(like := torch.ones(LENGTH), like)
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    other = zeros(LENGTH, CPU)
    assert other.data_ptr() != address and view.all()
    del view
    again = zeros(LENGTH - 1, CPU)
    assert again.data_ptr() == address and not again.any() and not idle_bytes()


def test_idle_memory_has_a_limit_and_gives_way_to_other_sizes(monkeypatch, idle_bytes):
    monkeypatch.setattr(memory, "_MOST_IDLE_BYTES", 3 * 4 * LENGTH)
    tensors = [empty(LENGTH, CPU) for _ in range(5)]
    tensors.clear()
    assert idle_bytes() == 3 * 4 * LENGTH
    tensors.append(empty(2 * LENGTH, CPU))
    assert idle_bytes() == 4 * LENGTH
