"""The step of an elastic member that is alone: plain Lion's, in a form that a joiner can replay."""

from dataclasses import replace

import torch

from thinwire.exchange import Layout
from thinwire.kernels import Kernels, Slot, TallyRule, Voter
from thinwire.optim.voting.ballots import BallotSource
from thinwire.optim.voting.decision import Decision


def decide_alone(kernels: Kernels, layout: Layout, slots: list[Slot], source: BallotSource) -> Decision:
    """One bit cannot say zero. So it casts two ballots whose coins are opposite, and takes their mean."""
    levels, finite = [], []
    for bucket in layout.buckets:
        placed = [_with_plain_signs(source(index), word) for index, word in bucket.starts.items()]
        ballots = torch.zeros(2, max(1, bucket.words), dtype=torch.int64, device="cpu")
        finite += [kernels.propose(placed, ballots[side], 0, Voter(side, 0, 1)) for side in range(2)]
        levels.append(kernels.tally(ballots, 0, 0, TallyRule.COUNT))
    if not all(finite):
        return Decision(non_finite=[0])
    has_gradient = sum(1 << index for index, slot in enumerate(slots) if slot.grad is not None)
    return Decision(
        levels=levels, top_level=2, has_gradient=has_gradient.to_bytes(len(slots) // 8 + 1, "little")
    )


def _with_plain_signs(slot: Slot, word: int) -> Slot:
    return replace(slot, word=word, coefficients=slot.coefficients._replace(radius=0.0))
