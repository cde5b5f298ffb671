"""One run of a Hugging Face recipe in its --output_dir, from the flags to the summary."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, NoReturn

from thinwire._utils.console import complain, route_notices, say
from thinwire._utils.processes import (
    INTERRUPTED,
    RESTARTS_VARIABLE,
    exit_status,
    is_first_on_host,
    under_thinwire_run,
)
from thinwire.checkpoint import DiskError
from thinwire.comm import require_equal, resolve_group, run_on_all
from thinwire.comm.job import job_scope
from thinwire.elastic.dealing.board import adopt
from thinwire.elastic.settings import Limits
from thinwire.errors import WOULD_RECUR, InputError, ThinwireError, warn
from thinwire.hf.checkpoints import disks
from thinwire.hf.checkpoints.folders import SUBFOLDER, newest_checkpoint, read_state, remove
from thinwire.recipes import builders, earlier_run
from thinwire.recipes.callbacks import MetricsCallback, ResumeCallback, StopCallback, Stopped
from thinwire.recipes.flags import DATA_FLAGS, OF_A_MACHINE, Flags, fixed_flags, parse
from thinwire.train.folder import Program, RunFolder
from thinwire.train.launcher.contact import find_run
from thinwire.train.metrics import MetricsLog
from thinwire.train.paths import MODEL_OPTIONS, PATH_OPTIONS, model_identity
from thinwire.train.run_record import RunRecord, checkpoints_in, read_json
from thinwire.train.stopping import StopSignal

_TOPIC = "the recipe"
_SHAPE_THE_TRAINING = (
    *("max_steps", "warmup_steps", "lr_scheduler_type", "gradient_accumulation_steps", "max_grad_norm"),
    *("optim_args", "bf16", "fp16", "seed", "validation_file"),
)
_KEPT_BY_CHECKPOINTS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


def run_program(main: Callable[[Sequence[str]], object]) -> NoReturn:
    """Runs a recipe as a program, with one line for each expected failure."""

    def work() -> int:
        try:
            with job_scope(), contextlib.suppress(Stopped):  # all have saved, so they leave the job in order
                main(sys.argv[1:])
                return 0
        except ImportError as error:
            raise ThinwireError(error) from error
        except WOULD_RECUR as error:
            if under_thinwire_run():  # which starts no worker again that exits as refused
                raise InputError(error) from error
            raise
        return INTERRUPTED

    route_notices(show=is_first_on_host())
    sys.exit(exit_status(work))  # every worker shows its error: torchrun ends the rest once one exits


class TrainerRun(Generic[Flags]):
    """Every worker builds one, which reads the flags and joins the others.

    Args:
        results: what the recipe writes at its end.

    Attributes:
        checkpoint: the one that the run resumes from, once `open_folder` has found it.
    """

    def __init__(
        self,
        name: str,
        flag_class: type[Flags],
        config_class: type,
        defaults: dict[str, Any],
        argv: Sequence[str],
        *,
        results: Sequence[str],
    ) -> None:
        self._program = Program(name, fixed_flags(flag_class), results, DATA_FLAGS)
        self._saved: RunRecord | None = None
        self._trains = flag_class.trains
        self.flags, keywords = parse(flag_class, config_class, defaults, argv, self._recorded_options)
        self.config = config = builders.build_config(config_class, self.flags, keywords)
        self.checkpoint: Path | None = None
        self._first_step = 0
        self._group = resolve_group(self.flags.group)
        self._folder = RunFolder(config.output_dir, self._program, overwrite=self.flags.overwrite_output_dir)
        self._record = RunRecord(name, dict(self.flags.options), {})
        if not self.flags.lion:
            self._record.options["optim"] = config.optim.value  # which the machine may have replaced
        else:
            self._record.options.pop("optim", None)

    @property
    def saved_options(self) -> dict[str, Any]:
        """Those in the record of the run that is resumed or evaluated, if there is one."""
        return self._saved.options if self._saved else {}

    def trained_model(self) -> str | None:
        """For a command that only evaluates, and names no model: the run's result, or else its checkpoint."""
        if not self._saved or earlier_run.MODEL_FLAGS & self.flags.given.keys():
            return None
        path, is_finished = str(self._folder.path), read_json(self._folder.summary).get("finished")
        if model := path if is_finished else newest_checkpoint(path, self.flags.group):
            warn(f"evaluating the run's model in {model}")
        return model

    def open_folder(self, model: str | None) -> None:
        """Decides whether to start, resume or refuse, before any slow work. `model` is a name or a folder."""
        if model:
            self._folder.protect(model)
        if not self._group.is_member:
            # A joiner takes its state from the members, and they will save into its folder.
            address = under_thinwire_run() and self._folder.saved_step() and os.environ.get("THINWIRE_JOIN")
            if address and (report := find_run(address, Limits.timeout)):
                self._folder.protect_from(report, self.config.save_steps)
            return
        if self._folder.overwrite and os.environ.get(RESTARTS_VARIABLE, "0") != "0":
            raise InputError(
                "after this restart, --overwrite_output_dir would remove what the run has saved: repeat the "
                "command without it to resume, or with it to start again"
            )
        if chosen := self.config.resume_from_checkpoint:
            if not read_state(Path(chosen)):
                raise InputError(f"--resume_from_checkpoint {chosen} is not a checkpoint's folder")
        elif not self._folder.overwrite:
            chosen = newest_checkpoint(self.config.output_dir, self.flags.group)
        if chosen:
            self.checkpoint = Path(chosen)
            self._first_step = read_state(self.checkpoint).get("global_step", 0)
        if self.flags.group is not None:
            self.flags.group.describe({"program": self._program.name, "first_step": self._first_step})
        self._on_all(self._check)
        saved = self.saved_options
        found = ["per_device_train_batch_size"] if self.config.auto_find_batch_size else []
        for name in (*_KEPT_BY_CHECKPOINTS, *found):
            if name in saved and saved[name] != self._record.options[name]:
                warn(f"--{name} has no effect: the checkpoint's {saved[name]} is kept")
                self._record.options[name] = saved[name]

    def check_data(self, fingerprint: str) -> None:
        """Every worker calls it, with what `splits.fingerprint` gives for the training data."""
        self._record.fingerprints["data"] = "any" if self.flags.own_data else fingerprint
        if self._group.is_member:
            self._on_all(self._check)

    def check_split(self, *, holds_out: bool) -> None:
        """Every worker calls it. `holds_out` says if the beginning of the data is kept from training."""
        self._record.options["holds_out"], path = holds_out, self._folder.path
        if holds_out and self.flags.own_data:
            raise InputError("with --own_data, give all machines the same --validation_file")

        def check() -> None:
            if self.saved_options.get("holds_out", holds_out) != holds_out:
                cause = (
                    "trained on all its data, so it can be evaluated only on a --validation_file"
                    if holds_out
                    else "held out the beginning of its data, and would train on it without --do_eval or "
                    "with other validation data"
                )
                raise self._folder.refusal(f"{path} holds a run that {cause}")

        if self._group.is_member:
            self._on_all(check)

    def dtype_of_weights(self, own_choice: Any) -> str:
        """Every worker calls it. In an elastic run the first one chooses, whatever the others compute in."""
        name = str(own_choice).removeprefix("torch.")
        first = adopt(self.flags.group, "weights' dtype", name) if self.flags.group else name
        return self.flags.dtype or first

    def record_default(self, name: str, value: Any) -> None:
        """Keeps the value that the recipe has worked out for a flag that had none, for a resume."""
        if self._record.options[name] is None:
            self._record.options[name] = value
            if self._saved and self._saved.options.get(name) is None:
                self._saved.options[name] = value

    def train(self, trainer: Any, write_results: Callable[[], None], *, evaluates: bool = True) -> None:
        """Trains, writes the results and evaluates them. Raises `Stopped` after a signal."""
        with self._holding_the_folder(), StopSignal(self._on_signal) as stop:
            self._begin()
            log = MetricsLog(self._folder, lambda: replace(self._record, initial_loss=_initial_loss(trainer)))
            before = earlier_run.last_row(self._folder, self.checkpoint, self._first_step)
            metrics = MetricsCallback(trainer, log, before)
            if self.checkpoint:
                trainer.add_callback(ResumeCallback())
            trainer.add_callback(metrics)
            trainer.add_callback(
                StopCallback(self._group, stop, trainer.optimizer, self.flags.local_sgd or 0)
            )
            with contextlib.closing(log):
                try:
                    result = trainer.train(resume_from_checkpoint=self.checkpoint and str(self.checkpoint))
                except Stopped as stopped:
                    self._end_early(trainer, stopped)
                    raise
                if self.checkpoint and result.global_step == self._first_step:
                    path = self._folder.path
                    warn(f"the run in {path} has taken all its steps, so its results are only written again")
                else:
                    self._report(trainer, "train", result.metrics)
                    self._on_first(trainer.save_state)
                write_results()
                val_loss = self.evaluate(trainer)["eval_loss"] if evaluates else None
                trainer.remove_callback(metrics)
            self._write_summary(trainer, finished=True, val_loss=val_loss)
        if is_first_on_host() and self._folder.summary.exists():
            say(f"results are in {self._folder.path}")

    def evaluate(self, trainer: Any) -> dict[str, float]:
        """Shows and saves the held-out metrics, beside the loss from before the first step."""
        metrics: dict[str, float] = trainer.evaluate()
        if "eval_perplexity" in metrics:
            metrics["perplexity"] = metrics["eval_perplexity"]
        if trainer.state.global_step and (initial_loss := _initial_loss(trainer)) is not None:
            metrics["eval_loss_before_training"] = initial_loss
        self._report(trainer, "eval", metrics)
        return metrics

    def on_each_disk(self, write: Callable[[], None]) -> None:
        """An elastic run goes on if some disks fail, and writes again if a writer dies."""
        disks.write_on_each_disk(self._group, self._folder.path, write)

    def _recorded_options(self, output_dir: str, given: dict[str, Any]) -> dict[str, Any]:
        """Those of the run that resumes or is evaluated. Raises if they conflict with the `given` flags."""
        # Under `thinwire run` a machine that calls a hub may be the one that resumes the run.
        if os.environ.get("THINWIRE_JOIN") and given.get("elastic") and not under_thinwire_run():
            return {}
        if not self._trains(given):
            self._saved = earlier_run.record_to_evaluate(RunFolder(output_dir, self._program), given)
            return self.saved_options
        if chosen := given.get("resume_from_checkpoint"):
            folder = RunFolder(str(Path(chosen).parent), self._program)
        else:
            folder = RunFolder(output_dir, self._program, overwrite=given.get("overwrite_output_dir", False))
        if (saved := folder.resumed()) is None:
            return {}
        self._saved = earlier_run.with_switches(saved, folder.path)
        # `_check` compares the optimizer, once it is known what this machine makes of it.
        folder.resume_options({name: value for name, value in given.items() if name != "optim"})
        return dict(saved.options)

    def _check(self) -> None:
        folder, checkpoint = self._folder, self.checkpoint
        if self._saved:
            folder.require_same_run(self._saved, self._record)
        if self.config.resume_from_checkpoint and not folder.overwrite and (later := self._abandoned()):
            raise folder.refusal(f"{later[0]} is later than {checkpoint}, and would be lost")
        folder.check(replace(self._record, options={}))
        optimizer_state = SUBFOLDER if self.flags.async_grad else "optimizer.pt"
        if checkpoint and not (checkpoint / optimizer_state).exists():
            raise folder.refusal(f"{checkpoint} has no state of this optimizer to resume with")

    def _abandoned(self) -> list[Path]:
        """The checkpoints past where this run starts, which a later resume would wrongly pick."""
        last_kept = self._first_step if self.checkpoint else -1
        return [path for step, path in checkpoints_in(self._folder.path).items() if step > last_kept]

    @contextlib.contextmanager
    def _holding_the_folder(self) -> Iterator[None]:
        """Every member takes a shared lock, so that the folder stays locked whichever of them dies."""
        folder = self._folder
        is_first = disks.is_first_on_its_disk(self._group, folder.path)

        def claim() -> None:
            with contextlib.suppress(OSError):  # the first write reports a bad disk
                folder.claim(replace(self._record, options={}))
                folder.share()

        try:
            self._on_all(claim if is_first else lambda: None)
            if self._group.is_member:  # a joiner may come before their claim, and would block it
                with contextlib.suppress(OSError):
                    folder.share()
            yield
        finally:
            folder.release()

    def _begin(self) -> None:
        """Writes the record. Only now, with the model loaded, is anything removed."""
        folder, flags = self._folder, self.flags
        everyones = self._group.share(_TOPIC, flags.inherited if self._saved else None)
        if None in everyones:  # a worker whose disk lacks the record has only the flags that it was given
            names = {name for inherited in everyones for name in inherited or ()}
            names -= {*OF_A_MACHINE} if flags.elastic else set()
            ours = {name: self._record.options.get(name) for name in sorted(names)}
            facts = {f"--{n}": v for n, v in ours.items() if n not in (*DATA_FLAGS, *PATH_OPTIONS)}
            facts |= {f"--{n}": v and model_identity(v) for n, v in ours.items() if n in MODEL_OPTIONS}
            self._group.together(_TOPIC, lambda members: require_equal(members, _TOPIC, facts))
        if self.checkpoint:
            kept = "".join(f" --{name} {value}" for name, value in flags.inherited.items())
            warn(f"resuming from {self.checkpoint}" + (f", with the run's{kept}" if kept else ""))
            folder.warn_of_unrecorded(self.saved_options, _SHAPE_THE_TRAINING)
        elif self._group.is_member:
            folder.check_restart()

        def write() -> None:
            remove(self._abandoned() if folder.overwrite else ())
            folder.outdate_results()
            if not self.checkpoint:
                folder.metrics.unlink(missing_ok=True)
            initial_loss = self._saved.initial_loss if self._saved else None
            folder.write_record(replace(self._record, initial_loss=initial_loss))

        self.on_each_disk(write)

    def _on_signal(self) -> None:
        if not self._group.is_member:  # it has no step to finish
            raise Stopped(run_goes_on=True)
        if is_first_on_host() and not under_thinwire_run():  # which says so itself
            with contextlib.suppress(OSError):  # `print` may be what the signal has interrupted
                os.write(2, b"\nthinwire: stopping after the next step; Ctrl-C again stops at once\n")

    def _end_early(self, trainer: Any, stopped: Stopped) -> None:
        step, path = trainer.state.global_step, self._folder.path
        if stopped.run_goes_on:
            complain(f"leaving after step {step}: the run goes on")
        elif not any(self._group.share(_TOPIC, bool(read_state(path / f"checkpoint-{step}")))):
            raise DiskError(f"no worker could save step {step} in {path}, so the last checkpoint stands")
        else:
            self._write_summary(trainer, finished=False, val_loss=None)
            once = list(filter(self.flags.given.get, ("overwrite_output_dir", "resume_from_checkpoint")))
            without = f", without --{' and --'.join(once)}" if once else ""
            warn(f"stopped at step {step}, with a checkpoint: the same command resumes{without}")
        if self.flags.group is not None:
            self.flags.group.close("it was asked to stop" if stopped.run_goes_on else "")

    def _write_summary(self, trainer: Any, *, finished: bool, val_loss: float | None) -> None:
        losses = {"val_loss": val_loss, "initial_val_loss": _initial_loss(trainer)}
        summary = {**losses, "steps": trainer.state.global_step, "finished": finished}
        self.on_each_disk(lambda: self._folder.finish({**summary, "workers": self._group.size}))

    def _report(self, trainer: Any, split: str, metrics: dict[str, float]) -> None:
        trainer.log_metrics(split, metrics)
        self._on_first(lambda: trainer.save_metrics(split, metrics))

    def _on_first(self, save: Callable[[], None]) -> None:
        """For the Trainer's methods that write on the first worker alone, which in an elastic run may die."""
        path = self._folder.path
        if self.flags.group is None:
            save()
        elif problem := disks.until_none_is_lost(self._group, lambda: disks.problem_of(path, save)):
            warn(f"{problem}. The run goes on without that file of metrics")

    def _on_all(self, check: Callable[[], None]) -> None:
        """Fails on every worker if `check` fails on one."""
        run_on_all(self._group, _TOPIC, check, InputError)


def _initial_loss(trainer: Any) -> float | None:
    """The log's history holds it across a resume, and hands it to a joiner."""
    at_the_start = (entry for entry in trainer.state.log_history if entry["step"] == 0)
    return next((entry["eval_loss"] for entry in at_the_start if "eval_loss" in entry), None)
