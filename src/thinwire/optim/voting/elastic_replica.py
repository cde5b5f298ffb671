"""A replica in an elastic group. Whoever differs from the majority leaves or heals, and the run goes on."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thinwire.comm import Group, describe_tensor, describe_workers
from thinwire.comm.parts import named_parts
from thinwire.comm.shards import local
from thinwire.comm.site import Site
from thinwire.elastic import DroppedError, ElasticGroup, uninterrupted
from thinwire.errors import ThinwireError
from thinwire.exchange import WIRE_VERSION, Intent
from thinwire.kernels import Kernels, Slot
from thinwire.kernels.codes import read_momentum, write_momentum
from thinwire.optim.voting.ballots import BallotSource, Caster
from thinwire.optim.voting.decision import Decision, concur
from thinwire.optim.voting.lone_vote import decide_alone
from thinwire.optim.voting.overlap import OUTDATED
from thinwire.optim.voting.proposal import Proposal
from thinwire.optim.voting.replica import STEP, Replica
from thinwire.optim.workers import Majority
from thinwire.sync.join_state import Heritage

logger = logging.getLogger(__name__)


class ElasticReplica(Replica):
    """It is also the `Replicated` state that its group sends to joiners."""

    group: ElasticGroup

    def __init__(self, group: ElasticGroup, site: Site, kernels: Kernels, heritage: Heritage) -> None:
        super().__init__(group, site, kernels)
        self._heritage, self._majority = heritage, Majority(group)
        self._make_proposal: Callable[[], Proposal]  # only during a step

    def meet(self, intent: Intent) -> None:
        """The group's heartbeats show who is in which call."""

    def begin_early(self, proposal: Proposal) -> Callable[[], None] | None:
        has_company = self.group.is_member and self.group.size > self.group.shards
        send = super().begin_early(proposal) if has_company else None
        if send is not None:
            self.group.reserve_for(STEP)
        return send

    def _continue_early(self, caster: Caster, proposal: Proposal) -> None:
        """It never waits: only inside a round would a straggler be noticed."""
        caster.continue_early(proposal)

    def step(self, make_proposal: Callable[[], Proposal]) -> list[int]:
        self.group.claim(self)
        self._make_proposal = make_proposal
        try:
            while (non_finite := self._try_step()) is None:
                pass
        finally:
            del self._make_proposal
        return non_finite

    def _try_step(self) -> list[int] | None:
        """None means that the step is yet to be taken."""
        group = self.group
        if not group.is_member:
            group.join(self)
            # Our gradients belong to the weights that we had. For this one step, the momentum votes alone.
            self._make_proposal = partial(_without_gradients, self._make_proposal)
            logger.info("joined the run at step %d", self._make_proposal().step + 1)
        proposal = self._make_proposal()
        if self._caster is None:
            group.across_replicas(STEP, partial(self._agree, proposal=proposal))
            return None
        slots = self._slots(proposal)
        try:
            decision = self._exchange(proposal, slots)
        except DroppedError:
            return None
        if "non_finite" in decision:
            return self._majority.numbers_of(decision["non_finite"])
        if "outdated" in decision:
            numbers = self._majority.numbers_of(decision["outdated"])
            raise ThinwireError(OUTDATED.format(workers=describe_workers(numbers)))
        if "levels" in decision:
            group.journal(lambda: [self._heritage.settings(), decision])
            with uninterrupted():
                self._apply(proposal, slots, decision)
            return []
        if "agree_again" in decision:
            group.restart_transfers()
            group.across_replicas(STEP, partial(self._agree, proposal=proposal))
        else:
            self._settle(decision)
        return None

    def _exchange(self, proposal: Proposal, slots: list[Slot] | None) -> Decision:
        assert self._caster is not None
        own: list[Decision] = []
        source = self._source(proposal, slots)
        catch_up = self._caster.catch_up

        def opening(voters: Group) -> None:
            if voters.size > 1:
                catch_up(voters, proposal, source)

        def attempt(everyone: Group, voters: Group) -> tuple[Decision | None, list[int]]:
            own[:] = [self._decide(voters, proposal, slots, source)]
            # With shards, a round completes only once all hold their own result, which needs no hand-over.
            return (own[0], []) if everyone is voters else concur(own[0], Site([everyone]), STEP)

        state = None if slots is None else self
        decision: Decision | None = self.group.step(STEP, attempt, state, opening=opening)[0]
        return decision or own[0]

    def _decide(
        self, group: Group, proposal: Proposal, slots: list[Slot] | None, source: BallotSource | None
    ) -> Decision:
        if group.size > 1 or slots is None or source is None or proposal.overflowed:
            return super()._decide(group, proposal, slots, source)
        assert self._caster is not None
        return decide_alone(self._kernels, self._caster.layout, slots, source)

    def _settle(self, decision: Decision) -> None:
        """The majority votes again, once the others have gone."""
        if self._majority.has_drifted(decision.get("weights_hashes")):
            logger.warning(
                "this worker's weights have drifted: something other than the optimizer changed them. It "
                "takes those of the others"
            )
            self.group.step_out("its weights had drifted")
        self._majority.leave_if_different(decision.get("facts"))

    def outlasts(self, non_finite: list[int]) -> bool:
        return self._majority.outlasts(non_finite)

    def _find_siblings(self) -> None:
        """There are none."""

    def facts(self) -> dict[str, Any]:
        proposal = self._make_proposal()
        params = proposal.params
        return {
            "the version of thinwire's wire format": WIRE_VERSION,
            "the number of parameters": len(params),
            **{f"parameter {index}": describe_tensor(param) for index, param in enumerate(params)},
            **self._heritage.facts(),
            **proposal.remainder.facts(),
        }

    def begin_transfer(self) -> None:
        self._heritage.search_again()

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        proposal = self._make_proposal()
        changing, frozen = proposal.remainder.tensors()
        voting = self._caster.voting if self._caster else []
        for index, param in enumerate(proposal.params):
            votes = voting[index] if len(voting) == len(proposal.params) else False
            if votes:
                changing[f"parameter {index}"] = local(param)
            else:
                frozen |= named_parts(f"parameter {index}", param)
            if votes and (residual := proposal.slot_of(param).residual) is not None:
                changing[f"the residual of parameter {index}"] = residual
        return changing, frozen

    def rest(self, *, with_own_state: bool) -> Any:
        # Signs need little precision. The joiner's own gradients replace it at the rate of beta2.
        slots = self._slots(self._make_proposal()) if with_own_state else None
        momenta = [_unless_zero(read_momentum(slot).to("cpu", torch.bfloat16)) for slot in slots or []]
        proposal = self._make_proposal()
        trained = [param.requires_grad for param in proposal.params]
        assert self._caster is not None
        layout = [self._caster.voting, self._caster.arrivals, proposal.remainder.watched]
        return [self._heritage.state_dict(), layout, trained, momenta]

    def load(self, tensors: Mapping[str, Tensor], rest: Any) -> None:
        heritage, (voting, arrivals, watched), trained, momenta = rest
        with uninterrupted():
            self._heritage.load_state_dict(heritage)
            params = self._make_proposal().params
            for param, votes, is_trained in zip(params, voting, trained, strict=True):
                param.requires_grad_(is_trained)
                param.grad = param.grad if votes else None
            self._caster = Caster(self._kernels, self._make_proposal(), voting, arrivals)
            changing, frozen = self.tensors()
            for name, tensor in tensors.items():
                (changing if name in changing else frozen)[name].copy_(tensor)
            self._make_proposal().remainder.adopt(watched)
            if momenta:  # our backward pass may have been overlapped, where the run's layout is not streamed
                slots = self._slots(_without_gradients(self._make_proposal))
                for slot, momentum in zip(slots or [], momenta, strict=True):
                    write_momentum(slot, momentum if momentum.ndim else momentum.expand_as(slot.exp_avg))

    def replay(self, record: Any) -> None:
        """With no gradient the momentum only decays, as that part of it does on the donor."""
        settings, decision = record
        with uninterrupted():
            self._heritage.load_settings(settings)
            proposal = _without_gradients(self._make_proposal)
            self._apply(proposal, self._slots(proposal), decision)


def _unless_zero(momentum: Tensor) -> Tensor:
    """One zero stands for all: those who join before the first step are spared 2 bytes a parameter."""
    return momentum if momentum.any() else momentum.new_zeros(())


def _without_gradients(make_proposal: Callable[[], Proposal]) -> Proposal:
    proposal = make_proposal()
    return replace(
        proposal,
        slot_of=lambda param: replace(proposal.slot_of(param), grad=None),
        overflowed=False,
        backward=None,
        is_current=lambda: True,
    )
