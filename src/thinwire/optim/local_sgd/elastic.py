"""LocalSGD in an elastic group. Each stage of a mean is a round of the group, and joiners come in at any.

Between two stages the transfer stays in flight on that epoch's Gloo group. If the members have changed by
the next stage, they all begin it again from the weights that they had set aside.
"""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, TypeVar

import torch
from torch import Tensor

from thinwire.comm import Group
from thinwire.comm.parts import named_parts
from thinwire.comm.shards import is_sharded, local
from thinwire.comm.site import Site
from thinwire.elastic import DroppedError, ElasticGroup, uninterrupted
from thinwire.exchange.mean import roll_call
from thinwire.optim.local_sgd.link import SYNC, Link, Offer, Outcome, Stage
from thinwire.optim.local_sgd.worker import COUNT, Progress, Worker
from thinwire.optim.voting.replica import STEP
from thinwire.optim.workers import Majority
from thinwire.sync.join_state import Heritage
from thinwire.sync.model.untrained import Remainder

logger = logging.getLogger(__name__)

T = TypeVar("T")


class ElasticLink(Link):
    group: ElasticGroup

    def __init__(
        self, group: ElasticGroup, site: Site, worker: Worker, heritage: Heritage, remainder: Remainder
    ) -> None:
        super().__init__(group, site)
        self._worker, self._state = worker, SharedState(worker, heritage, remainder)
        self._majority = Majority(group)
        group.claim(self._state)

    def agree(self, action: Callable[[Group], T]) -> T:
        self.group.restart_transfers()
        result = self.group.across_replicas(STEP, action)
        if not self.group.is_member:
            raise DroppedError
        return result

    def meet(self, activity: str) -> None:
        """The group's heartbeats show who is in which call."""

    def share(self, topic: str, value: Any) -> list[Any]:
        return self.group.across_replicas(topic, lambda voters: voters.share(topic, value))

    def carry(self, stage: Stage, offer: Offer) -> Outcome:
        while True:
            outcome = self._try(stage, offer)
            if "settings" not in outcome and "state_hashes" not in outcome:
                return outcome
            self.release()
            self._settle(outcome)

    def join(self) -> bool:
        if self.group.is_member:
            return False
        self.release()
        self.group.join(self._state)
        logger.info("joined the run at step %d", self._worker.progress.steps + 1)
        return True

    def journal(self, record: Callable[[], Any]) -> None:
        self.group.journal(record)

    def numbers_of(self, ranks: list[int]) -> list[int]:
        return self._majority.numbers_of(ranks)

    def outlasts(self, ranks: list[int]) -> bool:
        return self._majority.outlasts(self.numbers_of(ranks))

    def _try(self, stage: Stage, offer: Offer) -> Outcome:
        own: list[Outcome] = []
        # sync() has no joiners: one would come out of its step() a step late, and find no GradScaler here.
        is_step = COUNT in self._worker.progress.agenda
        topic, state = (STEP, self._state) if is_step else (SYNC, None)

        def attempt(everyone: Group, voters: Group) -> Outcome | None:
            # A round must not end before all have begun it, and an earlier stage's data cannot show that.
            if stage != "land" or not is_step or (self._mean is not None and self._mean.group is voters):
                roll_call(everyone, topic)
            own[:] = [self._advance(voters, stage, offer)]
            if everyone is voters:
                return own[0]
            roll_call(everyone, topic)  # each shard then holds its own result, which needs no hand-over
            return None

        outcome: Outcome | None = self.group.step(topic, attempt, state, waits=is_step)
        return own[0] if outcome is None else outcome

    def _settle(self, outcome: Outcome) -> None:
        """The majority tries again, once the others have gone."""
        if self._majority.has_drifted(outcome.get("state_hashes")):
            logger.warning("this worker's anchors or outer state have drifted. It takes those of the others")
            self.group.step_out("its anchors had drifted")
            raise DroppedError
        self._majority.leave_if_different(outcome.get("settings"))


class SharedState:
    """The `Replicated` for a joiner: anchors and outer state, or in the warm-up weights and inner state."""

    def __init__(self, worker: Worker, heritage: Heritage, remainder: Remainder) -> None:
        self._worker, self._heritage, self._remainder = worker, heritage, remainder

    def begin_transfer(self) -> None:
        self._heritage.search_again()

    def facts(self) -> dict[str, Any]:
        return {**self._heritage.facts(), **self._worker.facts(), **self._remainder.facts()}

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        changing, frozen = self._remainder.tensors()
        synced = {*self._worker.synced, *self._worker.anchors.of}
        for index, param in enumerate(self._worker.inner.params()):
            if param not in synced:
                frozen |= named_parts(f"parameter {index}", param)
                continue
            for name, tensor in self._worker.shared_tensors(param).items():
                changing[f"the outer {name} of parameter {index}" if name else f"parameter {index}"] = tensor
        return changing, frozen

    def own_weights(self) -> list[Tensor]:
        return [local(param) for param in self._worker.synced]

    def rest(self, *, with_own_state: bool) -> Any:
        worker, anchors = self._worker, self._worker.anchors
        outer = [anchors.outer_state(param) for param in worker.synced] if anchors.of else None
        # In the warm-up it is the same on all, and changes at every step: only the last offer needs it.
        is_needed = outer is None and not with_own_state
        inner = (
            [worker.inner.optimizer.state.get(param, {}) for param in worker.synced] if is_needed else None
        )
        return {
            "heritage": self._heritage.state_dict(),
            "watched": self._remainder.watched,
            "progress": asdict(worker.progress),
            "synced": worker.indices_of(worker.synced),
            "trained": [param.requires_grad for param in worker.inner.params()],
            "outer settings": anchors.settings,
            "outer": outer and [_describe(state, with_values=False) for state in outer],
            "inner": inner and [_describe(state, with_values=True) for state in inner],
        }

    def load(self, tensors: Mapping[str, Tensor], rest: Any) -> None:
        worker, anchors = self._worker, self._worker.anchors
        with uninterrupted():
            self._heritage.load_state_dict(rest["heritage"])
            for param, is_trained in zip(worker.inner.params(), rest["trained"], strict=True):
                param.requires_grad_(is_trained).grad = None
            worker.progress, anchors.settings = (
                Progress(**copy.deepcopy(rest["progress"])),
                rest["outer settings"],
            )
            worker.errors, worker.unsent, worker.sent, worker.is_absent = {}, {}, {}, True
            worker.adopt(rest["synced"], with_anchors=bool(rest["outer"]))
            outer = {
                param: _rebuild(described, param, anchors.outer_state(param))
                for param, described in zip(worker.synced, rest["outer"] or (), strict=False)
            }
            anchors.replace({param: anchors.of[param] for param in outer}, outer)
            for param, described in zip(worker.synced, rest["inner"] or (), strict=False):
                worker.inner.optimizer.state[param] = _rebuild(described, param, {})
            changing, frozen = self.tensors()
            for name, tensor in tensors.items():
                (changing if name in changing else frozen)[name].copy_(tensor)
            self._remainder.adopt(rest["watched"])
            worker.inner.publish(worker.synced)
            worker.return_to_anchors(list(anchors.of))
            if worker.progress.flight is not None:
                worker.remember_weights(worker.flat_of(worker.progress.flight["params"]))

    def replay(self, record: Any) -> None:
        with uninterrupted():
            self._worker.move_anchors(*record)


def _describe(state: dict[str, Any], *, with_values: bool) -> dict[str, Any]:
    """One parameter's optimizer state, as enough to make its tensors on another worker."""
    tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
    return {
        "plain": {name: value for name, value in state.items() if name not in tensors},
        "tensors": {
            name: [is_sharded(t), list(t.shape), local(t) if with_values else local(t).new_empty(0)]
            for name, t in tensors.items()
        },
    }


def _rebuild(described: dict[str, Any], param: Tensor, held: dict[str, Any]) -> dict[str, Any]:
    """Keeps the tensors that are `held` already, since they are not sent if they are right."""
    state = dict(described["plain"])
    for name, (was_sharded, shape, values) in described["tensors"].items():
        if name in held:
            state[name] = held[name]
        elif name != "step" and (was_sharded or (not is_sharded(param) and list(param.shape) == shape)):
            state[name] = torch.zeros_like(param, dtype=values.dtype)
        else:  # torch counts on the host
            state[name] = torch.zeros(
                shape, dtype=values.dtype, device="cpu" if name == "step" else param.device
            )
        if values.numel():
            local(state[name]).copy_(values)
    return state
