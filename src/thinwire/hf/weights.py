"""Loading a checkpoint's weights: to resume, or as the best model, whichever worker's disk has it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinwire.comm import Group, equalize, resolve_group
from thinwire.comm.agreement import kept_local
from thinwire.errors import CheckpointError, warn
from thinwire.hf import folders
from thinwire.hf.mixin_base import TrainerMixin, overriding
from thinwire.hf.writing import is_first_on_its_disk

_TOPIC = "Trainer's best model"


@contextlib.contextmanager
def _keeping_parameters(model: nn.Module) -> Iterator[None]:
    """Makes a load change only values.

    PEFT loads adapters into new parameters, which a given optimizer does not hold, and as fp32, with
    which a bf16 run would go another way.
    """
    before = {name: (param, param.dtype) for name, param in model.named_parameters(remove_duplicate=False)}
    yield
    for name, (param, dtype) in before.items():
        loaded = model.get_parameter(name)
        if loaded is not param or loaded.dtype != dtype:
            param.data = loaded.data.to(dtype)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, param)


def local_weights(model: nn.Module) -> dict[str, Tensor]:
    """What `keep_local` has marked. The Trainer's files hold only one worker's values."""
    marked = kept_local(model)
    return {name: t.detach() for name, t in model.state_dict(keep_vars=True).items() if id(t) in marked}


class WeightsMixin(TrainerMixin):
    """`state.best_model_checkpoint` is set on all workers or on none, whatever each one's disk holds."""

    _loading_from: Path | None = None

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with _keeping_parameters(self.model), overriding(self, _loading_from=Path(checkpoint)):
            super()._load_from_checkpoint(checkpoint, *args, **kwargs)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Some weights are saved under other names, such as GPT-NeoX's head and Mixtral's experts.

        The Trainer passes over them, and only `from_pretrained` knows the way back.
        """
        model, names = self.model, load_result.missing_keys
        if not (names and load_result.unexpected_keys and isinstance(model, PreTrainedModel)):
            super()._issue_warnings_after_load(load_result)
            return
        live = model.state_dict()
        dtype = max((live[name].dtype for name in names), key=lambda d: (d.is_floating_point, d.itemsize))
        with torch.random.fork_rng([]):
            saved, notes = type(model).from_pretrained(
                self._loading_from, config=model.config, dtype=dtype, output_loading_info=True
            )
        if notes["missing_keys"]:
            raise CheckpointError(f"{self._loading_from} has no weights for {min(notes['missing_keys'])}")
        weights = saved.state_dict()
        model.load_state_dict({name: weights[name] for name in names}, strict=False)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        done, state = super()._init_training_state(*args, **kwargs), self.state
        saved = folders.read_state(self._resumed_from) if self._resumed_from else None
        if not (best := (saved or {}).get("best_model_checkpoint")):
            return done
        state.best_model_checkpoint = best  # the Trainer forgets one that is not on this disk
        found = self._find_best()
        state.best_model_checkpoint = str(found or best)
        if not any(resolve_group(self.group).share(_TOPIC, found is not None)):
            state.best_model_checkpoint = None
            if self.args.load_best_model_at_end:
                warn(f"no worker has {best}, the best so far, so the best is chosen among later evaluations")
                state.best_metric = state.best_global_step = None
        return done

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        is_best: bool = super()._determine_best_metric(*args, **kwargs)
        if is_best and self.args.load_best_model_at_end:  # it may fall between two saves
            self.control.should_save = True
        return is_best

    def _find_best(self) -> Path | None:
        """The run may have moved, and a joiner's disk may hold another run's folder of that name."""
        state, recorded = self.state, Path(self.state.best_model_checkpoint)
        homes = [recorded.parent, Path(self.args.output_dir), (self._resumed_from or recorded).parent]
        for path in (home / recorded.name for home in homes):
            saved = folders.read_state(path)
            if saved and saved.get("best_metric") in [state.best_metric, *self._logged_metrics()]:
                return path
        return None

    def _logged_metrics(self) -> list[Any]:
        name = f"eval_{(self.args.metric_for_best_model or 'loss').removeprefix('eval_')}"
        return [entry[name] for entry in self.state.log_history if name in entry]

    def _load_best_model(self) -> None:
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            super()._load_best_model()
            return
        own = {name: tensor.clone() for name, tensor in local_weights(self.model).items()}
        best = self._find_best()
        problem = None if best else f"{self.state.best_model_checkpoint} is on no worker's disk"
        if best:
            try:
                folders.verify(best)
            except (ValueError, OSError) as error:
                problem = str(error)
        if best and not problem:
            self.state.best_model_checkpoint = str(best)
            with _keeping_parameters(self.model), overriding(self, _loading_from=best):
                super()._load_best_model()
        weights = self.model.state_dict()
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

        resolve_group(self.group, near=next(iter(tensors), None)).together(_TOPIC, spread)
        if best and problem:
            warn(f"{problem}, so the best model was taken from another worker")

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        keeps_one = self.args.save_total_limit == 1 and self.state.best_model_checkpoint is not None
        # The Trainer would remove the others in place, and raise on a disk that lacks the best.
        with overriding(self.args, save_total_limit=None):
            result = super()._finalize_training(trial, *args, **kwargs)
        root = Path(self._get_output_dir(trial))
        if keeps_one and is_first_on_its_disk(resolve_group(self.group), root):
            best, paths = self._find_best(), folders.checkpoints_in(root).values()
            if best is not None and best.parent.resolve() == root.resolve():
                folders.remove(p for p in paths if p.name != best.name and folders.read_state(p) is not None)
        return result
