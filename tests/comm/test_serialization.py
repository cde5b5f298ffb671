import pytest
import torch

from tests.support.ranks import same_bits
from thinwire import SoloGroup
from thinwire.comm import serialization
from thinwire.comm.serialization import Payload
from thinwire.errors import ExchangeError


def test_a_damaged_payload_is_noticed(monkeypatch):
    monkeypatch.setattr(serialization, "_CHUNK_BYTES", 2**22)

    class Tape(SoloGroup):
        def __init__(self, chunks=None):
            self.chunks, self.plays = chunks or [], bool(chunks)

        def broadcast(self, data, source=0):
            return data.copy_(self.chunks.pop(0)) if self.plays else self.chunks.append(data.clone())

    value = {
        "a": [torch.arange(2**21), torch.zeros(0), torch.tensor(1.5, dtype=torch.bfloat16)],
        "b": (None, b"x"),
    }
    Payload.of(value).send(tape := Tape())
    received = Payload.receive(Tape(list(tape.chunks)), 0).open()
    assert same_bits(received["a"], value["a"]) and received["b"] == value["b"]
    tape.chunks[2][5] ^= 1
    with pytest.raises(ExchangeError, match="arrived damaged"):
        Payload.receive(Tape(tape.chunks), 0)


def test_a_group_that_stages_elsewhere_returns_the_bytes_in_another_tensor():
    """As one with NCCL alone does."""
    chunks = []

    class Sending(SoloGroup):
        def broadcast(self, data, source=0):
            chunks.append(data.clone())

    class Staging(SoloGroup):
        def broadcast(self, data, source=0):
            data.zero_()
            return chunks.pop(0)

    Payload.of(torch.arange(5)).send(Sending())
    assert Payload.receive(Staging(), 0).open().tolist() == [0, 1, 2, 3, 4]
