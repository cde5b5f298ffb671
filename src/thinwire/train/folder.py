"""A run's folder: whether to start, resume or refuse, so that no run overwrites another."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinwire._utils import system
from thinwire.checkpoint import folder as snapshots
from thinwire.checkpoint.durable import write_atomically
from thinwire.data.files import expand_user
from thinwire.errors import InputError, warn
from thinwire.train.paths import MODEL_OPTIONS, is_same_input, missing_paths
from thinwire.train.run_record import (
    RECIPE_RECORD_V1,
    RECORD,
    RunRecord,
    checkpoints_in,
    read_checkpoints_record,
    read_record,
)

METRICS, SUMMARY = "metrics.jsonl", "summary.json"
RESCUE_PREFIX = ".rescue-"  # of the folder in which a replica that was cut off drafts its checkpoint
_IN_A_TRAINERS_CHECKPOINT = "thinwire"  # the folder of our snapshots
_NOT_WEIGHTS = ("config.json", "tokenizer.json")


@dataclass(frozen=True)
class Program:
    """What the folder needs to know of `thinwire train` or of a recipe.

    Attributes:
        fixed: the options that cannot change when a run resumes.
        results: the files that the program writes at its end. A name without a suffix is a folder's.
        data_options: that of the data's files, then any others that choose the data. They are fixed too if a
            record has no fingerprint of it.
        spell: gives the flag of an option.
        overwrite_option: the switch that starts a run again. Without one, results are replaced only beside
            the run.json that shows them to be this run's.
        required: the options that have no default.
    """

    name: str
    fixed: Sequence[str]
    results: Sequence[str]
    data_options: Sequence[str] = ()
    spell: Callable[[str], str] = "--{}".format
    folder_option: str = "output_dir"
    overwrite_option: str | None = "overwrite_output_dir"
    required: Sequence[str] = ()


class RunFolder:
    """One worker's view of its own disk. No method waits for another worker."""

    def __init__(self, path: str, program: Program, *, overwrite: bool = False) -> None:
        self.path, self.program, self.overwrite = expand_user(path), program, overwrite
        self.checkpoint = self.path / "checkpoint"
        self.metrics, self.summary = self.path / METRICS, self.path / SUMMARY
        self.flag = program.spell(program.folder_option)
        self._results = [self.path / name for name in program.results]
        self._lock: system.FolderLock | None = None
        if not path:
            raise InputError(f"{self.flag} is empty: name a folder")

    def resumed(self) -> RunRecord | None:
        """The record of the run that would resume. A checkpoint's comes first, since every disk has it."""
        if self.overwrite or not self._has_checkpoint():
            return None
        stored, saved = read_record(self.path), read_checkpoints_record(self.checkpoint)
        return saved if saved and (stored is None or stored.program == saved.program) else stored

    def resume_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Adds the recorded options to those that the user gave. Raises if the two cannot make a run."""
        if (saved := self.resumed()) is None:
            return dict(given)
        self.require_same_run(saved, RunRecord(self.program.name, given, {}))
        options, spell = saved.options | given, self.program.spell
        if lacking := [name for name in self.program.required if name not in options]:
            raise InputError(self._no_record_of(lacking))
        for name, value in saved.options.items():
            is_replaced = name in given or (name == "dataset_name" and options.get("train_file"))
            if (missing := missing_paths(name, value)) and not is_replaced:
                raise InputError(
                    f"the run in {self.path} has {spell(name)} {missing[0]} in its record, and there is no "
                    f"such file or folder: give {spell(name)} with its present path"
                )
            if missing and name in MODEL_OPTIONS and "model" not in saved.fingerprints:
                warn(f"the run's {spell(name)} {value} is gone, so {given[name]} is taken to be that model")
        return options

    def warn_of_unrecorded(self, recorded: dict[str, Any], names: Iterable[str]) -> None:
        """Version 1 of a record lacks some of these options, which would silently take their defaults."""
        compared = (*recorded, *MODEL_OPTIONS, *self.program.data_options)
        if lacking := [name for name in names if name not in compared]:
            warn(self._no_record_of(lacking))

    def _no_record_of(self, names: Sequence[str]) -> str:
        flags = ", ".join(map(self.program.spell, names))
        return f"the run in {self.path} has no record of {flags}: repeat those that it began with"

    def require_same_run(self, saved: RunRecord, record: RunRecord) -> None:
        """Compares the fixed options and the fingerprints that both have."""
        program = self.program
        if saved.program != record.program:
            raise self.refusal(f"{self.path} holds a run of {saved.program}, not {record.program}")
        for name in (*program.fixed, *(() if "data" in saved.fingerprints else program.data_options)):
            ours = record.options.get(name, saved.options.get(name))
            theirs = saved.options.get(name, ours)
            if _normalized(theirs) != _normalized(ours) and not is_same_input(name, theirs, ours):
                raise self.refusal(f"{self.path} holds a run with {program.spell(name)} {theirs}, not {ours}")
        for name, fingerprint in record.fingerprints.items():
            if saved.fingerprints.get(name, fingerprint) != fingerprint:
                what = "other data" if name == "data" else f"another {name}"
                if name == "data" and program.data_options and program.data_options[0] not in saved.options:
                    raise InputError(
                        f"the data differs, and the run in {self.path} has no record of "
                        f"{program.spell(program.data_options[0])}: repeat it, with any flags for its columns"
                    )
                raise self.refusal(f"{self.path} holds a run with {what}")

    def refusal(self, problem: str) -> InputError:
        switch = self.program.overwrite_option
        start_again = f"add {self.program.spell(switch)}, or " if switch else ""
        return InputError(f"{problem}: {start_again}choose another {self.flag}")

    def check(self, record: RunRecord) -> None:
        """Raises unless this run may write here. It writes nothing itself."""
        results = self._results
        for folder in (self.path, self.checkpoint, *(path for path in results if not path.suffix)):
            if folder.exists() and not folder.is_dir():
                raise InputError(f"{folder} is a file, not a folder: choose another {self.flag}")
        if self.overwrite:
            return
        if saved := self.resumed():
            self.require_same_run(saved, record)
        stored = read_record(self.path)
        is_ours = stored is not None and stored.program == record.program
        if not self._has_checkpoint():
            # The metrics of a run that died before its first checkpoint are ours to start again.
            if found := _existing([*results, self.summary, *([] if is_ours else [self.metrics])]):
                raise self.refusal(f"{found[0]} would be overwritten, and there is no run to resume")
        elif not is_ours:
            strict = [] if self.program.overwrite_option else results
            if found := _existing([*strict, self.summary, self.metrics]):
                raise InputError(
                    f"{self.path / RECORD} is missing, so {', '.join(path.name for path in found)} may be "
                    "another run's, and would be overwritten: put it back, or move them away to resume from "
                    "the checkpoint"
                )

    def protect(self, model: str | Path) -> None:
        """Raises if the run would write over `model`, the folder that it starts from."""
        written = [*_existing(self._results), *checkpoints_in(self.path).values()]
        folders = {(path if path.is_dir() else path.parent).resolve() for path in written}
        if expand_user(str(model)).resolve() in folders:
            raise InputError(f"the run would overwrite its own model, {model}: choose another {self.flag}")

    def check_restart(self, save_every: float = math.inf) -> None:
        """For a run that has found no checkpoint. Its metrics may show that there was one."""
        step = 0 if self.overwrite else max(self.logged_rows(), default=0)
        if step >= save_every:
            raise InputError(
                f"{self.metrics} goes up to step {step}, but {self.checkpoint} holds no checkpoint: put that "
                "back, or remove the metrics to start again"
            )
        if step:
            warn(f"the run in {self.path} ended at step {step}, before its first checkpoint: it starts again")

    def claim(self, record: RunRecord) -> None:
        """Checks the folder, and locks it until `release` or the end of this process."""
        if self._lock is None:
            self.check(record)
            self._hold(shared=False)
            for debris in self.checkpoint.glob(f"{RESCUE_PREFIX}*"):
                shutil.rmtree(debris, ignore_errors=True)

    def share(self) -> None:
        """Every member of an elastic run holds the folder: any keeps a new run out, and none a member."""
        self._hold(shared=True)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def _hold(self, *, shared: bool) -> None:
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = system.FolderLock(self.path)
        try:
            self._lock.hold(shared=shared)
        except BlockingIOError:
            self.release()
            raise InputError(f"another run is writing to {self.path}") from None
        except OSError as error:
            warn(f"{self.path} cannot be locked ({error.strerror}): start no second run in it")

    def logged_rows(self) -> dict[int, dict[str, Any]]:
        """By step."""
        rows = {}
        for line in self.metrics.read_text(errors="replace").splitlines() if self.metrics.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill cut the line short
                row = json.loads(line)
                rows[int(row["step"])] = row
        return rows

    def saved_step(self) -> int:
        """That of the newest snapshot, or 0."""
        return max((manifest.step or 0 for manifest in self._manifests()), default=0)

    def protect_from(self, report: dict[str, Any], save_every: float) -> None:
        """For a joiner. Raises if the run of that report would save over steps that it has not taken over.

        Another machine may have been first at a hub, and begun again from an older checkpoint or none.
        """
        runs = [(each.step or 0, (each.lineage or {}).get("run")) for each in self._manifests()]
        saved, saver = max(runs, key=lambda entry: entry[0], default=(0, None))
        if self.overwrite or not isinstance(first := report["description"].get("first_step"), int):
            return
        covered: float = first
        if not self.summary.exists():
            # A survivor's last snapshot names no run. It is a little ahead of the checkpoint that the run
            # resumed, or the run has gone on without it.
            covered = max(first + save_every, (report["step"] or 0) if saver is None else 0)
        if saved > covered and all(run != report["run"] for _, run in runs):
            raise InputError(
                f"{self.path} holds step {saved} of an earlier run. The present one began at step {first}, "
                f"and would save over it. To join, choose another {self.flag}. To go on from step {saved}, "
                f"stop the run, let this machine begin, and have the others join with another {self.flag}"
            )

    def _manifests(self) -> Iterator[snapshots.Manifest]:
        of_a_trainer = [path / _IN_A_TRAINERS_CHECKPOINT for path in checkpoints_in(self.path).values()]
        for root in (self.checkpoint, *of_a_trainer):
            for snapshot in snapshots.snapshots(root):
                with contextlib.suppress(OSError, ValueError):  # it is being written, or removed
                    yield snapshots.Manifest.read(snapshot)

    def write_record(self, record: RunRecord) -> None:
        self.write_json(RECORD, record.to_json())
        (self.path / RECIPE_RECORD_V1).unlink(missing_ok=True)

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        text = json.dumps(without_nan(value), indent=2) + "\n"
        with naming_file(self.path / name):
            write_atomically(self.path / name, lambda draft: draft.write_text(text))

    def finish(self, summary: dict[str, Any]) -> None:
        self.write_json(SUMMARY, summary)

    def has_current_results(self) -> bool:
        """The summary is written after the results, and removed before a newer checkpoint."""
        models = [path for path in self._results if not path.name.endswith(_NOT_WEIGHTS)]
        return self.summary.exists() and (not models or bool(_existing(models)))

    def outdate_results(self) -> None:
        self.summary.unlink(missing_ok=True)

    def _has_checkpoint(self) -> bool:
        return snapshots.has_saved_state(self.checkpoint) or bool(checkpoints_in(self.path))


def without_nan(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}


@contextlib.contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """The error of a failed write names no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} could not be written: {error.strerror or error}") from error


def _existing(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if path.exists()]


def _normalized(value: Any) -> Any:
    """So that "./sft/" and "sft" are one run, and a tuple equals the list that JSON made of it."""
    if isinstance(value, list | tuple):
        return list(map(_normalized, value))
    return os.path.normpath(value) if isinstance(value, str) and value else value
