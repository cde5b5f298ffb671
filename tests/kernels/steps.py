"""Whole steps on one backend, to compare with the reference."""

import dataclasses
import itertools

import torch

from tests.kernels.slots import DTYPES, assert_same_bits, random_words
from thinwire.kernels import Kernels, TallyRule, Voter, codes

FP32, BF16, FP16 = DTYPES
REFERENCE = Kernels("reference")
COMMON_KINDS = [(FP32, FP32, False), (BF16, BF16, True)]
VOTER, POSITION = Voter(7, 2, 5), 2**33


def mapped(slots, function):
    """The slots with `function` of each tensor."""
    return [
        dataclasses.replace(
            slot,
            **{
                field.name: function(getattr(slot, field.name))
                for field in dataclasses.fields(slot)
                if isinstance(getattr(slot, field.name), torch.Tensor)
            },
        )
        for slot in slots
    ]


def moved(slots, device):
    return mapped(slots, lambda tensor: tensor.to(device, copy=True))


def whole_step(kernels, slots, words, device):
    """Every kernel once. Returns all that they answered."""
    ballots = random_words(4, words).to(device)
    finite = [kernels.gradients_finite(slots), bool(kernels.propose(slots, ballots[1], POSITION, VOTER))]
    levels = kernels.tally(ballots, POSITION, VOTER.step, TallyRule.MAJORITY)
    kernels.apply(slots, levels, 1)
    kernels.local_step(slots)
    return finite, ballots.tolist(), levels.tolist()


def compare_steps(kernels, device, expected, words, slots=None):
    slots = moved(expected, device) if slots is None else slots
    assert whole_step(kernels, slots, words, device) == whole_step(REFERENCE, expected, words, "cpu")
    assert_same_bits(moved(slots, "cpu"), expected)


def in_8_bits(slots, draws=(2**62 + 5, 7)):
    for slot, draw in zip(slots, itertools.cycle(draws)):
        (slot.exp_avg, slot.scales), slot.draw = codes.encode(slot.exp_avg, 0.5), draw
    return slots
