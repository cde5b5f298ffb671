"""One worker's ballots under an agreed layout: sent in a step, or begun during the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.comm import Group
from thinwire.comm.shards import largest_part, local
from thinwire.comm.staging import upload
from thinwire.exchange import Bucket, Flag, Layout, Poll, Proposer, Vote
from thinwire.kernels import Kernels, Slot, Voter
from thinwire.optim.voting.decision import Decision
from thinwire.optim.voting.overlap import Backward
from thinwire.optim.voting.proposal import Proposal
from thinwire.optim.voting.signature import matches, signature_of

BallotSource = Callable[[int], Slot]
"""Gives the slot to take signs from, for the i-th parameter that votes."""


@dataclass(frozen=True)
class _HeadStart:
    vote: Vote
    backward: Backward | None


class Caster:
    """It lasts for as long as the members' agreement.

    Args:
        voting: for each parameter, whether it takes part.
        arrivals: the order of a streamed layout, among those that do.
    """

    def __init__(
        self, kernels: Kernels, proposal: Proposal, voting: list[bool], arrivals: list[int] | None
    ) -> None:
        self.voting, self.arrivals = voting, arrivals
        self.params = [param for param, votes in zip(proposal.params, voting, strict=True) if votes]
        # Equal sizes on all shards, so that the copies of a tensor that they all hold toss the same coins.
        self.layout = Layout([largest_part(param) for param in self.params], arrivals)
        self._kernels, self._rule, self._rounds = kernels, proposal.rule, proposal.rounds
        self._signature: list[object] | None = list(signature_of(proposal.params))
        devices = {local(param).device for param in self.params}
        self._device = devices.pop() if len(devices) == 1 else torch.device("cpu")
        self._poll: Poll | None = None
        self._head_start: _HeadStart | None = None

    def expire(self) -> None:
        """For good: the next header asks for a new agreement, so no ballot before it counts."""
        self._signature = None

    def fits(self, proposal: Proposal) -> bool:
        """Whether the members agreed on these parameters, and on a layout that suits the proposal."""
        if (proposal.rule, proposal.rounds) != (self._rule, self._rounds):
            return False
        if (proposal.backward and not self.layout.is_streamed) or not matches(
            self._signature, proposal.params
        ):
            return False
        return not any(
            not votes and is_trained(p) for p, votes in zip(proposal.params, self.voting, strict=True)
        )

    def begin_early(self, proposal: Proposal) -> bool:
        """Among the members of the last vote, since others may not be connected yet on all workers."""
        if self._poll is None or self._head_start or not self.layout.is_streamed:
            return False
        if not self.fits(proposal):  # the others may not know, and wait for our ballots
            self.expire()
        self._head_start = _HeadStart(Vote(self._poll, self._kernels, proposal.step), proposal.backward)
        return True

    def continue_early(self, proposal: Proposal, *, wait: bool = False) -> None:
        assert self._head_start is not None and proposal.backward is not None
        vote, backward = self._head_start.vote, proposal.backward
        if backward.is_void or self._signature is None:
            self.expire()
            vote.abandon()
        while bucket := vote.next_early_bucket:
            params = [self.params[index] for index in bucket.starts]
            if not backward.has_passed(params):
                break
            backward.join_streams()
            vote.pack(self.proposer(vote, self.source(proposal)))
            vote.send_early(wait=False)
            backward.seal(params)
        vote.send_early(wait=wait)

    def vote_among(self, group: Group, step: int, backward: Backward | None = None) -> tuple[Vote, bool]:
        """The vote to go on with, and whether its ballots so far, if any, came from `backward`."""
        head_start, self._head_start = self._head_start, None
        if head_start and head_start.vote.poll.group is group:
            return head_start.vote, head_start.backward is backward and head_start.vote.step == step
        if self._poll is None or self._poll.group is not group:
            self._poll = Poll(group, self.layout, self._rule, self._device, self._rounds)
        return Vote(self._poll, self._kernels, step), True

    def catch_up(self, group: Group, proposal: Proposal, source: BallotSource | None) -> None:
        """Sends all of a streamed layout but its last bucket, however much had gone early."""
        if self.layout.is_streamed:
            kept = (
                self._head_start if self._head_start and self._head_start.vote.poll.group is group else None
            )
            vote = self.vote_among(group, proposal.step)[0]
            self._head_start = kept or _HeadStart(vote, proposal.backward)
            while vote.next_early_bucket:
                vote.pack(source and self.proposer(vote, source))
                vote.send_early(wait=False)
            vote.send_early(wait=True)
            vote.raise_if_failed()  # now, since what comes next would meet another member's ballots

    def source(self, proposal: Proposal, slots: Sequence[Slot] | None = None) -> BallotSource:
        def ballot(index: int) -> Slot:
            param = self.params[index]
            return proposal.ballot_of(param, proposal.slot_of(param) if slots is None else slots[index])

        return ballot

    def proposer(self, vote: Vote, source: BallotSource) -> Proposer:
        voter = Voter(vote.step, vote.poll.group.rank, vote.poll.group.size)

        def propose(bucket: Bucket, ballots: Tensor) -> Flag:
            try:
                slots = [_placed(source(index), word) for index, word in bucket.starts.items()]
                return self._kernels.propose(slots, ballots, bucket.position, voter)
            except BaseException:
                # Muon may run out of memory. The others are in this vote, so the next step must end it.
                self._head_start = _HeadStart(vote, None)
                self.expire()
                raise

        return propose

    def apply(self, slots: list[Slot], decision: Decision) -> None:
        has_gradient = int.from_bytes(decision["has_gradient"], "little")
        for bucket, levels in zip(self.layout.buckets, decision["levels"], strict=True):
            if moving := [
                _placed(slots[i], word) for i, word in bucket.starts.items() if has_gradient >> i & 1
            ]:
                self._kernels.apply(moving, upload(levels, self._device), decision["top_level"])


def is_trained(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def _placed(slot: Slot, word: int) -> Slot:
    slot.word = word
    return slot
