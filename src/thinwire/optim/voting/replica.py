"""A voting optimizer's `Replica`: it takes each step through the transaction, and serves joins."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from thinwire._utils.introspection import calling_wrappers
from thinwire._utils.tensors import Download
from thinwire.errors import warn
from thinwire.exchange import Activity, Header, Standing
from thinwire.exchange.header import require_one_activity
from thinwire.kernels import Kernels, TallyRule
from thinwire.optim.base import place_gradients
from thinwire.optim.loss_scale import Scaling
from thinwire.optim.signature import Signature
from thinwire.optim.voting.ballots import Ballots
from thinwire.optim.voting.overlap import Backward
from thinwire.optim.voting.proposal import VoteProposal, shared_in
from thinwire.optim.voting.slots import FusedDirection, Slots, distinct_parameters
from thinwire.sync import Aggregate, Outcome, Replica, ReplicaGroup, Transaction, in_fp32
from thinwire.sync.channel_registry import OptimizerId
from thinwire.sync.join_state import load_settings
from thinwire.sync.model.untrained import UntrainedTensors


class VotingReplica(Replica):
    """It remembers the layout that the members last agreed on, in `ballots`.

    Collectives of unequal size crash a backend. So a worker whose parameters have changed still
    sends the old layout, blank, and its header asks everyone to agree on a new one.
    """

    state_name = "weights"
    causes_of_drift = "Something other than this optimizer changed them, or the model's other weights."

    def __init__(
        self,
        optimizer: Any,
        replicas: ReplicaGroup,
        untrained: UntrainedTensors,
        fused: FusedDirection,
        kernels: Kernels,
    ) -> None:
        super().__init__(optimizer, replicas, untrained)
        self.transaction = Transaction(self)
        self.fused, self.optimizer_id, self._kernels = fused, OptimizerId(replicas.group), kernels
        self.ballots: Ballots | None = None
        self.backward: Backward | None = None  # of this step, if it ran inside `overlap()`
        self.has_just_joined = False
        self._repeats: dict[Tensor, int] = {}
        self._unread: tuple[str, Callable[[], Tensor]] | None = None  # a step, and whether it was finite

    def params(self) -> list[Tensor]:
        return distinct_parameters(self.optimizer)

    def step(
        self, signature: Signature, scaling: Scaling, on_end: Callable[[bool], None], *, has_buffers: bool
    ) -> None:
        """`on_end` hears whether the step was skipped. `has_buffers`: it would then restore the model's."""
        try:
            if self.replicas.is_alone:
                self._step_alone(
                    self.slots(scaling.factor, signature=signature), scaling, on_end, has_buffers=has_buffers
                )
            else:
                self.transaction.observe_gradients(self.optimizer.steps, scaling.factor)
                propose = functools.partial(VoteProposal, self, scaling, on_end)
                self.transaction.run(lambda: self.transaction.exchange_and_apply(propose))
        finally:
            self.backward, self.has_just_joined = None, False

    def _step_alone(
        self, slots: Slots, scaling: Scaling, on_end: Callable[[bool], None], *, has_buffers: bool
    ) -> None:
        optimizer, site = self.optimizer, self.replicas.site
        name = f"step {optimizer.steps + 1}"
        is_finite, take_step = self.fused.prepare_alone(self._kernels, slots)
        unread = None
        if isinstance(is_finite, Tensor) and site.size == 1 and not scaling.overflowed:
            # The flag leaves first, so that waiting for it is not waiting for the step, which obeys it.
            read: Callable[[], Tensor] = Download(is_finite) if is_finite.is_cuda else is_finite.cpu
            take_step()
            is_urgent = scaling.is_active or has_buffers or self._must_know_of_a_skip()
            is_skipped, unread = (not read(), None) if is_urgent else (False, (name, read))
        elif not (is_skipped := site.any(scaling.overflowed or not is_finite)):
            take_step()
        if not is_skipped:
            optimizer.steps += 1
        on_end(is_skipped)
        if not is_skipped:
            self.fused.finish(slots, slots.with_gradients)
        self._unread = unread
        if unread is None:
            self.transaction.note_skips(name, _outcome_alone(is_skipped), is_news=not scaling.is_active)

    def _must_know_of_a_skip(self) -> bool:
        """Whether this very call would have to raise, or to hold back Accelerate's schedulers."""
        optimizer = self.optimizer
        return optimizer.skips.skipped_in_a_row + 1 >= optimizer.max_skips or bool(
            calling_wrappers(optimizer)
        )

    def settle(self) -> None:
        """Reads the flag of a step that was counted without it, and takes the count back if it is false."""
        if self._unread is None:
            return
        name, read = self._unread
        is_skipped = not read()
        self._unread = None
        if is_skipped:
            self.optimizer.steps -= 1
        self.transaction.note_skips(name, _outcome_alone(is_skipped), is_news=True)

    @contextlib.contextmanager
    def overlap(self) -> Iterator[None]:
        self.backward, params = None, self.params()
        if self.replicas.is_alone:
            yield
            return
        backward = Backward(self.ballot_inputs(1.0), self._repeats)
        send = self._begin_early(backward)
        try:
            with backward.watching(params, send):
                yield
            with torch.no_grad():
                place_gradients(params)
                backward.is_over = True
                send()
                backward.close(params)
        except Exception:
            backward.is_void = True
            send()  # or the others would wait for us at the end of their block
            raise
        self.backward = backward

    def _begin_early(self, backward: Backward) -> Callable[[], None]:
        """Returns what sends the ballots of the gradients that are final."""
        slots, ballots, replicas = self.slots(), self.ballots, self.replicas
        if self.fused.gathers(slots.params):
            warn(
                f"overlap() has no effect on sharded {type(self.optimizer).__name__}, whose gathers must not "
                "mix with those of backward"
            )
        elif self.optimizer_id.is_shared:
            warn(
                "overlap() has no effect while two optimizers vote in one group: give each a group of its own"
            )
        elif ballots and replicas.begin_early(lambda: ballots.begin_early(slots, self.rules, backward)):
            # At the end all members come to the same point, so the caller's own collectives may follow.
            may_wait = replicas.may_wait_in_backward
            return lambda: ballots.continue_early(slots, backward, wait=may_wait and backward.is_over)
        return lambda: None

    def slots(
        self, grad_scale: float = 1.0, *, with_gradients: bool = True, signature: Signature | None = None
    ) -> Slots:
        # The weights must move by exactly the values that the workers compared.
        groups = (
            {**group, "lr": in_fp32(group["lr"]), "weight_decay": in_fp32(group["weight_decay"])}
            for group in self.optimizer.param_groups
        )
        coefficients = [self.fused.coefficients(group, grad_scale) for group in groups]
        return Slots(
            self.optimizer, self.fused, coefficients, with_gradients=with_gradients, signature=signature
        )

    def ballot_inputs(self, grad_scale: float) -> list[Any]:
        return [self.fused.ballot_inputs(group, grad_scale) for group in self.optimizer.param_groups]

    @property
    def rules(self) -> tuple[TallyRule, int]:
        """How to tally, and in how many rounds."""
        optimizer = self.optimizer
        majority = TallyRule.MAJORITY_OR_ZERO if optimizer.ties == "zero" else TallyRule.MAJORITY
        return TallyRule.COUNT if optimizer.aggregate == "average" else majority, optimizer.rounds

    @property
    def shared(self) -> list[Tensor]:
        return self.ballots.voting if self.ballots else []

    def meet(self, activity: Activity) -> None:
        if self.ballots is not None:
            vote = self.ballots.vote_among(self.replicas.group, 0)[0]
            self.optimizer_id.check()
            require_one_activity(vote.collect(Header(activity)))

    # The agreement.

    @property
    def must_agree(self) -> bool:
        return self.ballots is None

    def forget_agreement(self) -> None:
        if self.ballots is not None:
            self.ballots.expire()

    def options(self) -> dict[str, Any]:
        return {**self.optimizer.options, **self.fused.options(self.params())}

    def progress(self) -> dict[str, Any]:
        facts = {"the number of steps taken": self.optimizer.steps}
        for index, group in enumerate(self.optimizer.param_groups):
            values = {name: in_fp32(group[name]) for name in ("lr", "weight_decay", *self.fused.compared)}
            values |= {"the size": len(group["params"]), "compensate": bool(group["compensate"])}
            facts |= {f"{name} of parameter group {index}": value for name, value in values.items()}
        return facts

    def note_for_others(self) -> tuple[list[int] | None, int]:
        """The order in which this step's gradients became final, and the other optimizers on the group."""
        place = {param: index for index, param in enumerate(self.params())}
        order = [place[param] for param in self.backward.arrived if param in place] if self.backward else None
        return order, self.optimizer_id.highest_other()

    def shared_tensors(self, params: list[Tensor]) -> list[dict[str, Tensor]]:
        return list(map(shared_in, map(self.slots(with_gradients=False).of, params)))

    def adopt(self, indices: list[int], notes: list[Any]) -> None:
        orders, others = zip(*notes, strict=True)
        self.optimizer_id.register(max(others))
        fullest = max((order for order in orders if order is not None), key=len, default=None)
        place = {index: place for place, index in enumerate(indices)}
        self._lay_out(indices, fullest and [place[index] for index in fullest if index in place])

    def _lay_out(self, indices: list[int], arrivals: list[int] | None) -> None:
        params = self.params()
        voting = [params[index] for index in indices]
        self.ballots = Ballots(self.fused, self._kernels, params, voting, self.rules, arrivals)

    # Joins.

    def state_for_joiner(self, *, with_own_state: bool) -> Any:
        assert self.ballots is not None
        slots, params = self.slots(with_gradients=False), self.shared if with_own_state else []
        return self.ballots.arrivals, [self.fused.for_joiner(slots, param) for param in params]

    def load_from_donor(self, indices: list[int], state: Any, fill: Callable[[], None]) -> None:
        arrivals, own_states = state
        self._lay_out(indices, arrivals)
        for param in set(self.params()) - set(self.shared):
            param.grad = None
        slots = self.slots(with_gradients=False)
        for param, sent in zip(self.shared, own_states, strict=False):
            self.fused.from_donor(slots, param, sent)
        fill()

    def replay(self, record: Any) -> None:
        """With no gradient, Lion's momentum only decays, as that part of it does on the donor."""
        assert self.ballots is not None
        settings, result = record
        load_settings(self.optimizer, settings)
        self.ballots.apply(self.slots(with_gradients=False).columns(self.shared), result)
        self.optimizer.steps += 1

    def note_joined(self) -> None:
        """For this one step, the direction votes from its state alone."""
        self.backward, self.has_just_joined = None, True


def _outcome_alone(is_skipped: bool) -> Outcome:
    if is_skipped:
        return Outcome(standings=[Standing.NON_FINITE])
    return Outcome(standings=[], result=Aggregate(tensors=[], details=None))
