"""A step of several workers that are one voter: they average gradients, and the first takes the step.

It alone holds the optimizer's state and meets the other machines. The others are then given its weights,
so they cannot drift from it, whatever the optimizer and however it rounds.
"""

import contextlib
import functools
import logging
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from thinwire._utils.hashing import bytes_of, hash_json, hash_tensors
from thinwire._utils.introspection import schedulers_of
from thinwire._utils.optimizers import parameters_of
from thinwire._utils.shards import is_sharded
from thinwire._utils.tensors import in_batches
from thinwire.comm import describe_tensor, describe_workers, equalize, require_equal
from thinwire.comm.machine import MachineError
from thinwire.comm.serialization import hand_over
from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError, warn
from thinwire.exchange import Activity
from thinwire.optim.loss_scale import Scaling
from thinwire.optim.signature import Signature, matches
from thinwire.sync import in_fp32, is_trained
from thinwire.sync.join_state import load_progress, load_settings, progress_of, settings_of
from thinwire.sync.model.modules import ModelWatcher
from thinwire.sync.model.untrained import UntrainedTensors

logger = logging.getLogger(__name__)

T = TypeVar("T")

STEP = Activity.STEP
_BATCH_BYTES = 2**26
_CHECK_EVERY = 100  # for an optimizer that has no such option


class _Report(NamedTuple):
    """What each worker tells the others before a step. Bit i of a mask is for parameter i."""

    has_changed: bool  # its parameters, or its model
    trained: str
    with_gradient: str
    is_sparse: bool
    overflowed: bool
    edits: int  # of the weights in place, since the last step
    work: Any  # what it has told `group.report` since the last step


class _Effects(NamedTuple):
    """What the first worker tells the others after it."""

    shared: str
    counts: list[int]
    joins: int
    agreements: int
    has_restored_buffers: bool


class MachineStep:
    """All workers of the machine make each call."""

    def __init__(self, optimizer: Any, group: ElasticGroup, model: ModelWatcher) -> None:
        self._optimizer: Any = weakref.proxy(optimizer)
        self._group, self._machine = group, group.machine
        self._untrained = UntrainedTensors(optimizer, model)  # compared inside the machine
        self._model, self._buffers = model, model.buffer_backup
        self._signature: Signature | None = None
        self._carrier = torch.device("cpu")
        self._trained = self._steps = self._versions = 0
        self._copied: dict[Tensor, tuple[int, int]] = {}
        self._joins = self._agreements = 0  # of the first worker, as far as the others have followed

    @property
    def is_first(self) -> bool:
        return self._machine.rank == 0

    def step(self, scaling: Scaling, take: Callable[[], T]) -> T:
        """`take` is the first worker's step, and all return its JSON."""
        with self._machine.in_step():
            params = self._params()
            reports = self._meet(STEP, params, scaling.overflowed)
            self._compare(params, reports)
            with_gradient = _union(report.with_gradient for report in reports)
            self._average(_chosen(params, with_gradient), scaling.factor)
            scaling.overflowed = any(report.overflowed for report in reports)
            result, overflowed = self._lead(STEP, params, lambda: (take(), scaling.verdict))
        scaling.report(overflowed=overflowed)
        return result

    def sync(self, end_round: Callable[[], T]) -> T:
        """The first worker runs `end_round`, and all return its JSON."""
        with self._machine.in_step():
            self._meet(Activity.SYNC, params := self._params(), False)
            return self._lead(Activity.SYNC, params, end_round)

    def copy_from_first(
        self, held: Mapping[Tensor, Tensor], copies: dict[Tensor, Tensor], *, anew: bool = False
    ) -> None:
        """Keeps the others' `copies`, on the host, equal to what the first has `held`, by parameter.

        Args:
            anew: sends all of them, and the weights of their parameters too.
        """
        params, known = self._params(), {} if anew else self._copied
        self._copied = {param: (id(tensor), tensor._version) for param, tensor in held.items()}
        has_changed = (param in held and self._copied[param] != known.get(param) for param in params)
        with contextlib.suppress(MachineError):  # the first's step counts, and its next call raises
            masks = self._machine.share(STEP, [_mask(p in held for p in params), _mask(has_changed)])[0]
            kept, changed = (_chosen(params, int(mask, 16)) for mask in masks)
            for param in copies.keys() - set(kept):
                del copies[param]
            for param in changed:
                if self.is_first:  # from a GPU they would go by NCCL, where the others do not wait
                    values = held[param].to("cpu", param.dtype)
                else:
                    values = torch.empty_like(param, device="cpu")
                data = self._machine.broadcast(bytes_of(values)).view(param.dtype).view(param.shape)
                if not self.is_first:
                    copies[param] = data.cpu()
            if anew:
                self._spread(kept)

    def follow_load(self) -> None:
        """The first worker has loaded the optimizer's state, and all have loaded the model's."""
        optimizer = self._optimizer
        settings, counts = hand_over(self._machine, lambda: [settings_of(optimizer), self._counts()])
        if not self.is_first:
            load_settings(optimizer, settings)
            self._take_counts(counts)
        optimizer.follow_first_worker()
        self._untrained.note_buffers()

    def follow_counts(self) -> None:
        """A call other than a step may have changed those of the first worker."""
        with contextlib.suppress(MachineError):
            self._take_counts(self._machine.share(STEP, self._counts())[0])

    def _params(self) -> list[Tensor]:
        return list(dict.fromkeys(parameters_of(self._optimizer)))

    def _meet(self, topic: str, params: list[Tensor], overflowed: bool) -> list[_Report]:
        """Collectives of unequal size crash a backend, so this makes sure that all have the same tensors."""
        machine, gradients = self._machine, [param.grad for param in params]
        own = _Report(
            has_changed=not (matches(self._signature, params) and self._untrained.is_agreed),
            trained=_mask(map(is_trained, params)),
            with_gradient=_mask(gradient is not None for gradient in gradients),
            is_sparse=any(g is not None and g.layout != torch.strided for g in gradients),
            overflowed=overflowed,
            edits=_versions_of(params) - self._versions,
            work=self._group.work.take(),
        )
        reports = [_Report(*theirs) for theirs in machine.share(topic, own)]
        if self.is_first:
            self._group.report_work([report.work for report in reports])
        if any(report.is_sparse for report in reports):
            raise InputError("the workers of a machine average their gradients, which must not be sparse")
        trained = _union(report.trained for report in reports)
        if trained & ~self._trained or any(report.has_changed for report in reports):
            if any(map(is_sharded, params)):
                raise InputError("each worker of a machine holds the whole model: a sharded one needs mesh=")
            shapes = {f"parameter {index}": describe_tensor(param) for index, param in enumerate(params)}
            require_equal(machine, topic, {"the number of parameters": len(params), **shapes})
            self._carrier = machine.carrier(params[0].device)
            self._untrained.agree(machine, topic, _chosen(params, ~trained))
            self._signature, self._trained = Signature(params), trained
        return reports

    def _compare(self, params: list[Tensor], reports: list[_Report]) -> None:
        """The step will mend weights that differ. The user must hear of it all the same."""
        optimizer, trained, is_start = self._optimizer, _chosen(params, self._trained), not self._steps
        turn, since = divmod(self._steps, getattr(optimizer, "check_every", _CHECK_EVERY))
        self._steps += 1
        if since and len({report.edits for report in reports}) == 1:
            return
        gradients = [param.grad for param in trained if is_start and param.grad is not None]
        is_telling = any(gradient.any() and gradient.isfinite().all() for gradient in gradients)
        own = [
            hash_tensors(trained),
            self._untrained.fingerprint(turn),
            hash_json([in_fp32(group.get("lr")) for group in optimizer.param_groups]),
            is_telling and hash_tensors(gradients),
        ]
        weights, others, rates, gradient_hashes = zip(*self._machine.share(STEP, own), strict=True)
        if len(set(others)) > 1:
            self._untrained.agree(self._machine, STEP, _chosen(params, ~self._trained))
        if not self.is_first:
            return
        for name, hashes in (("weights", weights), ("learning rates", rates)):
            if odd := [rank for rank, theirs in enumerate(hashes) if theirs != hashes[0]]:
                logger.warning(
                    "before step %d, the %s of %s of this machine differed from those of its first worker, "
                    "which hold for all",
                    *(optimizer.steps + 1, name, describe_workers(odd)),
                )
        if is_telling and len(set(gradient_hashes)) == 1 and not self._has_local_ddp():
            warn(
                "all workers of this machine have the same gradients. If the model is wrapped in "
                "DistributedDataParallel, pass the bare one: the optimizer averages them. If not, give each "
                "worker its own batches, as ElasticSampler does"
            )

    def _has_local_ddp(self) -> bool:
        """As after `thinwire.init_process_group`. It sends nothing between machines."""
        wrappers = (each for each in self._model.modules if isinstance(each, DistributedDataParallel))
        return any(wrapper.process_group.size() == self._machine.size for wrapper in wrappers)

    def _average(self, params: list[Tensor], loss_scale: float) -> None:
        """In fp32 at least. A gradient that a worker lacks counts as zero."""
        for batch in _batches(params):
            wide = torch.promote_types(batch[0].dtype, torch.float32)
            flat = torch.zeros(sum(param.numel() for param in batch), dtype=wide, device=self._carrier)
            for param, part in _parts(batch, flat):
                if param.grad is not None:
                    part.copy_(param.grad)
            self._machine.add_up(flat if loss_scale == 1 else flat.div_(loss_scale))
            for param, part in _parts(batch, flat.div_(self._machine.size / loss_scale)):
                if param.grad is None:
                    param.grad = torch.empty_like(param)
                param.grad.copy_(part)

    def _lead(self, topic: str, params: list[Tensor], action: Callable[[], T]) -> T:
        """A step that the first worker has applied returns there, so that its loop counts it, and can save.

        If another worker has died meanwhile, it is the next call that raises.
        """
        results: list[T] = []

        def act() -> tuple[T, _Effects]:
            restores = self._buffers.restores
            results.append(action())
            replica = self._optimizer._replica
            shared, transaction = set(replica.shared), replica.transaction
            return results[0], _Effects(
                shared=_mask(param in shared for param in params),
                counts=self._counts(),
                joins=transaction.joins,
                agreements=transaction.agreements,
                has_restored_buffers=self._buffers.restores != restores,
            )

        try:
            result, effects = self._machine.lead(topic, act)
            self._follow(topic, params, _Effects(*effects))
        except MachineError:
            if not results:
                raise
            return results[0]
        return result

    def _follow(self, topic: str, params: list[Tensor], effects: _Effects) -> None:
        self._trained |= int(effects.shared, 16)  # by another machine, perhaps
        self._spread(_chosen(params, self._trained))  # a join also replaces those that the run has frozen
        if not self.is_first:
            self._take_counts(effects.counts)
            if effects.has_restored_buffers:
                self._buffers.restore()
        if effects.joins != self._joins:
            self._follow_join()
        if (effects.joins, effects.agreements) != (self._joins, self._agreements):  # more may have changed
            is_start = not (self._joins or self._agreements)
            equalize(self._machine, topic, self._untrained.watched_tensors(with_copies=is_start))
            self._untrained.adopt(self._untrained.watched)
        self._joins, self._agreements = effects.joins, effects.agreements
        self._versions = _versions_of(params)

    def _spread(self, params: list[Tensor]) -> None:
        for batch in _batches(params):
            count = sum(param.numel() for param in batch)
            flat = torch.empty(count, dtype=batch[0].dtype, device=self._carrier)
            for param, part in _parts(batch, flat) if self.is_first else ():
                part.copy_(param)
            flat = self._machine.broadcast(bytes_of(flat)).view(flat.dtype)
            for param, part in () if self.is_first else _parts(batch, flat):
                param.copy_(part)

    def _follow_join(self) -> None:
        """The others get what the first was sent, but for the optimizer's state."""
        optimizer, machine, tracked = self._optimizer, self._machine, self._group.tracked
        schedulers = schedulers_of(*optimizer.scheduled())
        progress, states = hand_over(machine, lambda: [progress_of(optimizer, schedulers), tracked.states()])
        changing, frozen = self._untrained.tensors()
        tensors = {**changing, **frozen, **tracked.module_tensors()}
        require_equal(machine, STEP, {name: describe_tensor(tensor) for name, tensor in tensors.items()})
        equalize(machine, STEP, [tensors[name] for name in sorted(tensors)], names=sorted(tensors))
        if not self.is_first:
            load_progress(optimizer, schedulers, progress)
            tracked.load_states(states)

    def _counts(self) -> list[int]:
        skips = self._optimizer.skips
        return [self._optimizer.steps, skips.skipped, skips.skipped_in_a_row]

    def _take_counts(self, counts: list[int]) -> None:
        optimizer = self._optimizer
        steps, optimizer.skips.skipped, optimizer.skips.skipped_in_a_row = counts
        optimizer._set_steps(steps)
        for scheduled in optimizer.scheduled():
            vars(scheduled)["_opt_called"] = True  # or a scheduler would warn that it was stepped first


def _mask(flags: Iterable[bool]) -> str:
    """In hexadecimal, since JSON's integers have a limit."""
    return f"{sum(1 << index for index, flag in enumerate(flags) if flag):x}"


def _union(masks: Iterable[str]) -> int:
    return functools.reduce(operator.or_, (int(mask, 16) for mask in masks))


def _chosen(params: list[Tensor], mask: int) -> list[Tensor]:
    return [param for index, param in enumerate(params) if mask >> index & 1]


def _versions_of(params: list[Tensor]) -> int:
    return sum(param._version for param in params)


def _batches(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """Each has one dtype, and some values."""
    for dtype in dict.fromkeys(param.dtype for param in params):
        alike = dict(enumerate(param for param in params if param.dtype == dtype and param.numel()))
        yield from (list(batch.values()) for batch in in_batches(alike, _BATCH_BYTES))


def _parts(params: list[Tensor], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for param, part in zip(params, flat.split([param.numel() for param in params]), strict=True):
        yield param, part.view(param.shape)
