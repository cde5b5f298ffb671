"""Logging without a collective in every step: counts stay local until somebody wants to see them."""

import contextlib
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from thinwire._utils.optimizers import parameters_of, unwrap_optimizer
from thinwire.comm import resolve_group
from thinwire.hf.notes import NotedTotals, Totals
from thinwire.hf.private_api import is_trl, set_token_counts, token_counts, trl_metrics
from thinwire.optim import ReplicatedOptimizer
from thinwire.train.metric_names import BITS, GRAD_NORM, LEARNING_RATE, LOSS, MEAN_LOSS, bits_per_param_step

_TOPIC = "Trainer's logging"
_MESSAGE_BYTES = 4096  # room for the loss of about 100 steps


@dataclass
class TokenMean:
    """A logged figure as the stock Trainer has it: a mean over all workers' tokens, then over the batches.

    Attributes:
        total: the sum of the merged batches' means.
        count: how many those batches are.
        unmerged: this worker's mean and tokens, under a name that all workers give the same batch.
    """

    total: float = 0.0
    count: int = 0
    unmerged: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def merge(cls, everyones: list["TokenMean"]) -> "TokenMean":
        """A batch without a token on any worker has no mean."""
        longest = max(everyones, key=lambda theirs: theirs.count)  # a joiner has merged none
        total, count, unmerged = longest.total, longest.count, [theirs.unmerged for theirs in everyones]
        for batch in dict.fromkeys(batch for theirs in unmerged for batch in theirs):
            if parts := [theirs[batch] for theirs in unmerged if batch in theirs and theirs[batch][1]]:
                tokens = sum(part[1] for part in parts)
                total, count = total + sum(mean * (own / tokens) for mean, own in parts), count + 1
        return cls(total, count)

    def times(self, batches: int) -> float:
        return self.total * (batches / self.count) if self.count else 0.0


class LocalMetrics(TrainerCallback):
    """Merges what workers have counted on their own, and adds the traffic figures to the logs.

    `loss` is the Trainer's tensor that sums the loss since the last log, and `steps` counts from there.

    If the optimizer exchanges in the background, a log must not wait either. Means then stay each worker's
    own, and its notes carry the counts and the loss of all.

    Attributes:
        weight_of_step: of the loss of the step in progress: its labelled tokens, or else its rows.
        merged_tokens: the counts of tokens at the last merge, which are the same on all members.
        noted: None unless the optimizer exchanges in the background.
    """

    noted: NotedTotals | None = None
    weight_of_step: Tensor | int = 1
    _batches_in_step = _flops_per_token = _own_steps = 0
    _step_name = ""
    _last_loss: float | None = None
    _traffic_when_logged = (0, 0)  # bytes and steps

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer, tokens = self._trainer, token_counts(self._trainer)
        optimizer: Any = unwrap_optimizer(trainer.optimizer)
        self.start_from(tokens)
        before = Totals(0, 0, tokens[0], tokens[1], trainer.state.total_flos)
        group, earlier = resolve_group(trainer.group), self.noted.writers if self.noted else ()
        self.noted = NotedTotals(optimizer, group, before, earlier) if optimizer.in_background else None

    def start_from(self, tokens: list[int]) -> None:
        trainer = self._trainer
        optimizer: Any = unwrap_optimizer(trainer.optimizer)
        set_token_counts(trainer, tokens)
        self.merged_tokens, trainer.current_flos, self._flops_per_token = tokens, 0, 0
        self._means: dict[str, TokenMean] = defaultdict(TokenMean)
        self._counted_loss, self._is_counted = 0.0, True  # the part of `loss` that is in `_means`
        self._traffic_when_logged = (optimizer.stats.bytes_sent, trainer.state.global_step)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._is_counted, self._batches_in_step, self._own_steps = False, 0, self._own_steps + 1
        # Several of this worker's steps may fall into one of the run's, but then no mean is merged.
        self._step_name = str(self._trainer.state.global_step if self.noted is None else self._own_steps)

    leaves_gradients = True  # although it acts before the step

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self.noted is not None:
            self.noted.post()

    def count_step(self, loss: Tensor) -> None:
        step_loss, weight = 0.0, 0
        if self._is_counted:  # a joiner's first step, or no step
            loss.fill_(self._counted_loss)
        else:
            total, step = loss.item(), self._step_name
            step_loss, weight = total - self._counted_loss, int(self.weight_of_step)
            self._means["loss"].unmerged[step] = [step_loss, weight]
            if (group := self._trainer.group) is not None:
                passes = self._trainer.current_gradient_accumulation_steps
                group.report(loss=step_loss, samples=self._trainer.args.train_batch_size * passes)
            self._counted_loss = total
        self._is_counted, self.weight_of_step = True, 1
        if self.noted is not None:
            losses = (step_loss * weight, weight) if math.isfinite(step_loss) else (0, 0)
            self.noted.add(Totals(*losses, *self._unmerged_counts()))
            self._show(self.noted.newest)

    def _unmerged_counts(self) -> list[float]:
        """Both counts of tokens, and the FLOPs."""
        pairs = zip(token_counts(self._trainer), self.merged_tokens, strict=True)
        return [*(now - merged for now, merged in pairs), self._trainer.current_flos]

    def _show(self, totals: Totals) -> None:
        trainer, self.merged_tokens = self._trainer, [int(totals.input_tokens), int(totals.trl_tokens)]
        set_token_counts(trainer, self.merged_tokens)
        trainer.state.total_flos, trainer.current_flos = totals.flos, 0

    def catch_up(self) -> None:
        """Makes the noted counts exact. It is for an evaluation, a save or the end, which wait anyway."""
        if self.noted is not None:
            self.noted.catch_up()
            self._show(self.noted.newest)

    def count_flops(self, inputs: dict[str, Any], count: Callable[[dict[str, Any]], int]) -> int:
        """`count`, the Trainer's own, walks the model's parameters for each batch."""
        tokens = inputs.get(getattr(self._trainer.model, "main_input_name", "input_ids"))
        if not (isinstance(tokens, Tensor) and tokens.numel()):
            return int(count(inputs))
        self._flops_per_token = self._flops_per_token or count(inputs) // tokens.numel()
        return self._flops_per_token * tokens.numel()

    @contextlib.contextmanager
    def without_gathers(self) -> Iterator[None]:
        """Within it, the accelerator's gathers return this worker's own values."""
        accelerator = self._trainer.accelerator
        accelerator.gather = accelerator.gather_for_metrics = lambda value, *_, **__: value
        try:
            yield
        finally:
            del accelerator.gather, accelerator.gather_for_metrics

    @contextlib.contextmanager
    def measuring(self, inputs: dict[str, Any]) -> Iterator[None]:
        """Goes around a forward pass, in which TRL gathers each of its metrics: up to 15 collectives."""
        trainer = self._trainer
        if not (is_trl(trainer) and trainer.model.training):
            yield
            return
        weights = _tokens_behind_metrics(inputs) if trainer.is_in_train else {}
        with self.without_gathers():
            yield
        self._batches_in_step += 1
        batch = f"{self._step_name}.{self._batches_in_step}"
        for name, weight in weights.items():
            if values := trl_metrics(trainer, "train").get(name):
                self._means[name].unmerged[batch] = [values[-1], int(weight)]

    def merge(self, loss: Tensor, steps: int) -> None:
        """Runs on every worker before a log, an evaluation or a save. All counts travel together."""
        trainer, of_trl = self._trainer, trl_metrics(self._trainer, "train")
        rows = trainer.args.train_batch_size
        own = [
            {name: list(vars(mean).values()) for name, mean in self._means.items()},
            {name: [statistics.fmean(each), len(each) * rows] for name, each in of_trl.items() if each},
            self._unmerged_counts(),
        ]
        token_means, row_means, counts = zip(*self._share(own), strict=True)
        for name, everyones in _by_name(token_means).items():
            self._means[name] = TokenMean.merge([TokenMean(*theirs) for theirs in everyones])
        self._counted_loss = loss.fill_(self._means["loss"].times(steps)).item()
        merged = [*self.merged_tokens, trainer.state.total_flos]
        self._show(Totals.of_all([0, 0, *theirs] for theirs in (merged, *counts)))
        self._flops_per_token = 0  # in case the model has grown
        for name, everyones in _by_name(row_means).items():
            means, weights = zip(*everyones, strict=True)
            mean = self._means[name].times(1) if name in self._means else statistics.fmean(means, weights)
            # The length is kept, so that these steps keep their weight if more come before the log.
            length = len(of_trl[name]) or 1  # a joiner may have none yet
            of_trl[name] = [self.merged_tokens[1]] if name == "num_tokens" else [mean] * length

    def _share(self, own: list[Any]) -> list[Any]:
        trainer = self._trainer
        if self.noted is not None:
            return [own]
        if trainer.group is None and trainer.args.world_size > 1:
            # A fixed size spares the round trip in which `share` announces lengths. Blank means too long.
            text = json.dumps(own).encode()
            message = bytearray((text if len(text) <= _MESSAGE_BYTES else b"").ljust(_MESSAGE_BYTES))
            sent = torch.frombuffer(message, dtype=torch.uint8).to(trainer.args.device)
            gathered = trainer.accelerator.gather(sent).cpu().view(-1, _MESSAGE_BYTES)
            if all(texts := [row.numpy().tobytes().strip() for row in gathered]):
                return list(map(json.loads, texts))
        return resolve_group(trainer.group).share(_TOPIC, own)

    def take_log(self, loss: Tensor, steps: int, grad_norm: Any, rate: float | None) -> dict[str, float]:
        """Returns the Trainer's training log, from a loss that is merged already, and starts the next."""
        # A slow worker may take no step between two of the run's logs.
        optimizer: Any = unwrap_optimizer(self._trainer.optimizer)
        is_idle = optimizer.counts_samples and not self._means["loss"].count
        self._last_loss = self._last_loss if is_idle else loss.item() / steps
        logs = {} if self._last_loss is None else {LOSS: self._last_loss}
        if self.noted is not None and (mean := self.noted.take_mean_loss()) is not None:
            logs[MEAN_LOSS] = mean
        if grad_norm is not None:
            logs[GRAD_NORM] = float(grad_norm)
        logs[LEARNING_RATE] = self._trainer.optimizer.param_groups[0]["lr"] if rate is None else rate
        loss.zero_()
        self._means, self._counted_loss = defaultdict(TokenMean), 0.0
        return logs

    def add_traffic(self, logs: dict[str, float]) -> None:
        optimizer, step = unwrap_optimizer(self._trainer.optimizer), self._trainer.state.global_step
        if not (isinstance(optimizer, ReplicatedOptimizer) and (LOSS in logs or "train_loss" in logs)):
            return
        logs.update(vars(optimizer.stats))
        sent, (sent_before, step_before) = optimizer.stats.bytes_sent, self._traffic_when_logged
        if LOSS in logs and step > step_before:
            trained = sum(param.numel() for param in parameters_of(optimizer) if param.requires_grad)
            logs[BITS] = bits_per_param_step(sent - sent_before, trained, step - step_before)
            self._traffic_when_logged = (sent, step)


def _by_name(everyones: tuple[dict[str, Any], ...]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for theirs in everyones for name in theirs)
    return {name: [theirs[name] for theirs in everyones if name in theirs] for name in names}


def _tokens_behind_metrics(inputs: dict[str, Any]) -> dict[str, Tensor]:
    """TRL's other metrics are means over rows."""
    if "completion_mask" in inputs and "labels" not in inputs:  # DPO
        chosen, rejected = (half.sum() for half in inputs["completion_mask"][..., 1:].chunk(2))
        halves = {"logits/chosen": chosen, "logits/rejected": rejected, "mean_token_accuracy": chosen}
        return {"entropy": chosen + rejected, **halves}
    if "shift_labels" not in inputs and "labels" not in inputs:
        return {}
    labels = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][..., 1:]
    return dict.fromkeys(("entropy", "mean_token_accuracy"), labels.ne(-100).sum())
