"""Distributed Lion."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thinwire.comm import Group, GroupLike, describe_workers, resolve_group
from thinwire.comm.site import Site
from thinwire.elastic import ElasticGroup
from thinwire.errors import ExchangeError, NonFiniteError, warn
from thinwire.exchange import Intent
from thinwire.kernels import Coefficients, Slot, TallyRule
from thinwire.optim.base import LionBase, Stats, evaluate
from thinwire.optim.loss_scale import Scaling, report_skip, scaling_of
from thinwire.optim.ownership import for_loading, for_saving
from thinwire.optim.voting.elastic_replica import ElasticReplica
from thinwire.optim.voting.overlap import Backward
from thinwire.optim.voting.proposal import Proposal
from thinwire.optim.voting.replica import Replica
from thinwire.optim.workers import assemble, deep_copy, find_workers
from thinwire.sync.join_state import Heritage
from thinwire.sync.model.untrained import Remainder

logger = logging.getLogger(__name__)

_OPTIONS = ("aggregate", "ties", "rounds", "check_every", "max_skips")
_COUNTERS = ("_skipped", "_skipped_in_a_row")


class Lion(LionBase):
    """Lion in which each worker keeps its own gradient and momentum, and only signs are sent.

    Give it the bare model's parameters, with no DDP. With local gradient g and momentum m::

        c = beta1 * m + (1 - beta1) * g
        D = sign(sum of sign(c) over the workers)       # or their mean, with aggregate="average"
        p = p * (1 - lr * weight_decay) - lr * D
        m = beta2 * m + (1 - beta2) * g

    All workers hold bit-identical weights after every step. An inf or NaN on any of them skips the
    step on all. Alone, a worker runs plain Lion.

    Args:
        params: parameters or parameter groups, in any mix of fp32, bf16 and fp16.
        lr: how far each weight moves in a step. Start 3 to 10 times below AdamW's.
        betas: the weight of momentum in the direction, and in the next momentum. (0.9, 0.95) learns
            faster on short runs.
        weight_decay: decoupled, so raise it as much as you lowered `lr`.
        max_grad_norm: does not clip. It selects stochastic signs: with r = (1 + 1 / beta1) times this
            value, a worker votes +1 with probability (c + r) / 2r.
        aggregate: "vote" for the majority, or "average" for the mean sign, which has a wider reply.
        ties: "alternate" tosses a coin and turns it over at the next step. "zero" leaves the weight
            where it is, as the paper does, and doubles the reply among an even number of workers.
        rounds: 1 sends the whole ballot to each of the other N - 1 workers. That saves a round trip, for
            N - 1 bits a parameter, and gives the same weights. It suits long links and few parameters.
        group: a torch process group, whose timeout bounds every wait, or an `ElasticGroup`. None is
            the default group, looked up when stepping, or no other worker if there is none. For
            sharded parameters it is the "replica" axis of their mesh.
        compensate: keep what rounding takes from a 16-bit weight, at 2 bytes a parameter.
        momentum_bits: 32, or 8 for momentum in 1.06 bytes a parameter. Each group may have its own.
        check_every: the steps between comparisons of the workers' weights.
        max_skips: this many skipped steps in a row raise `NonFiniteError`.
        kernel: the CPU kernels, from those that `thinwire info` lists. None takes the fastest.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = Lion(model.parameters(), lr=1e-4, weight_decay=0.1)
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()
        >>> optimizer.steps, optimizer.stats.members
        (1, 1)

    Paper: Liu et al., Communication Efficient Distributed Training with Distributed Lion, arXiv 2404.00438.
    """

    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        *,
        aggregate: Literal["vote", "average"] = "vote",
        ties: Literal["alternate", "zero"] = "alternate",
        rounds: Literal[1, 2] = 2,
        group: GroupLike = None,
        compensate: bool = True,
        momentum_bits: int = 32,
        check_every: int = 100,
        max_skips: int = 32,
        kernel: str | None = None,
    ) -> None:
        if aggregate not in ("vote", "average"):
            raise ValueError(f'aggregate must be "vote" or "average", not {aggregate!r}')
        if ties not in ("alternate", "zero"):
            raise ValueError(f'ties must be "alternate" or "zero", not {ties!r}')
        if rounds not in (1, 2):
            raise ValueError(f"rounds must be 1 or 2, not {rounds!r}")
        for name, count in (("check_every", check_every), ("max_skips", max_skips)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}")
        if aggregate == "average" and ties == "zero":
            warn('ties="zero" has no effect with aggregate="average", where a tie is always zero')
        if group is not None:
            resolve_group(group)  # a bad one is refused now, not at the first step
        self.aggregate, self.ties, self.check_every, self.max_skips = aggregate, ties, check_every, max_skips
        self.rounds, self._group_argument = rounds, group
        self._replica: Replica | None = None
        self._backward: Backward | None = None
        self._repeats: dict[Tensor, int] = {}
        self._skipped = self._skipped_in_a_row = 0
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        super().__init__(
            params, {**defaults, "compensate": compensate, "momentum_bits": momentum_bits}, kernel
        )
        self._remainder = Remainder(self, self._model)

    @property
    def stats(self) -> Stats:
        """Bytes sent, seconds waited, members and skipped steps. It never communicates."""
        if self._replica is None and self._group_argument is None and not torch.distributed.is_initialized():
            return Stats()
        group = self._group()
        return Stats(group.bytes_sent, group.seconds_waited, group.size // (group.shards or 1), self._skipped)

    @contextlib.contextmanager
    def overlap(self) -> Iterator[None]:
        """Put it around a step's last backward pass, and ballots leave as soon as their gradients are final.

        The result is bit-identical to the plain step. The gradients must not change between the pass and
        `step()`, as by clipping or a GradScaler: `step()` then raises on all workers. Start no collective
        of your own on the voters' process group inside the block.
        """
        replica = self._prepared_replica()
        self._backward = None
        if self._is_alone(replica):
            yield
            return
        backward = Backward(self._sign_factors(1.0), self._repeats)
        send = self._begin_early(replica, self._proposal(Scaling(self), backward)) or (lambda: None)
        try:
            with backward.watching(self._params(), send):
                yield
            with torch.no_grad():
                self._place_gradients()
                backward.is_over = True
                send()
                backward.close(self._params())
        except Exception:
            backward.is_void = True
            send()  # or the others would wait for us at the end of their block
            raise
        self._backward = backward

    def _begin_early(self, replica: Replica, proposal: Proposal) -> Callable[[], None] | None:
        return replica.begin_early(proposal)

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, together with every other worker. After a ThinwireError it was not applied."""
        with scaling_of(self) as scaling:
            loss = evaluate(closure)
            replica = self._prepared_replica()
            self._place_gradients()
            backward, self._backward = self._backward, None
            try:
                if self._is_alone(replica):
                    non_finite = self._step_alone(scaling, replica.site)
                else:
                    non_finite = replica.step(lambda: self._proposal(scaling, backward))
            except ExchangeError as error:
                raise ExchangeError(f"step {self.steps + 1} was not applied: {error}") from error.__cause__
            scaling.report(overflowed=bool(non_finite))
            self._end_step(skipped=bool(non_finite))
            if non_finite:
                report_skip(self)
                # Overflows are how a scaler finds its scale, and so are no news.
                self._skip(
                    non_finite, logs=replica.group.rank == replica.site.index == 0 and not scaling.is_active
                )
            else:
                self._skipped_in_a_row = 0
        return loss

    @torch._disable_dynamo
    def _prepared_replica(self) -> Replica:
        """Catches up with whatever was done to the model since the last step."""
        self._begin_step()
        self._fit_state()
        replica = self._current_replica()
        if not self._remainder.is_agreed:
            replica.forget_agreement()
        return replica

    @staticmethod
    def _is_alone(replica: Replica) -> bool:
        return replica.group.size == 1 and not isinstance(replica, ElasticReplica)

    def _step_alone(self, scaling: Scaling, site: Site) -> list[int]:
        slots = self._slots_with_gradients(scaling.factor)
        if self.steps == 0 and any(slot.coefficients.radius for slot in slots):
            warn(
                "max_grad_norm has no effect on a worker alone: it selects stochastic votes, and never clips"
            )
        if site.any(scaling.overflowed or not self._kernels.gradients_finite(slots)):
            return [0]
        self._move_alone(slots)
        self._count_step()
        return []

    def _move_alone(self, slots: list[Slot]) -> None:
        self._kernels.local_step(slots)

    def _ballot_of(self, param: Tensor, slot: Slot) -> Slot:
        return slot

    def _rule(self) -> TallyRule:
        if self.aggregate == "average":
            return TallyRule.COUNT
        return TallyRule.MAJORITY_OR_ZERO if self.ties == "zero" else TallyRule.MAJORITY

    def _proposal(self, scaling: Scaling, backward: Backward | None) -> Proposal:
        entries = self._entries(scaling.factor)
        check, steps_since = divmod(self.steps + 1, self.check_every)
        return Proposal(
            step=self.steps,
            params=list(entries),
            slot_of=lambda param: self._slot(param, *entries[param]),
            ballot_of=self._ballot_of,
            settings=self._settings(),
            rule=self._rule(),
            rounds=self.rounds,
            overflowed=scaling.overflowed,
            check=None if steps_since else check,
            remainder=self._remainder,
            on_applied=self._count_step,
            backward=backward,
            is_current=lambda: backward is None or backward.is_current(self._sign_factors(scaling.factor)),
        )

    def _sign_factors(self, grad_scale: float) -> list[tuple[float, ...]]:
        """All that a ballot depends on, beside gradient and momentum."""
        coefficients = (self._coefficients(group, grad_scale) for group in self.param_groups)
        return [(each.beta1, each.gain1, each.radius) for each in coefficients]

    def _coefficients(self, group: dict[str, Any], grad_scale: float) -> Coefficients:
        # The weights must move by exactly the values that the workers compared.
        compared = {name: _in_fp32(group[name]) for name in ("lr", "weight_decay")}
        return super()._coefficients({**group, **compared}, grad_scale)

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {name: getattr(self, name) for name in _OPTIONS}
        for index, group in enumerate(self.param_groups):
            values = {
                "the size": len(group["params"]),
                "lr": _in_fp32(group["lr"]),
                "betas": [_in_fp32(beta) for beta in group["betas"]],
                "weight_decay": _in_fp32(group["weight_decay"]),
                "max_grad_norm": group["max_grad_norm"] and _in_fp32(group["max_grad_norm"]),
                "compensate": bool(group["compensate"]),
            }
            settings.update({f"{name} of parameter group {index}": value for name, value in values.items()})
        return settings

    def _skip(self, non_finite: list[int], *, logs: bool) -> None:
        self._skipped += 1
        self._skipped_in_a_row += 1
        cause = f"inf or NaN in the gradients of {describe_workers(non_finite)}"
        if logs:
            logger.warning("step %d was skipped on all workers: %s", self.steps + 1, cause)
        if self._skipped_in_a_row >= self.max_skips and self._current_replica().outlasts(non_finite):
            self._skipped_in_a_row = 0
        if self._skipped_in_a_row >= self.max_skips:
            raise NonFiniteError(
                f"step {self.steps + 1} was skipped {self._skipped_in_a_row} times in a row, last for "
                f"{cause}. The weights are intact: check the data, lower lr, or train in bf16 or fp32."
            )

    def state_dict(self) -> dict[str, Any]:
        """This worker's own state, marked as such. It never communicates."""
        return for_saving(super().state_dict(), self._group, is_own=any(self.state.values()))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuses the state of another of these workers."""
        super().load_state_dict(for_loading(state_dict, self._group))

    def _group(self) -> Group:
        return self._replica.group if self._replica else self._find_workers()[0]

    def _find_workers(self) -> tuple[Group, Site]:
        return find_workers(self._params(), self._group_argument, self._replica)

    def _current_replica(self) -> Replica:
        group, site = self._find_workers()
        if self._replica is None or group is not self._replica.group:
            if isinstance(group, ElasticGroup):
                heritage = Heritage(self, _OPTIONS, _COUNTERS)
                self._replica = ElasticReplica(group, site, self._kernels, heritage)
            else:
                self._replica = Replica(group, site, self._kernels)
            if site.size > 1 and site.index == 0 and group.size == 1 and self._group_argument is None:
                logger.warning(
                    "all workers hold one replica, so there is no vote, and this is plain Lion on reduced "
                    'gradients. To vote, give the mesh a "replica" axis, and shard with sync_replicas=False'
                )
        return self._replica

    def _meet(self, intent: Intent, group: Group | None = None) -> Group:
        """Returns `group`, by default that of all our workers, who then have come for the same purpose."""
        replica = self._current_replica()
        return assemble(replica, group, lambda: replica.meet(intent))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Lion":
        return deep_copy(self, self._group_argument, memo)

    def __getstate__(self) -> dict[str, Any]:
        kept = (*_OPTIONS, *_COUNTERS, "_group_argument")
        own = {name: getattr(self, name) for name in kept}
        return {**super().__getstate__(), **own, "_replica": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # load_state_dict() comes this way too
        self._backward, self._repeats = None, {}
        if "_remainder" in vars(self):
            self._remainder.note_buffers()
        else:
            self._remainder = Remainder(self, self._model)
        if self._replica is not None:
            self._replica.forget_agreement()


def _in_fp32(value: float) -> float:
    """Two hosts' cos() may differ in a double's last bit. Through str, a value such as 0.001 stays exact."""
    return float(str(np.float32(float(value))))
