"""The record of a run: what it is, and the options that a resume inherits. Version 1 is migrated here."""

import contextlib
import json
import os
import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from thinwire.checkpoint import peek
from thinwire.errors import InputError
from thinwire.train.paths import locations_of, relocated

RECORD, RECIPE_RECORD_V1 = "run.json", "recipe.json"
TRAINER_STATE = "trainer_state.json"
MERGED_MODEL = "final_merged_checkpoint"  # of a LoRA recipe: the base model with the adapter in it
NEOX_MODEL = "model"  # of finetune_neox
FORMAT, FORMAT_VERSION = "thinwire run", 2
_EPOCHS_V1 = 3  # the recipes' default
_TRAIN_IDENTITY_V1 = ("model", "layers", "width", "heads", "context", "dtype", "optimizer", "seed")


@dataclass
class RunRecord:
    """It is the content of run.json, and `extra["record"]` in a checkpoint.

    Attributes:
        program: such as "thinwire train" or "run_clm".
        options: by name, with defaults filled in, and without those that belong to one machine or one start.
        fingerprints: of the "data", and perhaps of the "model".
        initial_loss: on the held-out data, before the first step.
    """

    program: str
    options: dict[str, Any]
    fingerprints: dict[str, str]
    initial_loss: float | None = None

    def to_json(self) -> dict[str, Any]:
        locations = locations_of(self.options)
        return {"format": FORMAT, "version": FORMAT_VERSION, **asdict(self), "locations": locations}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RunRecord":
        options = relocated(dict(stored["options"]), stored.get("locations", {}))
        return cls(stored["program"], options, dict(stored["fingerprints"]), stored["initial_loss"])

    @classmethod
    def from_extra(cls, extra: Any) -> "RunRecord | None":
        """From what `checkpoint.load` returns. None if another program saved it."""
        match extra:
            case {"record": {"format": str(), "version": version} as stored} if version == FORMAT_VERSION:
                return cls.from_json(stored)
            case {"identity": dict(identity), "options": dict(options)}:
                return _from_train_v1(identity, options)
            case {"version": 1, "identity": dict(identity), "held_out": list(held_out)}:
                return _from_neox_v1(identity, held_out)
        return None


def read_record(folder: Path) -> RunRecord | None:
    """The record in a run's folder, if it has one."""
    path = next((folder / name for name in (RECORD, RECIPE_RECORD_V1) if (folder / name).exists()), None)
    if path is None:
        return None
    try:
        stored = json.loads(path.read_bytes())
        version = stored["version"]
        if path.name == RECIPE_RECORD_V1:
            if version == 1:
                return _from_recipe_v1(stored, read_trainer_state(folder))
        elif stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']}")
        elif version == 1:
            return _from_train_v1(stored["identity"], {})
        elif version == FORMAT_VERSION:
            return RunRecord.from_json(stored)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        fault = f"it lacks {error.args[0]}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged, or was not written by thinwire: {fault}") from None
    raise InputError(f"{path} has format version {version}: upgrade thinwire")


def read_checkpoints_record(checkpoint: Path) -> RunRecord | None:
    """The record in the newest snapshot. It is None for a damaged one, whose fault `load` will name."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        saved = peek(checkpoint) or {}
        extra = saved["extra"]
        record = RunRecord.from_extra(extra)
        if record and "held_out" in extra and "record" not in extra:  # version 1 left these to the optimizer
            [group] = saved["optimizer"]["param_groups"]
            record.options |= {
                "learning_rate": group["lr"],
                "weight_decay": group["weight_decay"],
                "max_grad_norm": group["clip_norm"] or 0.0,
            }
        return record
    return None


def checkpoints_in(folder: str | Path) -> dict[int, Path]:
    """The checkpoints of a Hugging Face trainer by step, complete or not."""
    paths = [p for p in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name)]
    return {int(path.name.partition("-")[2]): path for path in paths if path.is_dir()}


def read_trainer_state(folder: Path) -> dict[str, Any]:
    """The trainer_state.json of a recipe's newest checkpoint, or else of its folder. Empty without any."""
    newest_first = [path for _, path in sorted(checkpoints_in(folder).items(), reverse=True)]
    return next(filter(None, (read_json(path / TRAINER_STATE) for path in [*newest_first, folder])), {})


def read_json(path: Path) -> dict[str, Any]:
    """For a file that a folder may lack, or hold only a part of. It then gives an empty dict."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _from_train_v1(identity: dict[str, Any], adjustable: dict[str, Any]) -> RunRecord:
    options = {name: identity[name] for name in _TRAIN_IDENTITY_V1} | adjustable
    if adjustable and options["lr"] is None:  # it stood for these defaults
        factor = 4 if options["optimizer"] in ("adamw", "local") else 1
        options["lr"] = (2e-3 if options["model"] is None else 3e-5) * factor
    return RunRecord("thinwire train", options, {"data": identity["data"]})


def _from_neox_v1(identity: dict[str, Any], held_out: list[dict[str, Any]]) -> RunRecord:
    fingerprints = {"model": identity["model"], "data": identity["text"]}
    initial_loss = held_out[0]["loss"] if held_out else None
    return RunRecord("finetune_neox", {"block_size": identity["--block_size"]}, fingerprints, initial_loss)


def _from_recipe_v1(stored: dict[str, Any], state: dict[str, Any]) -> RunRecord:
    """It held the recipe's own flags and the optimizer's. The Trainer's `state` tells a few more."""
    options = {name.removeprefix("--"): value for name, value in stored["identity"].items()}
    if options["optim"] is None:  # under Lion
        del options["optim"]
    if state:
        options |= {name: state[name] for name in ("logging_steps", "save_steps")}
        # One process with several GPUs has multiplied it by their number.
        if torch.cuda.device_count() <= 1 or "WORLD_SIZE" in os.environ:
            options["per_device_train_batch_size"] = state["train_batch_size"]
        if state["num_train_epochs"] != _EPOCHS_V1:  # or else the run may have had no --max_steps
            options["max_steps"] = state["max_steps"]
            if options["streaming"] is None and state["num_train_epochs"] != sys.maxsize:
                options["streaming"] = False  # with --max_steps, hub data would become a stream
    program = options.pop("the recipe")
    return RunRecord(program, {"muon": False, "local_sgd": None, **options, **stored["optimizer"]}, {})
