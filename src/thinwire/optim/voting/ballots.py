"""One worker's ballots under an agreed layout: sent in a step, or begun during the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from thinwire._utils.shards import largest_part, local
from thinwire._utils.tensors import upload
from thinwire.comm import Group
from thinwire.exchange import Bucket, Flag, Layout, Proposer, Vote, VoteSetup
from thinwire.kernels import Columns, Kernels, Slot, TallyRule, Voter
from thinwire.optim.signature import Signature, matches
from thinwire.optim.voting.overlap import Backward
from thinwire.optim.voting.slots import FusedDirection, Slots
from thinwire.sync import Aggregate, is_trained

BallotSource = Callable[[Bucket], Sequence[Slot]]
"""Gives the slots to take a bucket's signs from, each with its word."""


@dataclass(frozen=True)
class _EarlyVote:
    vote: Vote
    backward: Backward | None


class Ballots:
    """It lasts for as long as the members' agreement.

    Args:
        voting: those of `params` that take part.
        rules: how to tally, and in how many rounds.
        arrivals: the order of a streamed layout, among those that take part.
    """

    def __init__(
        self,
        direction: FusedDirection,
        kernels: Kernels,
        params: list[Tensor],
        voting: list[Tensor],
        rules: tuple[TallyRule, int],
        arrivals: list[int] | None,
    ) -> None:
        self.arrivals = arrivals
        self._direction, self._kernels, self.voting, self._rules = direction, kernels, voting, rules
        self._frozen = set(params) - set(voting)
        # Equal sizes on all shards, so that the copies of a tensor that they all hold toss the same coins.
        self._layout = Layout([largest_part(param) for param in voting], arrivals)
        self._signature: Signature | None = Signature(params)
        devices = {local(param).device for param in voting}
        self._device = devices.pop() if len(devices) == 1 else torch.device("cpu")
        self._setup: VoteSetup | None = None
        self._early: _EarlyVote | None = None

    def expire(self) -> None:
        """Marks the layout as stale. The next header asks for a new agreement, and no ballot counts."""
        self._signature = None

    def fits(self, params: list[Tensor], rules: tuple[TallyRule, int], backward: Backward | None) -> bool:
        """Whether the members agreed on these parameters, and on a layout that suits this step."""
        if rules != self._rules or (backward and not self._layout.is_streamed):
            return False
        return matches(self._signature, params) and not any(map(is_trained, self._frozen))

    def source(self, view: Slots, slots: Columns | None = None) -> BallotSource:
        """`slots` are those of all that vote. Without them, a bucket's are looked up when its turn comes."""

        def ballots(bucket: Bucket) -> Sequence[Slot]:
            params = list(map(self.voting.__getitem__, bucket.starts))
            if slots is not None:
                return self._direction.ballots(view, params, slots.placed(bucket.starts))
            placed = replace(view.columns(params), words=list(bucket.starts.values()))
            return self._direction.ballots(view, params, placed)

        return ballots

    def made_now(self, view: Slots, slots: Columns) -> BallotSource:
        """A source that has made all ballots already, in the parameters' order."""
        ballots = Columns.of(self._direction.ballots(view, self.voting, slots))
        return lambda bucket: ballots.placed(bucket.starts)

    def vote_among(self, group: Group, step: int, backward: Backward | None = None) -> tuple[Vote, bool]:
        """The vote to go on with, and whether its ballots so far, if any, came from `backward`."""
        early, self._early = self._early, None
        if early and early.vote.setup.group is group:
            return early.vote, early.backward is backward and early.vote.step == step
        if self._setup is None or self._setup.group is not group:
            self._setup = VoteSetup(group, self._layout, self._rules[0], self._device, self._rules[1])
        return Vote(self._setup, self._kernels, step), True

    def proposer(self, vote: Vote, source: BallotSource) -> Proposer:
        voter = vote.setup.voter(vote.step)

        def propose(bucket: Bucket, ballots: Tensor) -> Flag:
            try:
                return self._kernels.propose(source(bucket), ballots, bucket.position, voter)
            except BaseException:
                # Muon may run out of memory. The others are in this vote, so the next step must end it.
                self._early = _EarlyVote(vote, None)
                self.expire()
                raise

        return propose

    def tally_alone(self, source: BallotSource) -> tuple[list[Tensor], bool]:
        """Levels from 0 to 2 that a joiner can replay, and whether all values were finite.

        One bit cannot say zero. So a member that is alone casts two ballots whose coins are opposite.
        """
        levels, finite = [], []
        for bucket in self._layout.buckets:
            slots = Columns.of(source(bucket))
            slots = replace(slots, settings=[setting._replace(radius=0.0) for setting in slots.settings])
            ballots = torch.zeros(2, max(1, bucket.words), dtype=torch.int64, device="cpu")
            finite += [self._kernels.propose(slots, ballots[side], 0, Voter(side, 0, 1)) for side in range(2)]
            levels.append(self._kernels.tally(ballots, 0, 0, TallyRule.COUNT))
        return levels, all(finite)

    def apply(self, slots: Columns, result: Aggregate) -> list[int]:
        """Moves the parameters for which any member had a gradient, and returns their indices."""
        top_level, bitmap = result["details"]
        moved: list[int] = []
        lacking = ~int.from_bytes(bitmap, "little") & ((1 << len(slots)) - 1)
        for bucket, levels in zip(self._layout.buckets, result["tensors"], strict=True):
            starts = bucket.starts
            if lacking:
                starts = {index: word for index, word in starts.items() if not lacking >> index & 1}
            if starts:
                self._direction.apply(
                    self._kernels, slots.placed(starts), upload(levels, self._device), top_level
                )
                moved += starts
        return moved

    # For `overlap()`.

    def begin_early(self, view: Slots, rules: tuple[TallyRule, int], backward: Backward) -> bool:
        """Starts a vote, if it can, on the last one's group. A newer group may not be connected yet."""
        if self._setup is None or self._early or not self._layout.is_streamed:
            return False
        if not self.fits(view.params, rules, backward):  # the others may not know, and wait for our ballots
            self.expire()
        self._early = _EarlyVote(Vote(self._setup, self._kernels, view.step), backward)
        return True

    def continue_early(self, view: Slots, backward: Backward, *, wait: bool) -> None:
        assert self._early is not None
        vote = self._early.vote
        if backward.is_void or self._signature is None:
            self.expire()
            vote.abandon()
        while bucket := vote.next_early_bucket:
            params = [self.voting[index] for index in bucket.starts]
            if not backward.has_passed(params):
                break
            backward.join_streams()
            vote.pack(self.proposer(vote, self.source(view)))
            vote.send_early(wait=False)
            backward.seal(params)
        vote.send_early(wait=wait)

    def flush_early_buckets(
        self, group: Group, step: int, backward: Backward | None, source: BallotSource | None
    ) -> None:
        """Sends all of a streamed layout but its last bucket, however much had gone early."""
        if not self._layout.is_streamed:
            return
        if not (self._early and self._early.vote.setup.group is group):
            self._early = _EarlyVote(self.vote_among(group, step)[0], backward)
        vote = self._early.vote
        while vote.next_early_bucket:
            vote.pack(source and self.proposer(vote, source))
            vote.send_early(wait=False)
        vote.send_early(wait=True)
        vote.raise_if_failed()  # now, since what comes next would meet another member's ballots
