"""A recipe's --output_dir: whether to start, resume or refuse, so that no run overwrites another."""

import json
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from thinwire.checkpoint.durable import write_atomically
from thinwire.comm import resolve_group
from thinwire.data.files import expand_user
from thinwire.errors import InputError, warn
from thinwire.hf.folders import STATE, SUBFOLDER, checkpoints_in, newest_checkpoint, remove
from thinwire.recipes.flags import RecipeFlags
from thinwire.recipes.running import on_all, on_each_disk, on_first, report

RECORD, FORMAT_VERSION = "recipe.json", 1
_MAY_CHANGE = {
    *("given", "output_dir", "overwrite_output_dir", "cache_dir", "overwrite_cache", "ignore_bias_buffers"),
    *("num_workers", "preprocessing_num_workers", "validation_file", "max_eval_samples", "elastic", "group"),
}
_NAMES_OF_DATA = ("--train_file", "--dataset_name", "--dataset_config_name", "--subset", "--split")
_KEPT_BY_CHECKPOINTS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2")
_AGAIN = "add --overwrite_output_dir, or choose another --output_dir"


class Output:
    """Every worker builds one, before any slow work.

    Args:
        results: what the recipe writes at its end.
        model: the name or folder that training starts from.
    """

    def __init__(
        self, recipe: str, flags: RecipeFlags, config: Any, results: Sequence[str], model: str | None
    ) -> None:
        self._flags, self._config, self._path = flags, config, Path(config.output_dir)
        own = {
            f"--{f.name}": _plain(getattr(flags, f.name)) for f in fields(flags) if f.name not in _MAY_CHANGE
        }
        self._record: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "identity": {"the recipe": recipe, **own, "--optim": None if flags.lion else config.optim.value},
            "optimizer": {name: getattr(config, name) for name in _KEPT_BY_CHECKPOINTS},
        }
        if self._path.exists() and not self._path.is_dir():
            raise InputError(f"--output_dir {self._path} is a file")
        start = expand_user(model or "")
        if model and start.is_dir() and self._would_write(start, results):
            raise InputError(f"the run would overwrite its own model, {model}: choose another --output_dir")
        self.checkpoint: Path | None = None
        self._saved_data: str | None = None
        if flags.group is not None and not flags.group.is_member:
            return  # a joiner takes its state from the members, and what the folder holds is theirs
        self.checkpoint = self._find_checkpoint()
        if self.checkpoint is not None:
            on_all(flags, self._check_same_run, InputError)
        elif not flags.overwrite_output_dir:
            has_results = any((self._path / name).exists() for name in results)
            if any(resolve_group(flags.group).share("the recipe", has_results)):
                raise InputError(f"{self._path} holds results, and no checkpoint to resume: {_AGAIN}")

    def check_data(self, fingerprint: str) -> None:
        """Every worker calls it, with what `splits.fingerprint` gives for the training data."""

        def check() -> None:
            if self._saved_data not in (None, fingerprint):
                raise InputError(
                    f"{self.checkpoint} is from a run whose training data had other content: {_AGAIN}"
                )

        self._record["data"] = fingerprint
        if self.checkpoint is not None:
            on_all(self._flags, check, InputError)

    def train(self, trainer: Any) -> None:
        on_each_disk(self._flags, self._path, self._begin)
        if self.checkpoint is not None:
            warn(f"resuming from {self.checkpoint}")
        result = trainer.train(resume_from_checkpoint=self.checkpoint and str(self.checkpoint))
        if self.checkpoint is not None and result.global_step == trainer._initial_global_step:
            warn(f"the run in {self._path} has taken all its steps, so its results are only written again")
            return
        report(trainer, "train", result.metrics)
        on_first(trainer, trainer.save_state)

    def _would_write(self, folder: Path, results: Sequence[str]) -> bool:
        written = [*(self._path / name for name in results), *checkpoints_in(str(self._path)).values()]
        return any(
            folder.resolve() == (path if path.is_dir() else path.parent).resolve()
            for path in written
            if path.exists()
        )

    def _find_checkpoint(self) -> Path | None:
        if chosen := self._config.resume_from_checkpoint:
            if not Path(chosen, STATE).is_file():
                raise InputError(f"--resume_from_checkpoint {chosen} is not a checkpoint's folder")
        elif not self._flags.overwrite_output_dir:
            chosen = newest_checkpoint(self._config.output_dir, self._flags.group)
        return Path(chosen) if chosen else None

    def _abandoned(self) -> list[Path]:
        """The checkpoints past where this run starts, which a later resume would wrongly pick."""
        step = _read(self.checkpoint / STATE)["global_step"] if self.checkpoint else -1
        return [path for number, path in checkpoints_in(str(self._path)).items() if number > step]

    def _check_same_run(self) -> None:
        checkpoint, flags = self.checkpoint, self._flags
        assert checkpoint is not None
        if (
            self._config.resume_from_checkpoint
            and not flags.overwrite_output_dir
            and (later := self._abandoned())
        ):
            raise InputError(f"{later[0]} is later than {checkpoint}, and would be lost: {_AGAIN}")
        if (checkpoint.parent / RECORD).exists():
            saved = _read(checkpoint.parent / RECORD)
            if saved.get("version") != FORMAT_VERSION:
                raise InputError(f"{checkpoint.parent / RECORD} has another format version: upgrade thinwire")
            self._saved_data = saved.get("data")  # a record without it knows the data by name alone
            for name, value in saved["identity"].items():
                if self._saved_data and name in _NAMES_OF_DATA:
                    continue
                if (ours := self._record["identity"].get(name)) != value:
                    raise InputError(f"{checkpoint} is from a run with {name} {value}, not {ours}: {_AGAIN}")
            for name, value in saved["optimizer"].items():
                if self._record["optimizer"][name] != value:
                    warn(f"--{name} has no effect: the checkpoint's {value} is kept")
            self._record["optimizer"] = saved["optimizer"]
        if not (checkpoint / (SUBFOLDER if flags.async_grad else "optimizer.pt")).exists():
            raise InputError(f"{checkpoint} has no state of this optimizer to resume with: {_AGAIN}")

    def _begin(self) -> None:
        """Only now, when the model and the data are known to be good, is anything removed."""
        remove(self._abandoned() if self._flags.overwrite_output_dir else ())
        self._path.mkdir(parents=True, exist_ok=True)
        write_atomically(
            self._path / RECORD, lambda path: path.write_text(json.dumps(self._record, indent=2))
        )


def _plain(value: Any) -> Any:
    """So that "./sft/" and "sft" are one run."""
    if isinstance(value, list):
        return list(map(_plain, value))
    return os.path.normpath(value) if isinstance(value, str) and value else value


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
