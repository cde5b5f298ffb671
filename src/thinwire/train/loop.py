"""The training loop of one worker."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from enum import Enum, auto
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from thinwire._utils.console import say
from thinwire.checkpoint import DiskError, load, save
from thinwire.comm import require_equal
from thinwire.elastic import ElasticGroup
from thinwire.errors import (
    ExchangeError,
    InputError,
    NoCheckpointError,
    NonFiniteError,
    warn,
)
from thinwire.train.defaults import fine_tuning_defaults, stored_values
from thinwire.train.display import Progress
from thinwire.train.inputs import Inputs
from thinwire.train.last_checkpoint import rescue
from thinwire.train.leader import Crew, Roll
from thinwire.train.learner import Learner
from thinwire.train.mesh import naming_lost_workers
from thinwire.train.metrics_log import Record
from thinwire.train.models import Pretrained
from thinwire.train.options import LOCAL_SGD_OPTIONS, TrainOptions, flag
from thinwire.train.run_folder import RunFolder
from thinwire.train.sharded_learner import ShardedLearner
from thinwire.train.summary import summarize
from thinwire.train.totals import Totals

_OPTIMIZATION = ("steps", "batch_size", "accumulation", "lr", "betas", "weight_decay", "warmup", "clip")
_ADJUSTABLE = (*_OPTIMIZATION, *LOCAL_SGD_OPTIONS, "eval_every", "eval_tokens", "save_every")
_TOPIC = "thinwire train"


class Ending(Enum):
    FINISHED = auto()
    STOPPED = auto()  # with a checkpoint
    LEFT = auto()  # and the others go on


class Training:
    """Every worker runs it in step. The leader also writes the results.

    An elastic worker can cease to be a member in any call that all make. It then goes straight to its next
    step, inside which it joins and gets the run's totals.

    The model never runs inside `group.together`, which a loss elsewhere may start again on only some of a
    replica's shards.
    """

    def __init__(self, inputs: Inputs, crew: Crew, device: torch.device, mesh: DeviceMesh | None) -> None:
        self._inputs, self._crew = inputs, crew
        self._group = group = crew.group
        options, self._folder = inputs.options, RunFolder(inputs.options.out)
        self._record = Record(self._folder, inputs)
        self._progress: Progress | None = None
        self._step_seconds = math.inf
        common = {**inputs.identity, **self._adjustable, "min_workers": options.limits.min_workers}
        common |= {"vote_rounds": options.vote_rounds, **dict.fromkeys(options.left_open, "the default")}
        if not options.is_elastic:
            # One worker's early ballots would meet another's loss, and Gloo would abort.
            common["overlap"] = options.overlap
        facts = {flag(name): value for name, value in common.items()}
        group.together(_TOPIC, lambda members: require_equal(members, _TOPIC, facts))
        crew.on_leader(lambda: self._folder.claim(inputs.required))
        if options.is_elastic and crew.leads:
            self._folder.share()
        parts = (inputs, device, group)
        self._learner = Learner(*parts) if mesh is None else ShardedLearner(*parts, mesh)
        self._totals, self._val_loss = self._resume() if group.is_member else Totals(), math.nan
        # A fixed run cannot save without this disk, and so had better fail before any work.
        write = self._record.try_writing_up_to if options.is_elastic else self._record.write_up_to
        crew.on_leader(lambda: write(self._totals.step, crew.number))
        if isinstance(group, ElasticGroup):
            group.require(facts)
            group.track(totals=self._totals, model=self._learner.model, inputs=inputs)

    @property
    def _options(self) -> TrainOptions:
        """On a joiner they change inside its first step."""
        return self._inputs.options

    @property
    def _adjustable(self) -> dict[str, Any]:
        return {name: getattr(self._options, name) for name in _ADJUSTABLE}

    def run(self) -> Ending:
        """Trains until the last step, or until a stop is requested."""
        options, totals, group = self._options, self._totals, self._group
        if totals.step >= options.steps:
            has_results = group.share(_TOPIC, self._folder.has_current_results())[0]
            if has_results and group.is_member:
                self._say(
                    f"the run in {self._folder.path} has taken {totals.step} steps: raise --steps for more"
                )
                return Ending.FINISHED
        replicas = f"replicas: {group.size // options.shard} of {options.shard} shards, "
        self._say(
            f"{self._learner.parameters:,} parameters, {self._inputs.corpus.size:,} tokens, "
            f"workers: {group.size}, {replicas if options.shard > 1 else ''}optimizer: {options.optimizer}, "
            f"kernel: {self._learner.kernel or 'none'}"
        )
        if group.is_member and (chosen := self._inputs.state_dict()):
            source = "as before" if totals.step else "for this model and text"
            self._say(f"{source}: " + " ".join(f"{flag(name)} {value:g}" for name, value in chosen.items()))
        self._val_loss = self._validate(options.eval_tokens)
        if group.is_member:
            resuming = "resuming at " if totals.step else ""
            self._say(f"{resuming}step {totals.step}/{options.steps}  validation loss {self._val_loss:.3f}")
        try:
            return self._train()
        except ExchangeError as error:
            if not (options.is_elastic and group.is_member and totals.step):
                raise
            extra = {**self._extra(), "rows": list(self._record.recent)}
            outcome = rescue(self._folder, self._learner, extra)
            raise ExchangeError(f"{error}. {outcome}: {self._how_to_resume}") from error
        finally:
            self._show(None)

    def _train(self) -> Ending:
        options, totals, group = self._options, self._totals, self._group
        is_last, holds_folder = totals.step >= options.steps, not options.is_elastic
        while not (is_last and group.is_member and self._finish()):
            if self._crew.post.request and not group.is_member:
                return Ending.LEFT
            row, roll = self._step()
            options = self._options
            self._record.recent.append(row)
            if not holds_folder:  # only now, so that a joiner that is refused leaves no trace
                holds_folder = True
                with self._outliving_the_disk():
                    self._folder.share()
                    self._folder.outdate_results()  # which no leader would do on this host
            is_last = roll.run_stops or totals.step == options.steps
            if totals.step == options.steps:
                self._end_round(row)
            if is_last or totals.step % options.save_every == 0:
                self._save(is_last=is_last)
            if is_last:  # a run that was stopped keeps its round in the checkpoint, and so resumes exactly
                self._end_round(row)
            if is_last or totals.step % options.eval_every == 0:
                self._val_loss = self._validate(options.eval_tokens)
                if group.is_member:
                    row["val_loss"] = self._val_loss
            if self._crew.leads:
                self._record.try_writing_up_to(totals.step, self._crew.number)
            self._show(row)
            if roll.worker_leaves and not is_last:
                self._say(f"leaving after step {totals.step}: the run goes on")
                return Ending.LEFT
        return Ending.FINISHED if totals.step >= options.steps else Ending.STOPPED

    def _step(self) -> tuple[dict[str, Any], Roll]:
        options, totals, began = self._options, self._totals, time.monotonic()
        count = options.batch_size * options.accumulation
        loss = self._learner.backward(
            self._inputs.corpus.training_windows(options.seed, totals.step, self._group.rank, count)
        )
        local_steps = options.sync_interval if options.optimizer == "local" else 0
        read_roll = self._crew.call_roll(
            loss, self._step_seconds, local_steps, totals.seconds, totals.traffic
        )
        # A worker that was dropped after the last step comes here once more, to learn how the run ended.
        sent, waited = self._learner.update(options.learning_rate(min(totals.step, options.steps - 1)))
        roll, options = read_roll(), self._options
        lr, seconds = options.learning_rate(totals.step), time.monotonic() - began

        tokens = options.batch_size * options.accumulation * options.context * roll.batches
        self._step_seconds = seconds if roll.own_batch_counts else 0.0
        totals.step += 1
        if (applied := self._learner.applied_steps) is not None:
            totals.skipped_steps = totals.step - applied
        totals.tokens += tokens
        totals.follow(roll.clock, roll.traffic)
        totals.bytes_sent += sent
        if roll.own_batch_counts:  # the time that it took to join is not the run's
            totals.seconds += seconds
            totals.seconds_waited = None if waited is None else (totals.seconds_waited or 0.0) + waited
        figures = {"loss": roll.loss, "lr": lr, "tokens_per_second": tokens / seconds}
        return {**asdict(totals), **figures, **roll.columns}, roll

    def _end_round(self, row: dict[str, Any]) -> None:
        sent, waited = self._learner.end_round()
        if sent:
            self._totals.bytes_sent += sent
            self._totals.seconds_waited = (self._totals.seconds_waited or 0.0) + waited
            row.update(asdict(self._totals))

    def _validate(self, tokens: int) -> float:
        group = self._group
        while group.is_member:
            size = group.size
            windows = self._inputs.corpus.held_out_windows(group.rank, size, tokens)
            parts = group.share(_TOPIC, (self._learner.summed_loss(windows), len(windows)))
            if (
                group.is_member and len(parts) == size
            ):  # or else the windows of those who were lost are missing
                return float(sum(loss for loss, _ in parts) / sum(count for _, count in parts))
        return math.nan

    def _save(self, *, is_last: bool) -> None:
        if not math.isfinite(self._validate(tokens=1)) and self._group.is_member:
            raise NonFiniteError(
                f"the model has diverged by step {self._totals.step}, so it was not saved over the last "
                "checkpoint: lower --lr"
            )
        self._crew.on_leader(self._outliving_the_disk()(self._folder.outdate_results))
        if not self._group.is_member:
            return
        try:
            save(self._folder.checkpoint, self._learner.model, self._learner.optimizer, extra=self._extra())
        except DiskError as error:
            if is_last or not self._options.is_elastic:
                raise
            warn(f"step {self._totals.step} was not saved, and the run goes on: {error}")

    @contextlib.contextmanager
    def _outliving_the_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._options.is_elastic:
                raise
            warn(f"{error}. The run goes on")

    def _extra(self) -> dict[str, Any]:
        return {
            "identity": self._inputs.identity,
            "options": self._adjustable,
            "totals": asdict(self._totals),
            "scaler": self._learner.scaler.state_dict(),
        }

    def _start(self) -> Totals:
        inputs, group = self._inputs, self._group
        if isinstance(inputs.family, Pretrained):
            workers = max(group.size, inputs.options.limits.min_workers)
            norm = self._learner.hidden_norm(inputs.family, inputs.corpus.training_windows(0, 0, 0, 2))
            inputs.load_state_dict(group.share(_TOPIC, fine_tuning_defaults(inputs, workers, norm))[0])
        return Totals()

    def _resume(self) -> Totals:
        try:
            extra = load(self._folder.checkpoint, self._learner.model, self._learner.optimizer)
        except NoCheckpointError:
            self._crew.on_leader(lambda: self._folder.check_restart(self._options.save_every))
            return self._start()
        if not isinstance(extra, dict) or "identity" not in extra:
            raise InputError(f"{self._folder.checkpoint} is not from `thinwire train`: choose another --out")
        self._folder.require_same_run(extra["identity"], self._inputs.required)
        stored = stored_values(self._options, extra)
        self._inputs.load_state_dict(stored)
        for name, value in self._adjustable.items():
            if name not in stored and (saved := extra["options"].get(name, value)) != value:
                warn(f"the run goes on with {flag(name)} {value}, where it had {saved}")
        self._learner.scaler.load_state_dict(extra["scaler"])
        self._record.recent.extend(extra.get("rows", ()))
        return Totals(**extra["totals"])

    def _finish(self) -> bool:
        """Returns whether this worker was a member to the end."""
        self._show(None)
        totals, crew = self._totals, self._crew
        summary = summarize(self._options, self._learner, self._group, totals, self._val_loss)

        exporters = self._learner.exporters

        @naming_lost_workers()
        def write_results() -> None:
            self._inputs.family.export(self._learner.model, self._folder.path)
            if self._group.rank % exporters == 0:
                self._record.write_up_to(totals.step, crew.number)
                self._folder.finish(summary)

        crew.write_results(write_results, workers=exporters)
        if not self._group.is_member:
            return False
        replicas = "identical" if summary["replicas_identical"] else "DIFFERENT"
        self._say(f"{summary['bits_per_param_step']:.2f} bits a parameter a step; replicas are {replicas}")
        if not summary["finished"]:
            self._say(f"stopped at step {totals.step}: {self._how_to_resume}")
        self._say(f"results are in {self._crew.place_of_results(self._folder.path)}")
        return True

    def _say(self, text: str) -> None:
        if self._crew.speaks:
            say(text)

    def _show(self, row: dict[str, Any] | None) -> None:
        """None ends the display."""
        if row is not None and self._crew.speaks:
            self._progress = self._progress or Progress(row["step"] - 1, self._options.steps)
            self._progress.show(row)
        elif self._progress is not None:
            self._progress.close()
            self._progress = None

    @property
    def _how_to_resume(self) -> str:
        return "the same command resumes" + (
            ", with --elastic in place of --join" if self._options.join else ""
        )
