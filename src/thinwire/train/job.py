"""What a program supplies to the training loop: a step, an evaluation, and what to save and export."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from thinwire.comm import require_equal
from thinwire.optim import Stats
from thinwire.train.folder import RunFolder
from thinwire.train.launcher import Worker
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

    A subclass sets the attributes and defines the abstract methods. `start` and `load_state_dict` may change
    the attributes.
    """

    folder: RunFolder | None  # None keeps nothing
    record: RunRecord
    model: nn.Module  # checkpoints hold it, with the optimizer and the scaler
    optimizer: Optimizer
    scaler: torch.amp.GradScaler | None
    steps: int  # the length of the run
    steps_flag: str  # the flag that makes it longer
    tokens_a_step: int  # of one worker
    samples_a_step: int | None = None  # likewise. `backward` may change both
    speed: float | None = None  # its tokens a second, which the loop measures if members go at their own pace
    resumes = 0  # how often the run has been resumed
    eval_every: int
    save_every: int
    log_every: int | None = None  # None is a live bar, or a line every few seconds
    local_steps = 0  # in a round of local SGD. 0 if the workers meet in every step, or in the background
    counts_bytes = True  # whether `traffic_since` knows what the workers send
    report_to: tuple[str, ...] = ()  # the names of trackers, such as "tensorboard"
    exporters = 1  # how many workers, from the leader on, take part in `export`
    saves_first_state = False  # whether a new run saves before its first step
    exports_when_stopped = True  # whether a run that is stopped also evaluates and writes its results

    def __init__(self, worker: Worker) -> None:
        self.worker, self.group, self.device = worker, worker.group, worker.device
        self.totals = Totals()
        self.run_id = str((self.group.lineage or {}).get("run") or uuid.uuid4().hex)  # for trackers

    @abstractmethod
    def backward(self) -> float:
        """Computes the gradients of the step after `totals.step`, and returns this worker's loss."""

    @abstractmethod
    def update(self) -> None:
        """Steps the optimizer."""

    @abstractmethod
    def evaluate(self, *, briefly: bool) -> float:
        """The held-out loss, equal on all workers. `briefly` asks only whether it is finite.

        Under `bits`, `model.eval()` puts the common weights into the model, until `model.train()`.
        """

    @abstractmethod
    def describe_step(self, row: dict[str, Any], seconds: float) -> str:
        """The figures in a line of progress, from a row of metrics. Only a worker that prints is asked."""

    def describe(self) -> list[str]:
        """The lines to print before the first step."""
        return []

    def start(self) -> None:  # noqa: B027
        """For a run that has found no checkpoint."""

    def before_first_step(self) -> None:  # noqa: B027
        """After `start` or a resume, and on a worker that is about to join."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint holds, and a joiner gets, beside the model, the optimizer and the scaler."""
        counts = {"totals": asdict(self.totals), "resumes": self.resumes}
        return {"record": self.record.to_json(), "run_id": self.run_id, **counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals, self.record.initial_loss = Totals(**state["totals"]), state["record"]["initial_loss"]
        self.resumes, self.run_id = state.get("resumes", 0), state.get("run_id", self.run_id)

    def after_save(self) -> None:  # noqa: B027
        """For files that follow each checkpoint. Only the leader is asked."""

    def export(self, folder: Path) -> None:  # noqa: B027
        """Writes the trained model. Only the `exporters` are asked."""

    def tracked_figures(self) -> dict[str, Any]:
        """Of the last step, for the trackers, beside its row of metrics. Only the leader is asked."""
        return {}

    def summary(self) -> tuple[dict[str, Any], list[str]]:
        """More entries for summary.json, and the lines to print at the end."""
        return {}, []

    @property
    def learning_rate(self) -> float:
        """Of the step after `totals.step`."""
        return float(self.optimizer.param_groups[0]["lr"])

    @property
    def stats(self) -> Stats:
        return getattr(self.optimizer, "stats", Stats())

    def traffic_since(self, before: Stats) -> tuple[int, float | None]:
        """The bytes that this replica has sent and the seconds that it has waited, since `stats` was that."""
        sent = self.worker.replica.size * (self.stats.bytes_sent - before.bytes_sent)  # shards send alike
        return sent, self.stats.seconds_waited - before.seconds_waited

    def require_agreement(self, facts: dict[str, Any]) -> None:
        """Refuses workers and later joiners that differ in these. Call it before building the model."""
        self.group.together("the options", lambda members: require_equal(members, "the options", facts))
        self.group.require(facts)
