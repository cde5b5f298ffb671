"""The header, against the table in docs/explanation/vote.md."""

import struct
from unittest import mock

import pytest
import torch

from thinwire.exchange import Activity, Header, Standing

CPU = torch.device("cpu")


def test_its_words_are_the_documented_ones():
    header = Header(Activity.LOAD, 12, 2**64 - 1, 5, Standing.ANOMALOUS, 0.5, 640, has_gradient=2**64 + 3)
    words = header.encode(CPU, parameters=65)
    assert struct.unpack("<5Qd3Q", words.numpy().tobytes()) == (3, 12, 2**64 - 1, 5, 2, 0.5, 640, 3, 1)
    assert Header.decode(words) == header and len(words) == Header.words(65)


@pytest.mark.parametrize(("members", "sent"), [(2, b""), (3, b"ab" + bytes(150))])
def test_a_report_is_sent_only_among_three_or_more(members, sent):
    words = Header(Activity.STEP, has_gradient=5, report=b"ab").encode(CPU, parameters=3, members=members)
    assert words[7:-1].numpy().tobytes() == sent and words[-1] == 5 and len(words) == Header.words(3, members)
    assert Header.decode(words, members=members) == Header(Activity.STEP, has_gradient=5, report=sent)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("own", [0, 3, 5])
@pytest.mark.parametrize("is_current", [True, False])
@pytest.mark.parametrize("is_finite", [True, False])
def test_the_highest_standing_that_applies_is_sent(is_finite, is_current, own, on_device):
    unless = [(torch.tensor(is_finite), Standing.NON_FINITE), (torch.tensor(is_current), Standing.OUTDATED)]
    with mock.patch.object(torch.Tensor, "is_cpu", not on_device):
        words = Header(Activity.STEP, standing=Standing(own)).encode(CPU, unless=unless)
    assert words[4] == max(own, 0 if is_finite else 3, 0 if is_current else 4)
