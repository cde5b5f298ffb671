"""The training loop, which runs any job in one worker."""

import math
import time
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from thinwire._utils.optimizers import parameters_of, unwrap_optimizer
from thinwire.elastic import ElasticGroup, Event
from thinwire.errors import ExchangeError, NonFiniteError
from thinwire.train.display import Display
from thinwire.train.job import Job
from thinwire.train.launcher import Ending
from thinwire.train.launcher.mesh import naming_lost_workers
from thinwire.train.metric_names import BITS, MEAN_LOSS, bits_per_param_step, tagged
from thinwire.train.note_poll import NotePoll
from thinwire.train.progress import Progress, SampleProgress, mean_loss
from thinwire.train.stopping import PollResult, StopPoll
from thinwire.train.storage import Storage
from thinwire.train.trackers import Reporter, TrackedRun


class TrainingLoop:
    """Every worker runs it. The leader, which is the first member, also writes the results.

    All evaluate, save and end at the same steps of the run. Between those they may go at their own speeds.

    An elastic worker can cease to be a member in any call that all make. It then goes straight to its next
    step, inside which it joins and gets the job's state.

    The model never runs inside `group.together`, which a loss elsewhere may start again on only some of a
    replica's shards.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._group, self._display = job, job.group, Display(job)
        self._optimizer: Any = unwrap_optimizer(job.optimizer)
        self._streams = getattr(self._optimizer, "bits", None) is not None
        self._has_own_weights = self._streams or job.local_steps > 0
        self._poll = self._make_poll()
        self._progress = Progress(job, has_own_weights=self._has_own_weights)
        if getattr(self._optimizer, "counts_samples", False):
            self._progress = SampleProgress(job, self._optimizer)
        self._own = np.zeros(3)  # this process's seconds, bytes sent and seconds waited
        self._has_told_of_stop = False
        self._storage = None if job.folder is None else Storage(job, job.folder)
        self._val_loss, self._step_seconds = math.nan, math.inf
        self._departures: list[Event] = []  # of members that the last step still had
        self._reporters: list[Reporter] = []
        self._before_report = (0, 0)  # the run's bytes and steps

    def run(self) -> Ending:
        """Trains until the last step, or until a stop is requested."""
        try:
            return self._train() if self._begin() else Ending.FINISHED
        finally:
            self._display.close()
            if self._storage:
                self._storage.close()
            for reporter in self._reporters:
                reporter.close()

    def _make_poll(self) -> StopPoll:
        worker = self._job.worker
        if not self._streams:
            return StopPoll(worker.group, worker.stop, worker.launcher_id)
        return NotePoll(
            worker.group,
            worker.stop,
            self._optimizer,
            worker.launcher_id,
            min_workers=worker.options.limits.min_workers,
            replica=worker.replica,
        )

    def _begin(self) -> bool:
        """Starts or resumes, and evaluates. Returns whether there is anything left to do."""
        job, group, storage, say = self._job, self._group, self._storage, self._display.say
        resumes = storage is not None and storage.resume()
        if group.is_member and not resumes:
            job.start()
        group.track(model=job.model, job=job)
        step = job.totals.step
        if storage and step >= job.steps and storage.has_results():
            say(f"the run in {storage.folder.path} has taken {step} steps: raise {job.steps_flag} for more")
            return False
        job.before_first_step()
        self._progress.begin()
        say(*job.describe())
        self._val_loss = self._evaluate()
        if group.is_member:
            job.record.initial_loss = job.record.initial_loss if resumes else self._val_loss
            place = f"{'resuming at ' * resumes}step {step}/{job.steps}"
            if step > job.steps:
                place = (
                    f"the run has taken {step} steps, more than {job.steps}, so it only writes its results:"
                )
            say(f"{place}  validation loss {self._val_loss:.3f}")
        if storage:
            # A run that overwrites another must not leave that one's checkpoint to be resumed.
            if not resumes and (job.saves_first_state or storage.folder.overwrite):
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
            if isinstance(group, ElasticGroup) and group.machine.rank:  # its first worker saves
                raise
            raise type(error)(f"{error}. {storage.save_alone()}: {self._how_to_resume()}") from error

    def _take_steps(self) -> Ending:
        job, group, storage, progress = self._job, self._group, self._storage, self._progress
        is_last, self._before_report = job.totals.step >= job.steps, (job.totals.bytes_sent, job.totals.step)
        while not (is_last and group.is_member and self._finish()):
            if (was_asked := bool(job.worker.stop.request)) and not group.is_member:
                return Ending.LEFT
            row, poll, seconds, is_news = self._step()
            if storage and is_news:
                storage.add_row(row)
            is_done = progress.is_done()
            validates, saves = progress.is_due(job.eval_every), progress.is_due(job.save_every)
            is_last = is_done or (poll is not None and poll.run_stops)
            if is_done:
                self._end_round(row)
            if is_done or validates:
                self._validate(row)
            if storage and (is_last or saves):
                self._require_finite_model()
                storage.save(is_last=is_last)
            if is_last and not is_done and job.exports_when_stopped:
                self._end_round(row)  # after the save: the checkpoint keeps the round, and so resumes exactly
                self._validate(row)
            if storage:
                storage.write_metrics()
            if job.report_to and is_news:
                self._report(row, poll)
            if is_news or is_last:
                self._display.show(row, seconds)
            if poll and poll.worker_leaves and not is_last:
                self._display.say(f"leaving after step {job.totals.step}: the run goes on")
                return Ending.LEFT
            if self._streams and was_asked and not (is_last or self._has_told_of_stop):
                self._has_told_of_stop = True
                self._display.say("asked to stop: steps go on until the request has reached all workers")
        return Ending.FINISHED if job.totals.step >= job.steps else Ending.STOPPED

    def _step(self) -> tuple[dict[str, Any], PollResult | None, float, bool]:
        """Returns its row of metrics, the poll's result, its seconds, and whether the run has advanced."""
        job, began = self._job, time.monotonic()
        before = job.stats  # under overlap, most of a step's bytes leave in the backward pass
        loss = job.backward()
        if isinstance(self._group, ElasticGroup) and self._group.is_member:
            self._group.report(loss=loss, samples=job.samples_a_step)  # before the step, which passes it on
        number, totals = job.worker.number, job.totals
        numbers = [loss, totals.seconds, totals.bytes_sent, totals.seconds_waited or 0.0, *self._own.tolist()]
        read_poll = self._poll.start(self._step_seconds, job.local_steps, [*numbers, self._progress.weight])
        self._progress.before_update()
        job.update()
        job.worker.has_stepped = True
        poll, seconds = read_poll(), time.monotonic() - began

        totals, lr, step = job.totals, job.learning_rate, job.totals.step
        self._step_seconds, (sent, waited) = seconds, job.traffic_since(before)
        if job.worker.number != number:  # the time that it took to join is not the run's
            self._step_seconds = waited = 0.0
        if poll is not None:
            self._display.neighbours = poll.neighbours or self._display.neighbours
            self._follow_leader(poll)
        totals.add_traffic(sent, waited)
        totals.seconds += self._step_seconds
        self._own += [self._step_seconds, sent, waited or 0.0]
        figures = {"lr": lr, **self._progress.count(poll, loss, seconds, waited or 0.0)}
        is_news = totals.step > step
        return {**self._counts(), **figures, **self._membership(with_events=is_news)}, poll, seconds, is_news

    def _report(self, row: dict[str, Any], poll: PollResult | None) -> None:
        """The leader gives a step's figures to the trackers."""
        job, group, now = self._job, self._group, (row["bytes_sent"], row["step"])
        (sent, steps), self._before_report = np.subtract(now, self._before_report).tolist(), now
        if not (job.folder and group.is_member and group.rank == 0):
            return
        run = TrackedRun(job.folder.path, job.run_id, job.record.options)
        self._reporters = self._reporters or [Reporter(name, run) for name in job.report_to]
        trained = sum(param.numel() for param in parameters_of(job.optimizer) if param.requires_grad)
        figures = row | job.tracked_figures() | {BITS: bits_per_param_step(sent, trained, steps)}
        if self._streams and poll is not None and math.isfinite(mean := mean_loss(poll)):  # notes have come
            figures[MEAN_LOSS] = mean
        for reporter in self._reporters:
            reporter.report(row["step"], tagged(figures), job.worker.number)

    def _follow_leader(self, poll: PollResult) -> None:
        """All take the leader's counts, so that the metrics go on from them if another comes to lead.

        Notes come late, so a worker adds what it has counted itself since its own note left.
        """
        if poll.own_row is not None and poll.took_part[0]:
            totals, since = self._job.totals, self._own - poll.numbers[poll.own_row, 4:7].numpy()
            seconds, sent, totals.seconds_waited = (poll.numbers[0, 1:4].numpy() + since).tolist()
            totals.seconds, totals.bytes_sent = max(totals.seconds, seconds), round(sent)

    def _counts(self) -> dict[str, Any]:
        uncounted = () if self._job.counts_bytes else ("bytes_sent", "seconds_waited")
        return {name: value for name, value in asdict(self._job.totals).items() if name not in uncounted}

    def _membership(self, *, with_events: bool) -> dict[str, Any]:
        """The members and their changes, for the row of the step that has just ended."""
        group, settled = self._group, []
        if isinstance(group, ElasticGroup) and with_events:
            # A departure waits for the first step without that member, so that all put it into the same row.
            events = [*self._departures, *group.take_events()]
            self._departures = [e for e in events if e.kind != "joined" and e.member in group.members]
            settled = [asdict(event) for event in events if event not in self._departures]
        return {"members": len(group.numbers), **({"events": settled} if settled else {})}

    def _end_round(self, row: dict[str, Any]) -> None:
        """Under local SGD, gives all workers the same weights."""
        job = self._job
        if self._has_own_weights and self._group.is_member:
            before = job.stats
            self._optimizer.sync()
            job.totals.add_traffic(*job.traffic_since(before))
            row.update(self._counts())

    def _evaluate(self, *, briefly: bool = False) -> float:
        """It leaves the random state as it was, so how often a run evaluates does not change its weights."""
        device = self._job.device
        with (
            torch.no_grad(),
            torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type),
        ):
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
        self._display.close()
        job, storage, counts = self._job, self._storage, self._counts()
        step = counts.pop("step")
        is_finished = step >= job.steps
        if storage and (is_finished or job.exports_when_stopped):
            summary = {"val_loss": self._val_loss, "initial_val_loss": job.record.initial_loss, "steps": step}
            summary |= {"finished": is_finished, "workers": self._group.size}
            more, lines = job.summary()
            if (place := storage.write_results(summary | more | counts)) is None:
                return False
            self._display.say(*lines, f"results are in {place}")
        if not is_finished:
            self._display.say(f"stopped at step {step}: {self._how_to_resume()}")
        return True

    def _how_to_resume(self) -> str:
        if not self._storage:
            return "the run has no folder, so nothing was saved"
        if self._storage.folder.overwrite:
            return "the same command resumes, without --overwrite_output_dir"
        joined = self._job.worker.options.join
        return "the same command resumes" + (
            ", with --elastic in place of --join unless that names a hub" if joined else ""
        )
