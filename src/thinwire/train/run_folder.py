"""The files of a run, and the checks that keep one run from overwriting another."""

import contextlib
import fcntl
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from thinwire.checkpoint import INDEX_FILE
from thinwire.checkpoint.durable import write_atomically
from thinwire.checkpoint.format.folder import has_saved_state
from thinwire.data.files import expand_user
from thinwire.errors import InputError, warn
from thinwire.train.models import WEIGHTS
from thinwire.train.options import flag

FORMAT = "thinwire run"
FORMAT_VERSION = 1
IDENTITY_OPTIONS = ("model", "layers", "width", "heads", "context", "dtype", "optimizer", "seed")
RESCUE_PREFIX = ".rescue-"  # of the folder in which a last checkpoint is written
_LEADERS_TOTALS = ("seconds", "bytes_sent", "seconds_waited")


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = expand_user(path)
        self.config, self.metrics = self.path / "run.json", self.path / "metrics.jsonl"
        self.weights, self.summary = self.path / WEIGHTS, self.path / "summary.json"
        self.checkpoint = self.path / "checkpoint"
        self._lock: int | None = None
        self._log: TextIO | None = None
        self._last_row: dict[str, Any] = {}

    def read_identity(self) -> dict[str, Any]:
        """The options that define the run, and so cannot change when it resumes."""
        try:
            config = json.loads(self.config.read_bytes())
            is_ours, version, identity = (
                config["format"] == FORMAT,
                config["version"],
                dict(config["identity"]),
            )
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{self.path} holds no run of `thinwire train`: it has no run.json") from None
        except (ValueError, KeyError, TypeError):
            is_ours = False
        if not is_ours:
            raise InputError(f"{self.config} is damaged, or was not written by `thinwire train`")
        if version != FORMAT_VERSION:
            raise InputError(f"{self.config} has format version {version}: upgrade thinwire")
        if lacking := [name for name in IDENTITY_OPTIONS if name not in identity]:
            raise InputError(f"{self.config} is damaged: it lacks {lacking[0]}")
        return identity

    def check(self, identity: dict[str, Any]) -> None:
        """Raises unless this run may write here. It writes nothing itself."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file, not a folder")
        if self.config.exists():
            self.require_same_run(self.read_identity(), identity)
        has_checkpoint, is_known = has_saved_state(self.checkpoint), self.config.exists()
        precious = [self.weights, self.path / INDEX_FILE, self.summary, *([] if is_known else [self.metrics])]
        if identity["model"] is not None:
            precious += [self.path / "config.json", self.path / "tokenizer.json"]
        if (has_checkpoint and is_known) or not (found := [path for path in precious if path.exists()]):
            return
        if has_checkpoint:
            names = ", ".join(path.name for path in found)
            raise InputError(
                f"{self.config} is missing, so {names} may be another run's, and would be overwritten: put "
                "it back, or move them away to resume from the checkpoint"
            )
        raise InputError(
            f"{found[0]} would be overwritten, and there is no run to resume in {self.checkpoint}: "
            "choose another --out"
        )

    def check_restart(self, save_every: int) -> None:
        """For a run that has found no checkpoint. Metrics may show that there was one."""
        if (step := max(self._read_rows(), default=0)) >= save_every:
            raise InputError(
                f"{self.metrics} goes up to step {step}, but {self.checkpoint} holds no checkpoint: put that "
                "back, or remove the metrics to start again"
            )
        if step:
            warn(f"the run in {self.path} ended at step {step}, before its first checkpoint: it starts again")

    def require_same_run(self, saved: dict[str, Any], identity: dict[str, Any]) -> None:
        for name, value in identity.items():
            if saved.get(name) != value:
                what = "other data" if name == "data" else f"{flag(name)} {saved.get(name)}, not {value}"
                raise InputError(
                    f"{self.path} holds a run with {what}: repeat its options, or choose another --out"
                )

    def claim(self, identity: dict[str, Any]) -> None:
        """Checks the folder, and holds it until this process ends."""
        if self._lock is None:
            self.check(identity)
            self._hold(fcntl.LOCK_EX)
            for debris in self.checkpoint.glob(f"{RESCUE_PREFIX}*"):
                shutil.rmtree(debris, ignore_errors=True)

    def share(self) -> None:
        """Every member of an elastic run holds the folder: any keeps a new run out, and none a member."""
        self._hold(fcntl.LOCK_SH)

    def _hold(self, mode: int) -> None:
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            self._lock = None
            raise InputError(f"another run is writing to {self.path}") from None
        except OSError as error:
            warn(f"{self.path} cannot be locked ({error.strerror}): start no second run in it")

    def begin(self, identity: dict[str, Any], step: int, recent: Iterable[dict[str, Any]] = ()) -> None:
        """Takes over the metrics: drops those after `step`, and adds the `recent` rows that they lack.

        The file is a new one. A leader that was frozen wakes with the old one open, which nobody reads.
        """
        _write_json(self.config, {"format": FORMAT, "version": FORMAT_VERSION, "identity": identity})
        written = self._read_rows() if step else {}
        rows = {row["step"]: row for row in recent} | written

        def write(path: Path) -> None:
            self._close_log()
            self._log, self._last_row = path.open("a"), {}
            for number in sorted(number for number in rows if number <= step):
                self._last_row = rows[number] if number in written else self._rising(rows[number])
                self._log.write(_line_of(self._last_row))
            self._log.flush()

        with self._writing_metrics():
            write_atomically(self.metrics, write)

    def log(self, row: dict[str, Any]) -> None:
        assert self._log is not None
        self._last_row = self._rising(row)
        with self._writing_metrics():
            self._log.write(_line_of(self._last_row))
            self._log.flush()

    def _rising(self, row: dict[str, Any]) -> dict[str, Any]:
        """The others never hear what a leader has added to its totals in its last step."""
        return row | {
            name: max(row[name], self._last_row[name])
            for name in _LEADERS_TOTALS
            if row.get(name) is not None and isinstance(self._last_row.get(name), int | float)
        }

    def _read_rows(self) -> dict[int, dict[str, Any]]:
        rows = {}
        for line in self.metrics.read_text(errors="replace").splitlines() if self.metrics.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill cut the line short
                row = json.loads(line)
                rows[int(row["step"])] = row
        return rows

    @contextlib.contextmanager
    def _writing_metrics(self) -> Iterator[None]:
        try:
            with _naming(self.metrics):
                yield
        except OSError:
            self._close_log()
            raise

    def _close_log(self) -> None:
        if self._log is not None:
            with contextlib.suppress(OSError):  # for lines that a full disk has refused once already
                self._log.close()
            self._log = None

    def finish(self, summary: dict[str, Any]) -> None:
        _write_json(self.summary, summary)

    def has_current_results(self) -> bool:
        """The summary is written after the weights, and removed before a newer checkpoint."""
        return self.summary.exists() and (self.weights.exists() or (self.path / INDEX_FILE).exists())

    def outdate_results(self) -> None:
        self.summary.unlink(missing_ok=True)


def _line_of(row: dict[str, Any]) -> str:
    return json.dumps(_without_nan(row)) + "\n"


def _without_nan(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


def _write_json(path: Path, value: dict[str, Any]) -> None:
    text = json.dumps(_without_nan(value), indent=2) + "\n"
    with _naming(path):
        write_atomically(path, lambda temporary: temporary.write_text(text))


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The error of a failed write names no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} could not be written: {error.strerror or error}") from error
