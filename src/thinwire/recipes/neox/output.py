"""The fine-tune's --output_dir: whether to start, resume or refuse, and what is written there."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from thinwire.checkpoint import load, save
from thinwire.checkpoint.durable import write_atomically
from thinwire.comm import resolve_group, run_on_all
from thinwire.data.files import expand_user
from thinwire.errors import CheckpointError, InputError, NoCheckpointError
from thinwire.recipes.neox.options import Options

FORMAT_VERSION = 1
_TOPIC = "the fine-tune's output"
_AGAIN = "add --overwrite_output_dir, or choose another --output_dir"


@dataclass
class Record:
    """What a checkpoint holds beside the biases and their moments. It is equal on all workers."""

    identity: dict[str, Any]  # what a run that resumes must have in common with it
    step: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    scaler: dict[str, Any] = field(default_factory=dict)
    held_out: list[dict[str, Any]] = field(default_factory=list)


class Output:
    def __init__(self, options: Options) -> None:
        self.path, self._overwrite = expand_user(options.output_dir), options.overwrite_output_dir
        self.checkpoint, self.model = self.path / "checkpoint", self.path / "model"
        self.results = self.path / "results.json"

    def check_path(self, source: str) -> None:
        for folder in (self.path, self.checkpoint, self.model):
            if folder.exists() and not folder.is_dir():
                raise InputError(f"{folder} is a file: choose another --output_dir")
        if Path(source) == self.model.resolve():
            raise InputError(f"the run would overwrite its own model, {source}: choose another --output_dir")

    def resume(self, biases: nn.Module, optimizer: Optimizer, identity: dict[str, Any]) -> Record | None:
        """Returns None if the run starts from the beginning."""
        if self._overwrite:
            return None
        try:
            saved = load(self.checkpoint, biases, optimizer)
        except NoCheckpointError:
            if any(resolve_group(None).share(_TOPIC, self.model.exists() or self.results.exists())):
                raise InputError(
                    f"{self.path} holds results, and no checkpoint to resume: {_AGAIN}"
                ) from None
            return None
        except CheckpointError as error:
            raise CheckpointError(
                f"cannot resume from {self.checkpoint}: {error}. To start anew, {_AGAIN}"
            ) from error
        if not isinstance(saved, dict) or saved.pop("version", None) != FORMAT_VERSION:
            raise InputError(f"{self.checkpoint} is from another program or a later thinwire: {_AGAIN}")
        record = Record(**saved)
        for name, value in identity.items():
            if record.identity.get(name) != value:
                raise InputError(f"{self.checkpoint} is from a run with another {name}: {_AGAIN}")
        return record

    def save(self, biases: nn.Module, optimizer: Optimizer, record: Record) -> None:
        save(self.checkpoint, biases, optimizer, extra={"version": FORMAT_VERSION, **asdict(record)})
        self.write_results(record)

    def write_results(self, record: Record) -> None:
        group = resolve_group(None)
        names = ("step", "tokens", "skipped_steps", "held_out")
        text = json.dumps(
            {"version": FORMAT_VERSION, **{name: getattr(record, name) for name in names}}, indent=1
        )

        def write() -> None:
            try:
                if group.rank == 0:
                    write_atomically(self.results, lambda path: path.write_text(text))
            except OSError as error:
                raise CheckpointError(f"{self.results} could not be written: {error.strerror}") from error

        run_on_all(group, _TOPIC, write, CheckpointError)
