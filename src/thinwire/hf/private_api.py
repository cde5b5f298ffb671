"""Every private name of another library that the trainers override, call or write, and why.

tests/hf/test_private_api.py fails if one is used in another file, is not listed here, or has gone.

Overridden:
    Trainer._get_dataloader: the one place that builds loaders. Streams and elastic groups need their own.
    Trainer._run_epoch: a resumed pass may have another number of batches, and a finished run takes no step.
        A balanced step has its own number of passes.
    Trainer._maybe_log_save_evaluate: no event comes after all callbacks have decided, and its log gathers.
    Trainer._finalize_training: no event comes before the last log and the loading of the best model.
    Trainer._track_num_input_tokens: it gathers for every batch.
    Trainer._clip_grad_norm: it scales the gradients even by 1.
    Trainer._get_grad_norm: it measures them in every step, though only a log reads the norm.
    Trainer._save_checkpoint: it writes in place, and removes old checkpoints before all workers are done.
    Trainer._get_output_dir: sends that save to the draft.
    Trainer._save: it overwrites an earlier model in place.
    Trainer._load_from_checkpoint: PEFT would replace the parameters that the optimizer holds.
    Trainer._issue_warnings_after_load: the only report of the weights that a load passed over.
    Trainer._load_rng_state: only the Trainer knows when it has skipped the batches already seen.
    Trainer._load_callback_state: it would warn of our record in trainer_state.json.
    Trainer._determine_best_metric: a best model between two saves would be lost.
    Trainer._load_best_model: the worker's own disk may lack it.

Called or read:
    Trainer._remove_unused_columns: our loaders drop the columns that the Trainer's would.
    Trainer._get_collator_with_removed_columns: the same, for data that is no `datasets.Dataset`.
    Trainer._get_train_sampler: an elastic group refuses an override of it.
    Trainer._push_from_checkpoint: the upload waits until the checkpoint is whole.
    Trainer._internal_call: a parameter of `save_model`.
    ChainedScheduler._schedulers: the chain itself has no `last_epoch`.

Written:
    Trainer._tr_loss: the loss since the last log, which becomes the mean over the workers.
    Trainer._total_loss_scalar: we write the log, so we keep its counters. A joiner takes them over.
    Trainer._globalstep_last_logged: the same.
    Trainer._initial_global_step: a joiner takes it over, to report the same `train_loss`.
    Trainer._initial_num_input_tokens_seen: the same, for the tokens a second.
    SFTTrainer._metrics: TRL's figures since the last log, which are merged only then. DPO has them too.
    SFTTrainer._total_train_tokens: the same, for its count of tokens.
    TrainingArguments._setup_devices: caches the device, which has no setter.
    TrainingArguments._n_gpu: keeps an elastic worker from using DataParallel.
    WandbCallback._initialized: a reporter sets itself up once, and a new first member must do it again.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ChainedScheduler
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback, TrainingArguments

from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError
from thinwire.hf.checkpoints import folders
from thinwire.hf.data.elastic_loader import ElasticLoader
from thinwire.hf.data.streams import EvaluationStreamLoader, TrainingStreamLoader
from thinwire.hf.replicas import (
    end_round,
    finish,
    has_common_weights,
    is_member,
    land_same_flights,
    sync_buffers,
)

if TYPE_CHECKING:
    from transformers import Trainer as Base

    from thinwire.hf.balance import BalancedSteps
    from thinwire.hf.checkpoints.loading import CheckpointLoader
    from thinwire.hf.checkpoints.saving import CheckpointSaver
    from thinwire.hf.data.progress import DataProgress
    from thinwire.hf.gradients import GradientNorm
    from thinwire.hf.metrics import LocalMetrics
else:
    Base = object  # so that the hooks can stand before any Trainer class, and `super()` reaches that class

# Those of the Trainer's counters that a joiner takes over.
LOOP_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)


class PrivateHooks(Base):
    """The part of `ThinwireMixin` that overrides private methods. Each hands the work to another module."""

    votes: bool
    group: ElasticGroup | None
    _checkpoint_saver: "CheckpointSaver"
    _checkpoint_loader: "CheckpointLoader"
    _progress: "DataProgress"
    _balanced_steps: "BalancedSteps | None" = None
    _local_metrics: "LocalMetrics"
    _gradient_norm: "GradientNorm"
    _globalstep_last_logged: int
    _total_loss_scalar: float

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, *args: Any, **options: Any
    ) -> Any:
        is_training, accelerator = options.get("is_training", False), self.accelerator
        is_elastic = is_training and self.group is not None
        is_stream = isinstance(dataset, IterableDataset) and (is_training or self.args.world_size > 1)
        if not (is_elastic or is_stream) or accelerator.dispatch_batches or accelerator.parallelism_config:
            return super()._get_dataloader(dataset, description, batch_size, *args, **options)
        collate = self.data_collator
        if isinstance(dataset, datasets.Dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        if self.group is None:
            loader = TrainingStreamLoader if is_training else EvaluationStreamLoader
            return loader(dataset, collate, batch_size, self.args)
        if getattr(options.get("sampler_fn"), "__func__", None) is not Trainer._get_train_sampler:
            raise InputError("an ElasticGroup deals the batches, so it cannot use your _get_train_sampler")
        return ElasticLoader(dataset, collate, self.args, self.group)

    def _run_epoch(self, **options: Any) -> None:
        run = super()._run_epoch
        if self._balanced_steps is not None:
            run = functools.partial(self._balanced_steps.run_pass, run)
        self._progress.run_pass(run, options)

    def _maybe_log_save_evaluate(self, loss: Tensor, grad_norm: Any, *args: Any, **options: Any) -> None:
        stock = super()._maybe_log_save_evaluate

        def act() -> None:
            nonlocal grad_norm
            control, metrics, start_time = self.control, self._local_metrics, args[-1]
            if self.votes:
                metrics.count_step(loss)
                may_be_best = control.should_evaluate and self.args.metric_for_best_model
                if control.should_training_stop or (may_be_best and not has_common_weights(self)):
                    end_round(self)  # so that the final model, or a best one, is the same on all workers
                elif control.should_evaluate or control.should_save:
                    land_same_flights(self)
                if control.should_training_stop or control.should_evaluate or control.should_save:
                    metrics.catch_up()
                steps = self.state.global_step - self._globalstep_last_logged
                if control.should_log or control.should_evaluate or control.should_save:
                    metrics.merge(loss, steps)
                    grad_norm = self._gradient_norm.for_log(grad_norm)
                if control.should_log and steps > 0 and is_member(self):
                    self._total_loss_scalar += loss.item()
                    self._globalstep_last_logged = self.state.global_step
                    self.log(
                        metrics.take_log(loss, steps, grad_norm, options.get("learning_rate")), start_time
                    )
            if is_member(self):
                stock(loss, grad_norm, *args, **options)
            if not is_member(self):  # it joins again inside its next step
                control = self.control
                control.should_log = control.should_evaluate = control.should_save = False
                control.should_training_stop = False

        self._progress.follow_step(act)

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        if self.votes:
            finish(self)
            metrics, step = self._local_metrics, self.state.global_step
            metrics.catch_up()
            metrics.merge(self._tr_loss, step - self._globalstep_last_logged)
            if metrics.noted is not None and (mean := metrics.noted.heard.mean_loss) is not None:
                self._total_loss_scalar = mean * (step - self._initial_global_step)  # the logs had our own
                self._tr_loss.zero_()
            sync_buffers(self)
        # The Trainer would remove checkpoints in place, and raise on a disk that lacks the best.
        with overriding(self.args, save_total_limit=None):
            result = super()._finalize_training(trial, *args, **kwargs)
        self._checkpoint_loader.remove_all_but_best(Path(self._get_output_dir(trial)))
        return result

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self._local_metrics.without_gathers() if self.votes else contextlib.nullcontext():
            super()._track_num_input_tokens(inputs)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return self._gradient_norm.clip(model) if self.votes else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and self._gradient_norm.defer(model):
            return None
        return super()._get_grad_norm(model, grad_norm)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.votes:
            sync_buffers(self)
        self._progress.prepare_record()
        write = functools.partial(super()._save_checkpoint, model, trial)
        root = Path(self._get_output_dir(trial))
        self._checkpoint_saver.save(root, write, self._progress.record, self._push_from_checkpoint)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._checkpoint_saver.draft or super()._get_output_dir(trial))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        write = functools.partial(super().save_model, output_dir, _internal_call=True)
        self._checkpoint_saver.save_model(Path(output_dir or self.args.output_dir), write)
        if self.args.push_to_hub and not _internal_call:  # it saves again, which every member must call
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with self._checkpoint_saver.model_draft(Path(output_dir or self.args.output_dir)) as folder:
            super()._save(str(folder), *args, **kwargs)

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with self._checkpoint_loader.loading_weights(Path(checkpoint)):
            super()._load_from_checkpoint(checkpoint, *args, **kwargs)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if not self._checkpoint_loader.load_renamed(load_result.missing_keys, load_result.unexpected_keys):
            super()._issue_warnings_after_load(load_result)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self.votes:
            self._checkpoint_loader.restore_random_state()
        else:
            super()._load_rng_state(checkpoint)

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(folders.RECORD, None)
        super()._load_callback_state()

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        is_best: bool = super()._determine_best_metric(*args, **kwargs)
        self.control.should_save |= is_best and self.args.load_best_model_at_end
        return is_best

    def _load_best_model(self) -> None:
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            super()._load_best_model()
        else:
            self._checkpoint_loader.load_best(super()._load_best_model)


def trl_metrics(trainer: Trainer, mode: str) -> dict[str, list[float]]:
    """TRL's own lists for "train" or "eval". Other trainers have none."""
    return trainer._metrics[mode] if is_trl(trainer) else {}


def is_trl(trainer: Trainer) -> bool:
    return hasattr(trainer, "_total_train_tokens")


def token_counts(trainer: Trainer) -> list[int]:
    """The Trainer's count, and TRL's."""
    return [trainer.state.num_input_tokens_seen, trainer._total_train_tokens if is_trl(trainer) else 0]


def set_token_counts(trainer: Trainer, counts: list[int]) -> None:
    trainer.state.num_input_tokens_seen = counts[0]
    if is_trl(trainer):
        trainer._total_train_tokens = counts[1]


def set_device(args: TrainingArguments, device: torch.device) -> None:
    """Makes it the only device."""
    args._setup_devices, args._n_gpu = device, min(args.n_gpu, 1)


def set_up_again(args: TrainingArguments) -> None:
    """Makes `args` look again for its device and for the other workers, as when it was built."""
    vars(args).pop("_setup_devices", None)
    _ = args.device


def reset_reporter(callback: TrainerCallback) -> None:
    if hasattr(callback, "_initialized"):
        callback._initialized = False


def first_in_chain(scheduler: Any) -> Any:
    return first_in_chain(scheduler._schedulers[0]) if isinstance(scheduler, ChainedScheduler) else scheduler


@contextlib.contextmanager
def overriding(owner: Any, **values: Any) -> Iterator[None]:
    """Gives attributes other values for the length of a block."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
