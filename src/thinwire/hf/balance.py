"""Lets `AccumulationBalancer` set the passes in each of a trainer's steps."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from thinwire.errors import warn
from thinwire.hf.private_api import overriding
from thinwire.train.balance import AccumulationBalancer


class BalancedSteps(TrainerCallback):
    """The Trainer's loop over an epoch assumes one accumulation throughout, so it is run for each step.

    The loader deals by the balancer's counts. It has `passes`, for this worker's next step, and `has_ended`.
    """

    leaves_gradients = True  # although it acts before the step

    def __init__(self, trainer: Any) -> None:
        args = trainer.args
        self._trainer, self._usual = trainer, args.gradient_accumulation_steps
        if self._usual == 1:
            warn(
                "balance cannot relieve a worker with gradient_accumulation_steps=1: raise that, and lower "
                "the batch size"
            )
        self.balancer = AccumulationBalancer(
            self._usual, batch_size=args.train_batch_size, group=trainer.group
        )

    def run_pass(self, run: Callable[..., None], **options: Any) -> None:
        """Takes the place of `run`, which is that loop."""
        trainer, loader = self._trainer, options["train_dataloader"]
        end_epoch, has_ended = trainer.callback_handler.on_epoch_end, False

        def end_step(args: TrainingArguments, state: TrainerState, control: TrainerControl) -> Any:
            nonlocal has_ended
            has_ended = loader.has_ended or control.should_epoch_stop or control.should_training_stop
            return end_epoch(args, state, control) if has_ended else control

        with overriding(trainer.callback_handler, on_epoch_end=end_step):
            while not has_ended:
                self.balancer.start_clock()
                with overriding(trainer.args, gradient_accumulation_steps=(passes := loader.passes)):
                    run(**options | {"steps_in_epoch": passes, "num_update_steps_per_epoch": 1})
                options["epochs_trained"] = -1  # or each step would restore the checkpoint's random state

    def on_pre_optimizer_step(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        self.balancer.before_step(args.gradient_accumulation_steps)
        args.gradient_accumulation_steps = self._usual  # for a checkpoint

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.balancer.after_step()
