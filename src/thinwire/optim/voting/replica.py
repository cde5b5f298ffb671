"""A voting step as a transaction: propose, exchange, check that all agree, and only then apply."""

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.hashing import hash_json, hash_tensors
from thinwire.comm import (
    Group,
    describe_tensor,
    describe_workers,
    equalize,
    first_difference,
    require_equal,
    require_same_activity,
)
from thinwire.comm.shards import local
from thinwire.comm.site import Site
from thinwire.errors import MismatchError, ThinwireError, warn
from thinwire.exchange import WIRE_VERSION, Flag, Header, Intent, Proposer, Vote
from thinwire.kernels import Kernels, Slot
from thinwire.optim.accelerated import SAME_GRADIENTS
from thinwire.optim.voting.ballots import BallotSource, Caster, is_trained
from thinwire.optim.voting.decision import Decision, concur
from thinwire.optim.voting.overlap import OUTDATED
from thinwire.optim.voting.proposal import Proposal
from thinwire.sync.channel_registry import OUT_OF_ORDER, Turn

logger = logging.getLogger(__name__)

ACTIVITIES = {
    Intent.VOTE: "optimizer.step()",
    Intent.AGREE_AGAIN: "optimizer.step()",
    Intent.SAVE: "thinwire.save()",
    Intent.LOAD: "thinwire.load()",
    Intent.FINISH: "the end of training",
}
STEP = ACTIVITIES[Intent.VOTE]


class Replica:
    """One worker's side of the vote. It remembers the layout that the members last agreed on.

    Collectives of unequal size crash a backend. So a worker whose parameters have changed still
    sends the old layout, blank, and its header asks everyone to agree on a new one.
    """

    def __init__(self, group: Group, site: Site, kernels: Kernels) -> None:
        self.group, self.site = group, site
        self._kernels = kernels
        self._caster: Caster | None = None
        self._turn = Turn(group)

    def forget_agreement(self) -> None:
        """Makes all members compare their parameters and weights again at the next step."""
        if self._caster is not None:
            self._caster.expire()

    def meet(self, intent: Intent) -> None:
        """Raises on all members, where it would hang, if any has gone on to a step instead."""
        if self._caster is not None:
            self._collect(self._caster.vote_among(self.group, 0)[0], Header(intent))

    def begin_early(self, proposal: Proposal) -> Callable[[], None] | None:
        """Returns what sends the ballots of the gradients that are final, if any can go early."""
        if self._turn.has_siblings:
            warn(
                "overlap() has no effect while two optimizers vote in one group: give each a group of its own"
            )
        elif self._caster is not None and self._caster.begin_early(proposal):
            return functools.partial(self._continue_early, self._caster, proposal)
        return None

    def _continue_early(self, caster: Caster, proposal: Proposal) -> None:
        # At the end all members come to the same point, so the caller's own collectives may follow.
        caster.continue_early(proposal, wait=bool(proposal.backward and proposal.backward.is_over))

    def step(self, make_proposal: Callable[[], Proposal]) -> list[int]:
        """Applies the step everywhere, or else returns the members whose gradients were not finite."""
        proposal = make_proposal()
        decision = Decision(agree_again=self._caster is None)
        while "agree_again" in decision:
            if decision["agree_again"]:
                self.site.all_or_none(STEP, lambda: self._agree(self.group, proposal))
            slots = self._slots(proposal)
            decision = self._decide(self.group, proposal, slots, self._source(proposal, slots))
            if self.site.size > 1:
                decision = concur(decision, self.site, STEP)[0] or decision
        if "facts" in decision:
            raise MismatchError(first_difference(decision["facts"]) or OUT_OF_ORDER)
        if "outdated" in decision:
            raise ThinwireError(OUTDATED.format(workers=describe_workers(decision["outdated"])))
        if hashes := decision.get("weights_hashes"):
            self.forget_agreement()
            drifted = [rank for rank, theirs in enumerate(hashes) if theirs != hashes[0]]
            raise MismatchError(
                f"the weights of {describe_workers(drifted)} have drifted from those of worker 0: something "
                "other than this optimizer changed them, or the model's other weights. Load a checkpoint, or "
                "call step() again on every worker to go on from the weights of worker 0."
            )
        if "levels" in decision:
            self._apply(proposal, slots, decision)
        return decision.get("non_finite", [])

    def outlasts(self, non_finite: list[int]) -> bool:
        """Whether this worker goes on when these have caused too many skips in a row."""
        return False

    def _slots(self, proposal: Proposal) -> list[Slot] | None:
        """None if the parameters are no longer those that the members agreed on."""
        if self._caster is None or not self._caster.fits(proposal):
            return None
        return [proposal.slot_of(param) for param in self._caster.params]

    def _source(self, proposal: Proposal, slots: list[Slot] | None) -> BallotSource | None:
        if self._caster is None or slots is None:
            return None
        source = self._caster.source(proposal, slots)
        if self.site.size == 1:
            return source
        # A ballot may take a collective among the shards, who do not all repeat an exchange equally often.
        return [source(index) for index in range(len(slots))].__getitem__

    def _decide(
        self, group: Group, proposal: Proposal, slots: list[Slot] | None, source: BallotSource | None
    ) -> Decision:
        """Proposes and exchanges. It changes no state, so it can be repeated."""
        assert self._caster is not None
        vote, is_ours = self._caster.vote_among(group, proposal.step, proposal.backward)
        if slots is None or source is None or not is_ours:
            headers = self._collect(vote, Header(Intent.AGREE_AGAIN))
        else:
            header, propose = _header(vote, proposal, slots), self._caster.proposer(vote, source)
            headers = self._collect(vote, header, propose, proposal.is_current())
        if any(header.intent is Intent.AGREE_AGAIN for header in headers):
            return Decision(agree_again=True)
        if len({(header.step, header.layout_hash, header.settings_hash) for header in headers}) > 1:
            return Decision(facts=group.share(STEP, _facts(proposal, self.site)))
        if len({header.weights_hash for header in headers}) > 1:
            return Decision(weights_hashes=[header.weights_hash for header in headers])
        if outdated := [rank for rank, header in enumerate(headers) if not header.is_current]:
            return Decision(outdated=outdated)
        if non_finite := [rank for rank, header in enumerate(headers) if not header.finite]:
            return Decision(non_finite=non_finite)
        has_gradient = functools.reduce(operator.or_, (header.has_gradient for header in headers))
        # Applying a bucket while the next is on the wire would leave half a step if that one failed.
        return Decision(
            levels=vote.decide(),
            top_level=vote.poll.rule.top_level(group.size),
            has_gradient=has_gradient.to_bytes(-(-vote.poll.layout.parameters // 8), "little"),
        )

    def _apply(self, proposal: Proposal, slots: list[Slot] | None, decision: Decision) -> None:
        assert slots is not None and self._caster is not None
        self._caster.apply(slots, decision)
        proposal.on_applied()

    def _collect(
        self, vote: Vote, header: Header, propose: Proposer | None = None, is_current: Flag = True
    ) -> list[Header]:
        self._turn.check()
        headers = vote.collect(header, propose, is_current)
        require_same_activity([ACTIVITIES[theirs.intent] for theirs in headers])
        return headers

    def _find_siblings(self) -> None:
        self._turn.register(STEP)

    def _agree(self, group: Group, proposal: Proposal) -> None:
        """Checks shapes and settings, fixes the layout, and makes the weights equal."""
        params = proposal.params
        require_equal(group, STEP, _facts(proposal, self.site))
        self.forget_agreement()
        self._find_siblings()
        gradients = [local(p.grad) for p in params if p.grad is not None and p.grad.layout == torch.strided]
        is_telling = group.size > 1 and any(grad.any() and grad.isfinite().all() for grad in gradients)
        gradient_hash = hash_tensors(gradients) if is_telling else None
        place = {param: index for index, param in enumerate(params)}
        seen = proposal.backward and [place[param] for param in proposal.backward.arrived if param in place]
        report = [int(is_trained(param)) for param in params], gradient_hash, seen
        trained, gradient_hashes, orders = zip(*group.share(STEP, report), strict=True)
        # A parameter that is frozen on every member, such as the base under LoRA, takes no bits.
        voting = [any(column) for column in zip(*trained, strict=True)]
        slots = [proposal.slot_of(param) for param, votes in zip(params, voting, strict=True) if votes]
        frozen = [param for param, votes in zip(params, voting, strict=True) if not votes]
        proposal.remainder.agree(group, STEP, frozen)
        copied = equalize(group, STEP, _shared_state(slots))
        self._caster = Caster(self._kernels, proposal, voting, _arrivals(orders, voting))

        if copied and group.rank == 0:
            logger.warning(
                "%d tensors differed between workers before step %d: all now hold those of worker 0",
                len(copied),
                proposal.step + 1,
            )
        if gradient_hash is not None and set(gradient_hashes) == {gradient_hash}:
            warn(SAME_GRADIENTS)


def _header(vote: Vote, proposal: Proposal, slots: list[Slot]) -> Header:
    return Header(
        Intent.VOTE,
        step=proposal.step,
        layout_hash=vote.poll.layout.fingerprint,
        settings_hash=hash_json(proposal.settings),
        weights_hash=_weights_hash(proposal, slots),
        finite=not proposal.overflowed,
        has_gradient=sum(1 << index for index, slot in enumerate(slots) if slot.grad is not None),
    )


def _weights_hash(proposal: Proposal, slots: list[Slot]) -> int:
    if proposal.check is None:
        return 0
    return hash_tensors(_shared_state(slots)) ^ proposal.remainder.fingerprint(proposal.check)


def _arrivals(orders: Sequence[list[int] | None], voting: list[bool]) -> list[int] | None:
    """The fullest order that a member saw in an overlapped backward pass, among the parameters that vote."""
    seen = max((order for order in orders if order is not None), key=len, default=None)
    places = {index: place for place, index in enumerate(i for i, votes in enumerate(voting) if votes)}
    return None if seen is None else [places[index] for index in seen if index in places]


def _facts(proposal: Proposal, site: Site) -> dict[str, Any]:
    return {
        "the version of thinwire's wire format": WIRE_VERSION,
        "the shard that they hold": f"{site.index} of {site.size}",
        "the number of parameters": len(proposal.params),
        **{f"parameter {index}": describe_tensor(param) for index, param in enumerate(proposal.params)},
        "the number of steps taken": proposal.step,
        **proposal.settings,
    }


def _shared_state(slots: list[Slot]) -> list[Tensor]:
    return [tensor for slot in slots for tensor in (slot.param, slot.residual) if tensor is not None]
