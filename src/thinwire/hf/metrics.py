"""Logging without a collective in every step: counts stay local until somebody wants to see them."""

import contextlib
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from thinwire._utils.optimizers import unwrap_optimizer
from thinwire.comm import resolve_group
from thinwire.hf.mixin_base import TrainerMixin, overriding
from thinwire.hf.tally import Tally
from thinwire.optim import ReplicatedOptimizer

_TOPIC = "Trainer's logging"
_NOTE_BYTES = 4096  # room for the loss of about 100 steps


class MetricsMixin(TrainerMixin):
    """Adds the traffic figures to the logs, and merges what workers have counted on their own."""

    current_flos: float
    _globalstep_last_logged: int
    _total_loss_scalar: float
    _unmerged_input_tokens = 0
    _tallies: dict[str, Tally]  # of the figures that are means over tokens
    _weight: Any = 1  # of the step in progress
    _counted_loss = 0.0  # the part of `_tr_loss` that is in the tally
    _traffic_when_logged = (0, 0)  # bytes and steps

    def _maybe_log_save_evaluate(
        self,
        tr_loss: Tensor,
        grad_norm: Tensor | float | None,
        model: nn.Module,
        trial: Any,
        epoch: float,
        ignore_keys_for_eval: list[str] | None,
        start_time: float,
        learning_rate: float | None = None,
    ) -> None:
        """Writes the Trainer's log for it, since it would gather a loss that is merged already."""
        steps = self.state.global_step - self._globalstep_last_logged
        if self.control.should_log and steps > 0:
            loss = tr_loss.item()
            tr_loss -= tr_loss
            self._tallies, self._counted_loss = defaultdict(Tally), 0.0
            self._total_loss_scalar += loss
            self._globalstep_last_logged = self.state.global_step
            logs = {"loss": loss / steps}
            if grad_norm is not None:
                logs["grad_norm"] = float(grad_norm)
            logs["learning_rate"] = self._get_learning_rate() if learning_rate is None else learning_rate
            self.log(logs, start_time)
        super()._maybe_log_save_evaluate(
            tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time, learning_rate
        )

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        self._tallies, self._counted_loss, self._is_counted = defaultdict(Tally), 0.0, True
        return super()._init_training_state(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Scaling a worker's loss does not change its signs, so the tokens of all matter only to a log."""
        with overriding(self.args, average_tokens_across_devices=False):
            batches, items = super().get_batch_samples(*args, **kwargs)
        if not isinstance(items, Tensor):
            return batches, items
        if batches and self.args.average_tokens_across_devices:
            self._weight = items.sum()
        return batches, items.clamp(min=1)  # with no labelled token the loss is 0, and not 0 / 0

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._is_counted = False
        with overriding(self.args, average_tokens_across_devices=False):
            return super().training_step(*args, **kwargs)

    def _count_step(self) -> None:
        """Runs on every worker after a step."""
        if not self._is_counted:
            total = self._tr_loss.item()
            self._tallies["loss"].add(str(self.state.global_step), total - self._counted_loss, self._weight)
            self._counted_loss = total
        else:  # a joiner's first step, or no step
            self._tr_loss.fill_(self._counted_loss)
        self._is_counted, self._weight = True, 1

    def store_flos(self) -> None:
        """They are merged with the other counts."""

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        optimizer = unwrap_optimizer(self.optimizer)
        if isinstance(optimizer, ReplicatedOptimizer) and ("loss" in logs or "train_loss" in logs):
            logs.update(vars(optimizer.stats))
            sent, step = self._traffic_when_logged
            steps = self.state.global_step - step
            if "loss" in logs and steps > 0:
                trained = sum(
                    p.numel() for g in optimizer.param_groups for p in g["params"] if p.requires_grad
                )
                logs["bits_per_param_step"] = (
                    8 * (optimizer.stats.bytes_sent - sent) / max(trained, 1) / steps
                )
                self._traffic_when_logged = (optimizer.stats.bytes_sent, self.state.global_step)
        super().log(logs, *args, **kwargs)

    def _begin_counting(self) -> None:
        optimizer = unwrap_optimizer(self.optimizer)
        assert isinstance(optimizer, ReplicatedOptimizer)
        self._traffic_when_logged = (optimizer.stats.bytes_sent, self.state.global_step)

    @contextlib.contextmanager
    def _gathering_nothing(self) -> Iterator[None]:
        """Within it, the accelerator's gathers return this worker's own values."""

        def own(value: Any, *_: Any, **__: Any) -> Any:
            return value

        self.accelerator.gather = self.accelerator.gather_for_metrics = own
        try:
            yield
        finally:
            del self.accelerator.gather, self.accelerator.gather_for_metrics

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self.args.include_num_input_tokens_seen == "no":
            return
        before = self.state.num_input_tokens_seen
        with self._gathering_nothing():
            super()._track_num_input_tokens(inputs)
        self._unmerged_input_tokens += self.state.num_input_tokens_seen - before

    def _merge_metrics(self) -> None:
        """Runs on every worker before a log, an evaluation or a save. All counts travel together."""
        everyones = self._share_counts(self._own_counts())
        self._add_up({name: [theirs[name] for theirs in everyones] for name in everyones[0]})

    def _share_counts(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        if self.group is None and self.args.world_size > 1:
            # A fixed size spares the round trip in which `share` announces lengths. Blank means too long.
            text = json.dumps(own).encode()
            note = bytearray((text if len(text) <= _NOTE_BYTES else b"").ljust(_NOTE_BYTES))
            gathered = self.accelerator.gather(torch.frombuffer(note, dtype=torch.uint8).to(self.args.device))
            notes = [row.numpy().tobytes().strip() for row in gathered.cpu().view(-1, _NOTE_BYTES)]
            if all(notes):
                return list(map(json.loads, notes))
        return resolve_group(self.group).share(_TOPIC, own)

    def _own_counts(self) -> dict[str, Any]:
        return {
            "tallies": {name: tally.own() for name, tally in self._tallies.items()},
            "flos": self.current_flos,
            "input": self._unmerged_input_tokens,
        }

    def _add_up(self, counts: dict[str, list[Any]]) -> None:
        """Takes every worker's `_own_counts`, by name."""
        steps = self.state.global_step - self._globalstep_last_logged
        for name in dict.fromkeys(name for theirs in counts["tallies"] for name in theirs):
            self._tallies[name].merge([theirs[name] for theirs in counts["tallies"] if name in theirs])
        self._counted_loss = self._tr_loss.fill_(self._tallies["loss"].total(steps)).item()
        self.state.total_flos += sum(counts["flos"])
        self.state.num_input_tokens_seen += sum(counts["input"]) - self._unmerged_input_tokens
        self.current_flos = self._unmerged_input_tokens = 0

    def _merged_tokens(self) -> dict[str, int]:
        """The counts that are the same on all members."""
        return {"input": self.state.num_input_tokens_seen - self._unmerged_input_tokens}

    def _count_from(self, tokens: dict[str, int]) -> None:
        """For a joiner, inside its first step: what it has measured so far belongs to other weights."""
        self.state.num_input_tokens_seen, self._unmerged_input_tokens = tokens["input"], 0
        self._tallies, self._counted_loss, self._is_counted = defaultdict(Tally), 0.0, True
        self.current_flos = 0
        self._tr_loss.zero_()
        self._begin_counting()


class TRLMetricsMixin(MetricsMixin):
    """TRL gathers each of its metrics in every forward pass: up to 15 collectives a micro-batch."""

    _unmerged_train_tokens = 0
    _last_batch = (-1, 0)  # the step, and the place in it

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not self.model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        before, weights = self._total_train_tokens, _tokens_behind_metrics(inputs)
        with self._gathering_nothing():
            result = super().compute_loss(model, inputs, *args, **kwargs)
        self._unmerged_train_tokens += self._total_train_tokens - before
        if self.is_in_train:
            step, batch = self._last_batch
            self._last_batch = self.state.global_step, batch + 1 if step == self.state.global_step else 0
            for name, weight in weights.items():
                if values := self._metrics["train"].get(name):
                    self._tallies[name].add("{}.{}".format(*self._last_batch), values[-1], weight)
        return result

    def _own_counts(self) -> dict[str, Any]:
        means = {name: statistics.fmean(values) for name, values in self._metrics["train"].items() if values}
        return {**super()._own_counts(), "train": self._unmerged_train_tokens, "means": means}

    def _add_up(self, counts: dict[str, list[Any]]) -> None:
        super()._add_up(counts)
        self._total_train_tokens += sum(counts["train"]) - self._unmerged_train_tokens
        self._unmerged_train_tokens = 0
        metrics, everyones = self._metrics["train"], counts["means"]
        for name in dict.fromkeys(name for theirs in everyones for name in theirs):
            mean = statistics.fmean(theirs[name] for theirs in everyones if name in theirs)
            if name in self._tallies:
                mean = self._tallies[name].total(1)
            # The length is kept, so that these steps keep their weight if more come before the log.
            length = len(metrics[name]) or 1  # a joiner may have none yet
            metrics[name] = [self._total_train_tokens] if name == "num_tokens" else [mean] * length

    def _merged_tokens(self) -> dict[str, int]:
        return {**super()._merged_tokens(), "train": self._total_train_tokens - self._unmerged_train_tokens}

    def _count_from(self, tokens: dict[str, int]) -> None:
        super()._count_from(tokens)
        self._total_train_tokens, self._unmerged_train_tokens = tokens["train"], 0
        self._metrics["train"].clear()


def _tokens_behind_metrics(inputs: dict[str, Any]) -> dict[str, Tensor]:
    """TRL's other metrics are means over rows, of which all workers have as many."""
    if "completion_mask" in inputs and "labels" not in inputs:  # DPO
        chosen, rejected = (half.sum() for half in inputs["completion_mask"][..., 1:].chunk(2))
        halves = {"logits/chosen": chosen, "logits/rejected": rejected, "mean_token_accuracy": chosen}
        return {"entropy": chosen + rejected, **halves}
    if "shift_labels" not in inputs and "labels" not in inputs:
        return {}
    labels = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][..., 1:]
    return dict.fromkeys(("entropy", "mean_token_accuracy"), labels.ne(-100).sum())
