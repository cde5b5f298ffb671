"""The training loop, which runs any job in one worker."""

import math
import time
from dataclasses import asdict
from typing import Any

import torch

from thinwire._utils.console import say
from thinwire.errors import ExchangeError, NonFiniteError
from thinwire.train.coordinator import Coordinator, StepReport
from thinwire.train.display import Progress
from thinwire.train.job import Job
from thinwire.train.launcher import Ending, Worker
from thinwire.train.launcher.mesh import naming_lost_workers
from thinwire.train.storage import Storage


class TrainingLoop:
    """Every worker runs it in step. The leader also writes the results.

    An elastic worker can cease to be a member in any call that all make. It then goes straight to its next
    step, inside which it joins and gets the job's state.

    The model never runs inside `group.together`, which a loss elsewhere may start again on only some of a
    replica's shards.
    """

    def __init__(self, job: Job, worker: Worker) -> None:
        self._job, self._worker, self._group = job, worker, worker.group
        self._coordinator = Coordinator(worker)
        self._storage = None if job.folder is None else Storage(job, job.folder, self._coordinator)
        self._progress: Progress | None = None
        self._val_loss, self._step_seconds = math.nan, math.inf

    def run(self) -> Ending:
        """Trains until the last step, or until a stop is requested."""
        try:
            return self._train() if self._begin() else Ending.FINISHED
        finally:
            self._end_display()
            if self._storage:
                self._storage.close()

    def _begin(self) -> bool:
        """Starts or resumes, and evaluates. Returns whether there is anything left to do."""
        job, group, storage = self._job, self._group, self._storage
        resumes = storage is not None and storage.resume()
        if group.is_member and not resumes:
            job.start()
        group.track(model=job.model, job=job)
        step = job.totals.step
        if storage and step >= job.steps and storage.has_results():
            self._say(
                f"the run in {storage.folder.path} has taken {step} steps: raise {job.steps_flag} for more"
            )
            return False
        self._say(*job.describe())
        self._val_loss = self._evaluate()
        if group.is_member:
            job.initial_loss = job.initial_loss if resumes else self._val_loss
            self._say(
                f"{'resuming at ' * resumes}step {step}/{job.steps}  validation loss {self._val_loss:.3f}"
            )
        if storage:
            if job.saves_first_state and not resumes:
                storage.save(is_last=False)
            storage.begin()
        return True

    def _train(self) -> Ending:
        job, group, storage = self._job, self._group, self._storage
        try:
            with naming_lost_workers():
                return self._take_steps()
        except ExchangeError as error:
            if not (storage and group.is_elastic and group.is_member and job.totals.step):
                raise
            raise ExchangeError(f"{error}. {storage.rescue()}: {self._how_to_resume}") from error

    def _take_steps(self) -> Ending:
        job, group, storage = self._job, self._group, self._storage
        is_last = job.totals.step >= job.steps
        while not (is_last and group.is_member and self._finish()):
            if self._worker.stop.request and not group.is_member:
                return Ending.LEFT
            row, report, seconds = self._step()
            if storage:
                storage.add_row(row)
            step = job.totals.step
            is_done = step == job.steps
            is_last = is_done or report.run_stops
            if is_done:
                job.end_round()
            if is_done or step % job.eval_every == 0:
                self._validate(row)
            if storage and (is_last or step % job.save_every == 0):
                self._require_finite_model()
                storage.save(is_last=is_last)
            if is_last and not is_done and job.exports_when_stopped:
                job.end_round()  # after the save: the checkpoint keeps the round, and so resumes exactly
                self._validate(row)
            if is_last:
                row.update(asdict(job.totals))
            if storage:
                storage.write_metrics()
            self._show(row, seconds)
            if report.worker_leaves and not is_last:
                self._say(f"leaving after step {step}: the run goes on")
                return Ending.LEFT
        return Ending.FINISHED if job.totals.step >= job.steps else Ending.STOPPED

    def _step(self) -> tuple[dict[str, Any], StepReport, float]:
        """Returns the step's row of metrics, what the workers told each other, and its seconds."""
        job, began = self._job, time.monotonic()
        before = job.stats  # under overlap, most of a step's bytes leave in the backward pass
        loss = job.backward()
        read_report = self._coordinator.start_report(loss, job.totals, self._step_seconds, job.local_steps)
        job.update()
        report, seconds = read_report(), time.monotonic() - began

        totals, lr, tokens = job.totals, job.learning_rate, job.tokens_a_step * report.batches
        sent, waited = job.traffic_since(before)
        # The time that a worker took to join is not the run's.
        self._step_seconds, waited = (seconds, waited) if report.own_batch_counts else (0.0, 0.0)
        report.follow_leader(totals)
        totals.add_traffic(sent, waited)
        totals.seconds += self._step_seconds
        totals.step += 1
        totals.tokens += tokens
        if (applied := job.applied_steps) is not None:
            totals.skipped_steps = totals.step - applied
        figures = {"loss": report.loss, "lr": lr, "tokens_per_second": tokens / seconds}
        return {**asdict(totals), **figures, **self._coordinator.membership()}, report, seconds

    def _evaluate(self, *, briefly: bool = False) -> float:
        """It leaves the random state as it was, so how often a run evaluates does not change its weights."""
        device = self._job.device
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            return self._job.evaluate(briefly=briefly)

    def _validate(self, row: dict[str, Any]) -> None:
        self._val_loss = self._evaluate()
        if self._group.is_member:
            row["val_loss"] = self._val_loss

    def _require_finite_model(self) -> None:
        if not math.isfinite(self._evaluate(briefly=True)) and self._group.is_member:
            raise NonFiniteError(
                f"the model has diverged by step {self._job.totals.step}, so it was not saved over the last "
                "checkpoint: lower the learning rate"
            )

    def _finish(self) -> bool:
        """Writes the results. Returns whether this worker was a member to the end."""
        self._end_display()
        job, storage, totals = self._job, self._storage, asdict(self._job.totals)
        step = totals.pop("step")
        is_finished = step >= job.steps
        if storage and (is_finished or job.exports_when_stopped):
            summary = {"val_loss": self._val_loss, "initial_val_loss": job.initial_loss, "steps": step}
            summary |= {"finished": is_finished, "workers": self._group.size, **job.summary(), **totals}
            storage.write_results(summary)
            if not self._group.is_member:
                return False
            program = storage.folder.program
            place = self._coordinator.place_of_results(
                storage.folder.path, program.spell(program.folder_option)
            )
            self._say(*job.describe_summary(summary), f"results are in {place}")
        if not is_finished:
            self._say(f"stopped at step {step}: {self._how_to_resume}")
        return True

    def _say(self, *lines: str) -> None:
        for line in lines if self._coordinator.speaks else ():
            say(line)

    def _show(self, row: dict[str, Any], seconds: float) -> None:
        if self._coordinator.speaks:
            self._progress = self._progress or Progress(self._job)
            self._progress.show(row, seconds)
        else:
            self._end_display()

    def _end_display(self) -> None:
        if self._progress is not None:
            self._progress.close()
            self._progress = None

    @property
    def _how_to_resume(self) -> str:
        if not self._storage:
            return "the run has no folder, so nothing was saved"
        return "the same command resumes" + ", with --elastic in place of --join" * bool(
            self._worker.options.join
        )
