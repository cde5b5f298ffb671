import os
from pathlib import Path

import pytest
import torch

from tests.support.allocations import Allocations
from tests.support.ranks import clones, noise, same_bits
from thinwire._utils import spool


@pytest.fixture(autouse=True)
def no_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 0)
    monkeypatch.setattr(spool, "_SPARE_BYTES", 0)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_copies_take_no_memory_and_outlast_their_originals():
    tensors = [noise(256, 128, seed=0).T, noise(300, 200, seed=1).bfloat16(), torch.arange(2**14)]
    expected, kept = clones(tensors), spool.Spool()
    with Allocations() as allocations:
        copies = list(map(kept.keep, tensors))
    for tensor in tensors:
        tensor.zero_()
    assert allocations.held == 0 and same_bits(clones(copies), expected)


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs Linux")
def test_the_file_has_no_name_and_goes_with_its_last_tensor(tmp_path):
    def open_files():
        return sum(str(tmp_path) in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())

    copy = spool.Spool().keep(torch.ones(2**15))
    assert open_files() == 1 and not list(tmp_path.iterdir()) and copy.sum() == 2**15
    del copy
    assert open_files() == 0


@pytest.mark.parametrize("fault", ["GB free", "No such file"])
def test_without_a_disk_copies_stay_in_memory_with_one_warning(monkeypatch, tmp_path, caplog, fault):
    if fault == "GB free":
        monkeypatch.setattr(spool, "_SPARE_BYTES", 2**62)
    else:
        monkeypatch.setenv("TMPDIR", str(tmp_path / "gone"))
    tensors = [noise(2**15, seed=seed) for seed in range(2)]
    assert same_bits(list(map(spool.Spool().keep, tensors)), tensors)
    assert caplog.text.count("Set TMPDIR") == 1 and fault in caplog.text
