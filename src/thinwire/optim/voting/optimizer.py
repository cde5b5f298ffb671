"""The optimizer that votes on any direction."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast

import torch
from torch.optim.optimizer import ParamsT

from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import local
from thinwire.comm import GroupLike, resolve_group
from thinwire.errors import ExchangeError, warn
from thinwire.kernels import Kernels
from thinwire.optim.base import BaseOptimizer, evaluate, place_gradients
from thinwire.optim.loss_scale import report_skip, scaling_of
from thinwire.optim.ownership import for_loading, for_saving
from thinwire.optim.replicated import ReplicatedOptimizer
from thinwire.optim.signature import Signature
from thinwire.optim.voting.adapter import DirectionAdapter
from thinwire.optim.voting.direction import Direction
from thinwire.optim.voting.replica import VotingReplica
from thinwire.optim.voting.slots import FusedDirection
from thinwire.sync import ReplicaGroup, Skips

_OPTIONS = ("aggregate", "ties", "rounds", "check_every", "max_skips")


class VotingOptimizer(BaseOptimizer, ReplicatedOptimizer):
    """An optimizer in which each worker proposes a direction, and all follow the majority of the signs.

    Give it the parameters of the model without DDP, and give each worker its own batches. A step is:

        c = direction.propose(p, g, state, settings)    # on each worker
        D = sign(sum of sign(c) over the workers)       # or their mean, with aggregate="average"
        p = p * (1 - lr * weight_decay) - lr * D
        direction.commit(p, g, state, settings)

    All workers hold bit-identical weights after every step. An inf or NaN on any of them skips the
    step on all. Checkpoints, sharding, elastic groups and the trainers work with any direction.

    Args:
        params: parameters or parameter groups, in any mix of fp32, bf16 and fp16.
        direction: an object with the three methods of `Direction`.
        lr: how far each weight moves in a step. Start at a quarter of the rate that suits AdamW.
        weight_decay: decoupled weight decay. Start at four times AdamW's.
        aggregate: "vote" follows the majority. "average" follows the mean sign, and sends more bits.
        ties: "alternate" breaks a tie at random, and the other way in the next step. "zero" leaves the weight
            where it is, and sends half as much again among an even number of workers.
        rounds: 1 sends all signs to each of the other N - 1 workers. That saves a round trip, costs N - 1
            bits per parameter, and gives the same weights. It suits long links and few parameters.
        group: a torch process group, an `ElasticGroup`, or None for torch's default group.
            Without any group the worker is alone. For sharded parameters, None is the mesh's "replica" axis.
        compensate: keeps the rounding error of 16-bit weights, so that small steps add up. It takes 2 bytes
            per parameter, and can be set for each parameter group.
        check_every: the number of steps between comparisons of the workers' weights.
        max_skips: `NonFiniteError` is raised after this many skipped steps in a row.
        kernel: the CPU kernels, from those that `thinwire info` lists. None takes the fastest. CUDA tensors
            use Triton kernels, unless this is "reference".
        **settings: more entries for each parameter group, which the direction reads. Each is a number, a
            string, None or a list of those, and must be the same on all workers.

    Examples:
        >>> class SignSGD:
        ...     def init(self, param, settings):
        ...         return {}
        ...     def propose(self, param, grad, state, settings):
        ...         return grad
        ...     def commit(self, param, grad, state, settings):
        ...         pass
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = VotingOptimizer(model.parameters(), SignSGD(), lr=1e-4)
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()

    Paper: Bernstein et al., signSGD with Majority Vote, arXiv 1810.05291.
    """

    _format: FusedDirection
    _COPIED = (*_OPTIONS, "group_argument", "direction", "_format", "_kernels", "_skips")

    def __init__(
        self,
        params: ParamsT,
        direction: Direction,
        lr: float = 1e-4,
        weight_decay: float = 0.0,
        *,
        aggregate: Literal["vote", "average"] = "vote",
        ties: Literal["alternate", "zero"] = "alternate",
        rounds: Literal[1, 2] = 2,
        group: GroupLike = None,
        compensate: bool = True,
        check_every: int = 100,
        max_skips: int = 32,
        kernel: str | None = None,
        **settings: Any,
    ) -> None:
        _check_options(aggregate, ties, rounds, check_every, max_skips)
        if group is not None:
            resolve_group(group)  # a bad one is refused now, not at the first step
        self.aggregate, self.ties, self.rounds = aggregate, ties, rounds
        self.check_every, self.max_skips, self.group_argument = check_every, max_skips, group
        self.direction, self._kernels, self._skips = direction, Kernels(kernel), Skips()
        self._format = (
            direction if isinstance(direction, FusedDirection) else DirectionAdapter(direction, [*settings])
        )
        super().__init__(
            params, {"lr": lr, "weight_decay": weight_decay, "compensate": compensate, **settings}
        )
        self._watch(self._model)

    def configure(self, **changes: Any) -> None:
        """Before the first step, changes an option or a setting of every parameter group, but not `group`."""
        if self._replica is not None:
            raise RuntimeError("configure() must come before the first step")
        if unknown := changes.keys() - {*_OPTIONS, "kernel", *self.defaults}:
            raise TypeError(f"configure() cannot change {min(unknown)!r}")
        kernels = Kernels(changes.pop("kernel")) if "kernel" in changes else self._kernels
        options = {name: changes.pop(name, old) for name, old in self.options.items()}
        _check_options(**options)
        for group in self.param_groups:
            self._format.check(group | changes)
        vars(self).update(options, _kernels=kernels)
        for group in (self.defaults, *self.param_groups):
            group.update(changes)

    @property
    def options(self) -> dict[str, Any]:
        """Those that are not in the parameter groups."""
        return {name: getattr(self, name) for name in _OPTIONS}

    @property
    def kernel(self) -> str:
        """The kernels that the parameters run on, such as "avx2" or "reference"."""
        return self._kernels.name_for(list(map(local, parameters_of(self))))

    @property
    def state_kind(self) -> str:
        return self._format.state_kind

    @property
    def skips(self) -> Skips:
        self._settle()
        return self._skips

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, together with every other worker. After a ThinwireError it was not applied."""
        with scaling_of(self) as scaling:
            endings: list[bool] = []

            def on_end(is_skipped: bool) -> None:
                endings.append(is_skipped)
                scaling.report(overflowed=is_skipped)
                self._end_step(skipped=is_skipped)
                if is_skipped:
                    report_skip(self)

            def vote() -> bool:
                replica, signature = self._prepared_replica()
                if not signature.is_plain:
                    place_gradients(parameters_of(self))
                replica.step(signature, scaling, on_end, has_buffers=self._model.buffer_backup.has_buffers)
                return endings[-1]

            loss = evaluate(closure)
            try:
                if self.machine_step is None:
                    vote()
                else:
                    self._begin_step()
                    is_skipped = self.machine_step.step(scaling, vote)
                    if not self.machine_step.is_first:
                        on_end(is_skipped)
            except ExchangeError as error:
                raise type(error)(f"step {self.steps + 1} was not applied: {error}") from error.__cause__
        return loss

    @contextlib.contextmanager
    def overlap(self) -> Iterator[None]:
        """A context for a step's last backward pass, in which signs are sent as soon as they are known.

        The result is bit-identical to the plain step, but for signs near zero under Muon. The gradients must
        not change between the pass and `step()`, as by clipping or a GradScaler: `step()` then raises on all
        workers. Start no collective of your own on the voters' process group inside the block. If one comes
        between the block and `step()`, all workers must use the block, and an `ElasticGroup` allows none.

        The first such pass only records the order of the gradients. Nothing is sent early if `torch.compile`
        has made the backward pass one graph.
        """
        if self.machine_step is not None:
            warn(
                "overlap() has no effect on a machine of several workers, whose gradients are averaged first"
            )
            yield
            return
        replica, _ = self._prepared_replica()
        with replica.overlap():
            yield

    def state_dict(self) -> dict[str, Any]:
        """This worker's own state, marked as such. It never communicates."""
        return for_saving(super().state_dict(), self._group, is_own=any(self.state.values()))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuses the state of another of these workers."""
        super().load_state_dict(for_loading(state_dict, self._group))
        if not self.holds_state:
            self.state.clear()

    @torch._disable_dynamo
    def _prepared_replica(self) -> tuple[VotingReplica, Signature]:
        """Catches up with whatever was done to the model since the last step."""
        self._begin_step()
        signature = self._fit_state()
        replica = cast(VotingReplica, self._current_replica())
        if not self._untrained.is_agreed:
            replica.forget_agreement()
        return replica, signature

    def _settle(self) -> None:
        if self._replica is not None:
            cast(VotingReplica, self._replica).settle()

    def _make_replica(self, replicas: ReplicaGroup) -> VotingReplica:
        return VotingReplica(self, replicas, self._untrained, self._format, self._kernels)

    def _set_steps(self, steps: int) -> None:
        self.steps = steps

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_untrained" in vars(self):  # load_state_dict() comes this way too
            self._untrained.note_buffers()
        else:
            self._watch(self._model)
        if self._replica is not None:
            self._replica.forget_agreement()


def _check_options(aggregate: str, ties: str, rounds: int, check_every: int, max_skips: int) -> None:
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
