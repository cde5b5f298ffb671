"""Loading a checkpoint's weights: to resume, or as the best model, whichever worker's disk has it."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback, TrainerState, TrainingArguments

from thinwire.comm import Group, equalize, resolve_group
from thinwire.errors import CheckpointError, warn
from thinwire.hf import folders
from thinwire.hf.checkpoints import Checkpoints, local_weights
from thinwire.hf.writing import is_first_on_its_disk

_TOPIC = "Trainer's best model"


class SavedWeights(TrainerCallback):
    """`state.best_model_checkpoint` is set on all workers or on none, whatever each one's disk holds."""

    def __init__(self, trainer: Any, checkpoints: Checkpoints) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints

    @contextlib.contextmanager
    def loading(self, checkpoint: Path) -> Iterator[None]:
        """Goes around a load by the Trainer, and makes it change only values.

        PEFT loads adapters into new parameters, which a given optimizer does not hold, and as fp32, with
        which a bf16 run would go another way.
        """
        model, self._source = self._trainer.model, checkpoint
        before = {name: (p, p.dtype) for name, p in model.named_parameters(remove_duplicate=False)}
        yield
        for name, (param, dtype) in before.items():
            loaded = model.get_parameter(name)
            if loaded is not param or loaded.dtype != dtype:
                param.data = loaded.data.to(dtype)
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, param)

    def load_renamed(self, missing: list[str], unexpected: list[str]) -> bool:
        """Loads the weights that were saved under other names, such as GPT-NeoX's head and Mixtral's experts.

        The Trainer passes over them, and only `from_pretrained` knows the way back. False if there are none.
        """
        model = self._trainer.model
        if not (missing and unexpected and isinstance(model, PreTrainedModel)):
            return False
        live = model.state_dict()
        dtype = max((live[name].dtype for name in missing), key=lambda d: (d.is_floating_point, d.itemsize))
        with torch.random.fork_rng([]):
            saved, notes = type(model).from_pretrained(
                self._source, config=model.config, dtype=dtype, output_loading_info=True
            )
        if notes["missing_keys"]:
            raise CheckpointError(f"{self._source} has no weights for {min(notes['missing_keys'])}")
        weights = saved.state_dict()
        model.load_state_dict({name: weights[name] for name in missing}, strict=False)
        return True

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        if not (best := self._checkpoints.resumed_state.get("best_model_checkpoint")):
            return
        state.best_model_checkpoint = best  # the Trainer forgets one that is not on this disk
        found = self._find_best()
        state.best_model_checkpoint = str(found or best)
        if not any(resolve_group(self._trainer.group).share(_TOPIC, found is not None)):
            state.best_model_checkpoint = None
            if args.load_best_model_at_end:
                warn(f"no worker has {best}, the best so far, so the best is chosen among later evaluations")
                state.best_metric = state.best_global_step = None

    def _find_best(self) -> Path | None:
        """The run may have moved, and a joiner's disk may hold another run's folder of that name."""
        args, state = self._trainer.args, self._trainer.state
        name = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
        known = [state.best_metric, *(entry[name] for entry in state.log_history if name in entry)]
        recorded = Path(state.best_model_checkpoint)
        homes = [recorded.parent, Path(args.output_dir), (self._checkpoints.resumed_from or recorded).parent]
        for path in (home / recorded.name for home in homes):
            if (saved := folders.read_state(path)) and saved.get("best_metric") in known:
                return path
        return None

    def load_best(self, load: Callable[[], None]) -> None:
        """`load` is the Trainer's own. The first worker that has an intact copy sends it to the others."""
        model, state = self._trainer.model, self._trainer.state
        own = {name: tensor.clone() for name, tensor in local_weights(model).items()}
        best = self._find_best()
        problem = None if best else f"{state.best_model_checkpoint} is on no worker's disk"
        if best:
            try:
                folders.verify(best)
            except (ValueError, OSError) as error:
                problem = str(error)
        if best and not problem:
            state.best_model_checkpoint = str(best)
            with self.loading(best):
                load()
        weights = model.state_dict()
        for name, tensor in own.items():
            weights.pop(name).copy_(tensor)
        tensors = [value for value in weights.values() if isinstance(value, Tensor)]

        def spread(members: Group) -> None:
            problems, have = zip(*members.share(_TOPIC, [problem, best is not None]), strict=True)
            if all(problems):
                cause = problems[have.index(True) if any(have) else 0]
                raise CheckpointError(f"the best model cannot be loaded: {cause}")
            if members.size > 1:
                equalize(members, _TOPIC, tensors, problems.index(None))

        resolve_group(self._trainer.group, near=next(iter(tensors), None)).together(_TOPIC, spread)
        if best and problem:
            warn(f"{problem}, so the best model was taken from another worker")

    def remove_all_but_best(self, root: Path) -> None:
        """At the end of a run with `save_total_limit=1`, as the Trainer does."""
        trainer = self._trainer
        keeps_one = trainer.args.save_total_limit == 1 and trainer.state.best_model_checkpoint is not None
        if keeps_one and is_first_on_its_disk(resolve_group(trainer.group), root):
            best, paths = self._find_best(), folders.checkpoints_in(root).values()
            if best is not None and best.parent.resolve() == root.resolve():
                folders.remove(p for p in paths if p.name != best.name and folders.read_state(p) is not None)
