"""A callback that records a worker's run for the test to judge, and can kill the worker."""

import os
import signal
from types import SimpleNamespace

import torch
from transformers import TrainerCallback

from tests.hf.trainers import bits_of
from tests.support.fleet import wait_until
from thinwire._utils.optimizers import unwrap_optimizer


def die(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)


class Onlooker(TrainerCallback):
    """Notes what the model is given in each step, and what it answers."""

    def __init__(self, trainer, dies_at=None):
        self.trainer, self.dies_at, self.steps, self.now = trainer, dies_at, {}, []
        trainer.add_callback(self)
        step = trainer.training_step

        def noting(model, inputs, *args):
            self.tokens = int((inputs["labels"][:, 1:] != -100).sum()) if "labels" in inputs else 1
            loss = step(model, inputs, *args)
            self.now.append((inputs["input_ids"][:, 0].tolist(), loss.item()))
            return loss

        trainer.training_step = noting

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        self.was_member = self.trainer.group.is_member
        if self.dies_at and state.global_step + 1 >= self.dies_at:  # a count of samples may skip steps
            die()

    def on_optimizer_step(self, args, state, control, optimizer, **kwargs):
        """Members at their own pace have no step in common, so theirs are only numbered."""
        if self.was_member:
            step = len(self.steps) if unwrap_optimizer(optimizer).counts_samples else state.global_step
            rows, loss = [row for rows, _ in self.now for row in rows], sum(loss for _, loss in self.now)
            self.steps[step + 1] = SimpleNamespace(rows=rows, loss=loss, tokens=self.tokens)
        self.now = []

    def outcome(self):
        state = self.trainer.state
        return SimpleNamespace(
            weights=bits_of(self.trainer.model.state_dict().values()),
            steps=self.steps,
            state=state,
            seed=torch.initial_seed(),
            logged=logs_by_name_and_step(state),
        )


class HoldsBack(TrainerCallback):
    """The second worker stands still after its first step, until the first has brought the run to `step`."""

    def __init__(self, group, sign, step):
        self.step = step
        self.is_slow, self.sign, self.seen, self.rates = group.rank == 1, sign, [], {}

    def on_step_begin(self, args, state, control, optimizer, **kwargs):
        self.rates[state.global_step] = optimizer.param_groups[0]["lr"]
        if self.is_slow and self.seen:
            wait_until(self.sign.exists, 100)

    def on_step_end(self, args, state, control, **kwargs):
        self.seen.append(state.global_step)
        if state.global_step == self.step:
            self.sign.touch()


def logs_by_name_and_step(state):
    names = {name for entry in state.log_history for name in entry}
    return {name: {e["step"]: e[name] for e in state.log_history if name in e} for name in names}
