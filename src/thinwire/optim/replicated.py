"""The base of the optimizers that keep replicas equal by themselves: the voting ones, and LocalSGD."""

import contextlib
import copy
import logging
import numbers
import os
import weakref
from abc import abstractmethod
from typing import Any, Literal, Self

import torch.distributed as dist
from torch.optim import Optimizer

from thinwire._utils.optimizers import parameters_of
from thinwire.comm import Group, GroupLike, SoloGroup, resolve_group
from thinwire.elastic import DroppedError, ElasticGroup
from thinwire.elastic.settings import MACHINE_VARIABLE
from thinwire.errors import InputError, warn
from thinwire.exchange import Activity
from thinwire.optim.base import Stats
from thinwire.optim.lightning_wrappers import forward_if_wrapper
from thinwire.optim.machine import MachineStep
from thinwire.optim.marks import Marks
from thinwire.sync import Replica, ReplicaGroup, Skips, find_replica_group
from thinwire.sync.model.modules import ModelWatcher
from thinwire.sync.model.untrained import UntrainedTensors

logger = logging.getLogger(__name__)


class SyncedElsewhere(SoloGroup):
    """For replicas that DDP, FSDP or local SGD keep equal. Each steps alone, but all save together."""


class ReplicatedOptimizer(Optimizer):
    """All that checkpoints, trainers and launchers need to know of such an optimizer.

    Attributes:
        group_argument: what it was given as `group=`.
        machine_step: what its steps go through, if several workers of this machine are one voter.
        has_own_weights: whether replicas are meant to differ between two exchanges.
        in_background: whether its exchanges run while the training goes on.
        bits: its budget, if it has one. Then `model.eval()` and a state dict give the common weights.
        counts_samples: whether members step at their own pace, so that `steps` counts the run's samples.
        zero_if_missing: the names in a parameter's state that count as zero on a worker that lacks them.
    """

    group_argument: GroupLike
    machine_step: MachineStep | None = None
    has_own_weights = in_background = False
    bits: float | Literal["auto"] | None = None
    zero_if_missing: tuple[str, ...] = ()
    counts_samples = False
    checks_faults = True
    """Whether this worker looks out for gradients that are far out of line. You may set it."""
    global_batch_size: int | None = None
    """The samples in one of the run's steps, if `steps` counts samples. It is known after the first step."""
    _step_supports_amp_scaling = True  # a GradScaler must not skip the step on one worker only
    _replica: Replica | None = None
    _model: ModelWatcher

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        forward_if_wrapper(cls)

    @property
    @abstractmethod
    def steps(self) -> int:
        """The run's steps so far, which are the same on all workers.

        Under `bits="auto"` in an `ElasticGroup`, it is this worker's estimate of the samples of all workers,
        over `global_batch_size`. It never falls, and `sync`, `save` and `load` make it equal on all.
        """

    @property
    def advance(self) -> int:
        """What the last call of `step()` added to `steps`."""
        return int(self.steps > 0 and not self.skips.skipped_in_a_row)

    @property
    def batch_size(self) -> int:
        """The samples in each of this worker's steps. You may set it. The default is a sampler's, or 1."""
        group = self.group_argument
        return self._batch_size or (isinstance(group, ElasticGroup) and group.work.batch_size) or 1

    @batch_size.setter
    def batch_size(self, samples: int) -> None:
        self._batch_size = _count("batch_size", samples)

    def every(self, steps: int, *, together: bool = True) -> bool:
        """Whether the last call of `step()` has brought `self.steps` to a multiple of `steps`.

        Ask after each step. The count then skips no such multiple, so all members can save or evaluate there.
        Without `together`, as for a log, it may skip one, and the answer is True once it has passed it.
        """
        steps = _count("the steps of every()", steps)
        if together:
            self.marks.add_multiples(steps)
        return self.steps // steps > (self.steps - self.advance) // steps

    def reached(self, step: int) -> bool:
        """Whether `steps >= step`. Once you have asked, `steps` does not skip it, so all loops end there."""
        self.marks.ends.add(_count("the step of reached()", step, least=0))
        return self.steps >= step

    @property
    @abstractmethod
    def skips(self) -> Skips: ...

    @property
    def stats(self) -> Stats:
        """This worker's `bytes_sent` (payload only), `seconds_waited`, `members` and `skipped_steps`.

        Under NCCL it is the GPU's stream that waits, so `seconds_waited` reads low.
        """
        if self._replica is None and self.group_argument is None and not dist.is_initialized():
            return Stats(skipped_steps=self.skips.skipped)
        group = self._group()
        members = group.size // (group.shards or 1)
        return Stats(group.bytes_sent, group.seconds_waited, members, self.skips.skipped)

    @property
    def holds_state(self) -> bool:
        """Of a machine's workers, only the first does."""
        return self.machine_step is None or self.machine_step.is_first

    def sync(self) -> None:
        """Gives all workers the same weights. Under a vote they always have them."""

    def meet(self, activity: Activity, group: Group | None = None) -> Group:
        """Returns `group`, by default that of all shards and replicas.

        If it is that one, this raises on all of them unless all have come for `activity`.
        """
        if isinstance(self.group_argument, SyncedElsewhere):
            return group or resolve_group(None, near=next(iter(parameters_of(self)), None))
        if isinstance(elastic := self.group_argument, ElasticGroup):
            if self.in_background and group in (None, elastic):  # else the heartbeats show who is in a call
                self._meet_members(activity, elastic)
            return group or elastic
        replica = self._current_replica()
        everyone, site = replica.replicas.group, replica.replicas.site
        if site.size > 1 and everyone.shards is None:
            expected, everyone = site.size * everyone.size, resolve_group(None)
            if group is None and everyone.size != expected:
                raise ValueError("pass as group= the workers of all shards and replicas of this optimizer")
        if group is None or group.is_same(everyone):
            self._meet_replicas(activity)
        return group or everyone

    def follow_first_worker(self) -> None:
        """All workers of a machine call it, once the first has saved or loaded for them."""

    def note_weights(self) -> None:
        """The model's weights were just loaded together with this optimizer's state."""

    def was_absent(self, saved_groups: list[dict[str, Any]]) -> bool:
        """Whether the worker that saved these parameter groups had no part in the exchange in flight."""
        return False

    def scheduled(self) -> list[Optimizer]:
        """The optimizers that may have schedulers."""
        return [self]

    @abstractmethod
    def _make_replica(self, replicas: ReplicaGroup) -> Replica: ...

    @abstractmethod
    def _set_steps(self, steps: int) -> None: ...

    def _meet_members(self, activity: Activity, group: ElasticGroup) -> None:
        if self.machine_step is None or group.machine.is_leading:
            self._meet_replicas(activity)
        else:
            group.machine.lead(activity, lambda: self._meet_replicas(activity))
            self.follow_first_worker()

    def _meet_replicas(self, activity: Activity) -> None:
        with contextlib.suppress(DroppedError):  # it then goes on alone, until its next step
            self._current_replica().transaction.meet(activity)

    def _watch(self, model: ModelWatcher) -> None:
        self.marks, self._batch_size = Marks(), 0
        self._untrained, group = UntrainedTensors(self, model), self.group_argument
        if isinstance(group, ElasticGroup):
            group.work.optimizer = weakref.ref(self)
            if group.machine.size > 1:
                self.machine_step = MachineStep(self, group, model)

    def _current_replica(self) -> Replica:
        """The default group is looked up at each step, since it may be made or replaced at any time."""
        known = self._replica.replicas if self._replica else None
        replicas = find_replica_group(parameters_of(self), self.group_argument, known)
        if self._model.has_stand_ins and not replicas.is_alone:
            raise InputError(
                "a wrapper such as DeepSpeed's or ColossalAI's ZeRO has replaced the parameters of this "
                f"{type(self).__name__} with its own shards, which must not be made equal on all workers. "
                "ZeRO sends whole gradients anyway, so give it thinwire.FusedLion. To shard a model and "
                "still send little, use thinwire.shard"
            )
        if self._replica is None or replicas is not known:
            self._replica = self._make_replica(replicas)
            if replicas.site.size > 1 and replicas.is_alone and replicas.is_first and not self.group_argument:
                logger.warning(
                    "all workers hold one replica, so %s has nobody to exchange with, and steps on reduced "
                    'gradients. Give the mesh a "replica" axis, and shard with sync_replicas=False',
                    type(self).__name__,
                )
            if replicas.is_alone and self.group_argument is None and os.environ.get(MACHINE_VARIABLE):
                warn(
                    f"this {type(self).__name__} has no group, so each worker trains alone: under `thinwire "
                    "run`, give it or its trainer group=thinwire.ElasticGroup.from_env()"
                )
        return self._replica

    def _group(self) -> Group:
        if isinstance(self.group_argument, ElasticGroup):
            return self.group_argument
        if self._replica is not None:
            return self._replica.replicas.group
        return find_replica_group(parameters_of(self), self.group_argument, None).group

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.group_argument)] = self.group_argument  # a process group can only be shared
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


def _count(name: str, value: int, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)
