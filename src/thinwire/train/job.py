"""What a program supplies to the training loop: a step, an evaluation, and what to save and export."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from thinwire.comm import require_equal
from thinwire.optim import LocalSGD, Stats
from thinwire.train.folder import RunFolder
from thinwire.train.launcher import Worker
from thinwire.train.launcher.mesh import replica_in
from thinwire.train.run_record import RunRecord


@dataclass
class Totals:
    """The counts of the whole run. They go through checkpoints, and to joiners."""

    step: int = 0
    skipped_steps: int = 0  # of those, for an inf or NaN
    tokens: int = 0  # of all workers
    seconds: float = 0.0
    bytes_sent: int = 0
    seconds_waited: float | None = 0.0  # None under DDP, which does not tell

    def add_traffic(self, sent: int, waited: float | None) -> None:
        self.bytes_sent += sent
        self.seconds_waited = None if waited is None else (self.seconds_waited or 0.0) + waited


class Job(ABC):
    """One worker's part of a training program. The loop makes each call on all workers, unless it says so.

    A subclass sets the attributes, and defines the abstract methods. The others have defaults.

    Attributes:
        folder: where the run is kept. None keeps nothing.
        model: what checkpoints hold, with `optimizer` and `scaler`.
        log_every: the steps between lines of progress. None is a live bar, or a line every few seconds.
        exporters: how many workers, from the leader on, take part in `export`.
        saves_first_state: whether a new run saves before its first step.
        exports_when_stopped: whether a run that is stopped also evaluates and writes its results.
        steps_flag: the flag that makes the run longer.
    """

    folder: RunFolder | None
    model: nn.Module
    optimizer: Optimizer
    scaler: torch.amp.GradScaler | None
    eval_every: int
    save_every: int
    log_every: int | None = None
    exporters = 1
    saves_first_state = False
    exports_when_stopped = True
    steps_flag: str

    def __init__(self, worker: Worker) -> None:
        self.group, self.device = worker.group, worker.device
        self.replica = replica_in(worker.mesh)  # the workers that hold the model between them
        self.totals = Totals()
        self.initial_loss: float | None = None

    @property
    @abstractmethod
    def steps(self) -> int:
        """The length of the run."""

    @property
    @abstractmethod
    def tokens_a_step(self) -> int:
        """Of one worker."""

    @abstractmethod
    def record(self) -> RunRecord:
        """What the run is, with the options that a resume inherits."""

    @abstractmethod
    def backward(self) -> float:
        """Computes the gradients of the step after `totals.step`, and returns this worker's loss."""

    @abstractmethod
    def update(self) -> None:
        """Steps the optimizer."""

    @abstractmethod
    def evaluate(self, *, briefly: bool) -> float:
        """The held-out loss, equal on all workers. `briefly` asks only whether it is finite."""

    @abstractmethod
    def describe_step(self, row: dict[str, Any], seconds: float) -> str:
        """The figures in a line of progress, from a row of metrics. Only a worker that prints is asked."""

    def describe(self) -> list[str]:
        """The lines to print before the first step."""
        return []

    def start(self) -> None:  # noqa: B027
        """For a run that has found no checkpoint."""

    def resume(self, extra: dict[str, Any], saved: RunRecord) -> None:
        """Takes up what `extra` returned. The model and the optimizer have been loaded."""
        self.totals, self.initial_loss = Totals(**extra["totals"]), saved.initial_loss

    def extra(self) -> dict[str, Any]:
        """What a checkpoint holds beside the model, the optimizer and the scaler."""
        return {"record": self.record().to_json(), "totals": asdict(self.totals)}

    def after_save(self) -> None:  # noqa: B027
        """For files that follow each checkpoint."""

    def export(self, folder: Path) -> None:  # noqa: B027
        """Writes the trained model. Only the `exporters` are asked."""

    def summary(self) -> dict[str, Any]:
        """More entries for summary.json."""
        return {}

    def describe_summary(self, summary: dict[str, Any]) -> list[str]:
        """The lines to print at the end."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """What a joiner gets beside the model and the optimizer."""
        return self.extra()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.resume(state, RunRecord.from_json(state["record"]))

    @property
    def learning_rate(self) -> float:
        """Of the step after `totals.step`."""
        return float(self.optimizer.param_groups[0]["lr"])

    @property
    def local_steps(self) -> int:
        """The steps in a round of local SGD, or 0 if the workers meet in every step."""
        return 0

    @property
    def applied_steps(self) -> int | None:
        """The steps that were not skipped. torch's own optimizers do not count them."""
        return getattr(self.optimizer, "steps", None)

    @property
    def stats(self) -> Stats:
        return getattr(self.optimizer, "stats", Stats())

    def traffic_since(self, before: Stats) -> tuple[int, float | None]:
        """The bytes that this replica has sent and the seconds that it has waited, since `stats` was that."""
        sent = self.replica.size * (self.stats.bytes_sent - before.bytes_sent)  # all shards send as much
        return sent, self.stats.seconds_waited - before.seconds_waited

    def end_round(self) -> None:
        """Under local SGD, gives all workers the same weights."""
        if isinstance(self.optimizer, LocalSGD) and self.group.is_member:
            before = self.stats
            self.optimizer.sync()
            self.totals.add_traffic(*self.traffic_since(before))

    def require_agreement(self, facts: dict[str, Any]) -> None:
        """Refuses workers and later joiners that differ in these. Call it before building the model."""
        self.group.together("the options", lambda members: require_equal(members, "the options", facts))
        self.group.require(facts)
