"""A vote as the transaction sees it: send the ballots, receive the result, and apply it."""

import functools
import operator
from collections.abc import Callable
from itertools import repeat
from typing import TYPE_CHECKING, Any

from torch import Tensor

from thinwire._utils.hashing import hash_json, hash_tensors
from thinwire.comm import Group, describe_workers
from thinwire.errors import ThinwireError
from thinwire.exchange import Activity, Flag, Header, Standing, Vote
from thinwire.kernels import Columns, Slot
from thinwire.optim.loss_scale import Scaling
from thinwire.optim.voting.ballots import BallotSource
from thinwire.optim.voting.overlap import OUTDATED
from thinwire.optim.voting.slots import RESIDUAL
from thinwire.sync import Aggregate, Outcome, Proposal
from thinwire.sync.conduct import conduct_in
from thinwire.sync.join_state import settings_of

if TYPE_CHECKING:
    from thinwire.optim.voting.replica import VotingReplica


class VoteProposal(Proposal):
    """One worker's part in one vote."""

    def __init__(self, replica: "VotingReplica", scaling: Scaling, on_end: Callable[[bool], None]) -> None:
        assert replica.ballots is not None
        self._replica, self._ballots, self._on_end = replica, replica.ballots, on_end
        self._view = view = replica.slots(scaling.factor, with_gradients=not replica.has_just_joined)
        self._factor, self._overflowed = scaling.factor, scaling.overflowed and not replica.has_just_joined
        self.name, self.expects_overflows = f"step {view.step + 1}", scaling.is_active
        self.admits_joiners = fits = self._ballots.fits(view.params, replica.rules, replica.backward)
        self._slots = view.columns(replica.shared) if fits else Columns.of([])
        self._source: BallotSource | None = None
        if fits:
            # A ballot may take a collective among the shards, and they do not all retry equally often.
            source = self._ballots.made_now if replica.replicas.site.size > 1 else self._ballots.source
            self._source = source(view, self._slots)
        judge, replicas = replica.transaction.judge, replica.replicas
        self._report = judge.report.encode(replicas.site) if replicas.can_judge else b""
        self._vote: Vote | None = None  # a member that is alone needs none
        self._levels_alone: list[Tensor] = []

    def flush_early_buckets(self, group: Group) -> None:
        if group.size > 1:
            self._ballots.flush_early_buckets(group, self._view.step, self._replica.backward, self._source)

    def send(self, group: Group) -> list[Header]:
        replica, ballots = self._replica, self._ballots
        if group.size == 1 and self._source and not self._overflowed:
            self._vote, (self._levels_alone, is_finite) = None, ballots.tally_alone(self._source)
            standing = Standing.SOUND if is_finite else Standing.NON_FINITE
            return [Header(Activity.STEP, standing=standing, has_gradient=self._has_gradient())]
        vote, is_ours = ballots.vote_among(group, self._view.step, replica.backward)
        self._vote = vote
        replica.optimizer_id.check()
        if self._source is None or not is_ours:
            return vote.collect(Header(Activity.STEP, standing=Standing.CHANGED))
        return vote.collect(self._header(vote), ballots.proposer(vote, self._source), self._is_current())

    def receive(self, headers: list[Header]) -> Outcome:
        outcome = Outcome(standings=[int(header.standing) for header in headers])
        if not any(outcome["standings"]):
            # Applying a bucket while the next is on the wire would leave half a step if that one failed.
            levels = self._vote.decide() if self._vote else self._levels_alone
            left_out = self._vote.setup.left_out if self._vote else []
            voters = [header for rank, header in enumerate(headers) if rank not in left_out]
            top_level = self._vote.setup.rule.top_level(len(voters)) if self._vote else 2
            has_gradient = functools.reduce(operator.or_, (header.has_gradient for header in voters))
            bitmap = has_gradient.to_bytes(len(self._slots) // 8 + 1, "little")
            outcome["result"] = Aggregate(tensors=levels, details=[top_level, bitmap])
            outcome["conduct"] = conduct_in(headers)
        return outcome

    def apply(self, outcome: Outcome) -> Any:
        replica, optimizer = self._replica, self._replica.optimizer
        if outdated := [rank for rank, s in enumerate(outcome["standings"]) if s == Standing.OUTDATED]:
            raise ThinwireError(
                OUTDATED.format(workers=describe_workers(replica.replicas.numbers_of(outdated)))
            )
        if "result" not in outcome:
            self._on_end(True)
            return None
        if self._vote is not None:  # if the members have changed, all begin with a new setup
            self._vote.setup.leave_out(
                [rank for rank, fault in enumerate(outcome["conduct"]["faults"]) if fault]
            )
        record = [settings_of(optimizer), outcome["result"]]
        moved = self._ballots.apply(self._slots, outcome["result"])
        optimizer.steps += 1
        self._on_end(False)  # first, since a user's direction may raise
        replica.fused.finish(self._view, lambda: {replica.shared[i]: self._slots[i] for i in moved})
        return record

    def facts(self) -> dict[str, Any]:
        return {**self._replica.options(), **self._replica.progress()}

    def _header(self, vote: Vote) -> Header:
        check, steps_since = divmod(vote.step + 1, self._replica.optimizer.check_every)
        state_hash = 0
        if not steps_since:
            tensors = [tensor for slot in self._slots for tensor in shared_in(slot).values()]
            state_hash = hash_tensors(tensors) ^ self._replica.untrained.fingerprint(check)
        return Header(
            Activity.STEP,
            step=vote.step,
            settings_hash=hash_json(self.facts()) ^ vote.setup.layout.fingerprint,
            state_hash=state_hash,
            standing=Standing.NON_FINITE if self._overflowed else Standing.SOUND,
            has_gradient=self._has_gradient(),
            report=self._report,
        )

    def _has_gradient(self) -> int:
        grads = self._slots.grads
        if all(map(operator.is_not, grads, repeat(None))):
            return (1 << len(grads)) - 1
        return sum(1 << index for index, grad in enumerate(grads) if grad is not None)

    def _is_current(self) -> Flag:
        """Whether the gradients are still those that an overlapped backward pass left."""
        backward = self._replica.backward
        return backward is None or backward.is_current(self._replica.ballot_inputs(self._factor))


def shared_in(slot: Slot) -> dict[str, Tensor]:
    return {"": slot.param} if slot.residual is None else {"": slot.param, RESIDUAL: slot.residual}
