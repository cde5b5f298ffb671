"""One worker's part of the fine-tune."""

import math
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from thinwire._utils.console import say
from thinwire._utils.processes import is_first_on_host
from thinwire.checkpoint import export
from thinwire.comm import require_equal, resolve_group
from thinwire.data import Corpus
from thinwire.errors import NonFiniteError, warn
from thinwire.optim import AdamFP16
from thinwire.recipes.neox.inputs import Inputs
from thinwire.recipes.neox.model import fingerprint, load_sharded, token_losses, trained_part
from thinwire.recipes.neox.options import Options
from thinwire.recipes.neox.output import Output, Record
from thinwire.sharding import ShardedGradScaler, accumulating

_MAY_DIFFER_BETWEEN_HOSTS = ("model_name_or_path", "train_file", "output_dir", "workers")
_SETTING_OF_FLAG = {"learning_rate": "lr", "weight_decay": "weight_decay", "max_grad_norm": "clip_norm"}


class Training:
    """Every worker of the default process group builds one, which loads its shards."""

    def __init__(self, options: Options, inputs: Inputs, device: torch.device) -> None:
        self.options, self.inputs, self.device = options, inputs, device
        self.rank, self.workers = dist.get_rank(), dist.get_world_size()
        self.output, self.corpus = Output(options), Corpus(inputs.tokens, inputs.block_size, wide=True)
        flags = {f"--{name}": v for name, v in vars(options).items() if name not in _MAY_DIFFER_BETWEEN_HOSTS}
        require_equal(resolve_group(None), "the fine-tune", {**flags, "the text": self.corpus.fingerprint})

        self.dtype = options.compute_dtype(is_from_bf16=inputs.is_from_bf16)
        self.model = load_sharded(inputs, self.dtype, checkpoint_activations=options.activation_checkpointing)
        self.biases = trained_part(self.model)
        self.optimizer = AdamFP16(
            self.biases.parameters(),
            options.learning_rate,
            weight_decay=options.weight_decay,
            clip_norm=options.max_grad_norm or None,
        )
        # Sharded gradients have the weights' dtype, so fp16 weights need a scale under any arithmetic.
        self.scaler = ShardedGradScaler(
            device.type, enabled=torch.float16 in (self.dtype, inputs.stored_dtype)
        )
        torch.manual_seed(options.seed + self.rank)
        identity = {"model": fingerprint(self.model), "text": self.corpus.fingerprint}
        self.record = self._resume({**identity, "--block_size": inputs.block_size})

        self.windows_a_step = options.per_device_train_batch_size * options.gradient_accumulation_steps
        self.tokens_a_step = self.workers * self.windows_a_step * inputs.block_size
        # Counted in tokens, so that an epoch keeps its meaning when a run resumes with other workers.
        tokens_left = max(0.0, options.num_train_epochs * self.corpus.size - self.record.tokens)
        self.last_step = options.max_steps or self.record.step + math.ceil(tokens_left / self.tokens_a_step)

    def run(self, wants_to_stop: Callable[[], bool]) -> bool:
        """Returns True once the model is exported, or False if any worker wanted to stop before the end."""
        options, record = self.options, self.record
        self._introduce()
        if not record.held_out:
            self._evaluate()
            self._save()  # replaces an overwritten run's checkpoint, and finds a bad folder before any work
        elif record.step >= self.last_step:
            warn(f"the run in {self.output.path} has taken all its steps, so its model is only written again")
        losses, seconds, first_step = [], 0.0, record.step + 1
        while record.step < self.last_step:
            began = time.perf_counter()
            loss, stops = self._add_up(self._step() / self.workers, wants_to_stop())
            losses.append(loss)
            seconds += time.perf_counter() - began
            is_last = record.step == self.last_step
            if record.step % options.logging_steps == 0 or record.step == first_step or is_last:
                self._show_progress(sum(losses) / len(losses), seconds / len(losses))
                losses, seconds = [], 0.0
            if record.step % options.eval_steps == 0 or is_last:
                self._evaluate()
            if record.step % options.save_steps == 0 or is_last or stops:
                self._save()
            if stops and not is_last:
                self._say(f"stopped after step {record.step}: the same command resumes")
                return False
        export(self.output.model, self.model, tokenizer=self.inputs.tokenizer)
        self._say(f"wrote {self.output.model}")
        return True

    def _resume(self, identity: dict[str, object]) -> Record:
        record = self.output.resume(self.biases, self.optimizer, identity)
        if record is None:
            return Record(identity)
        self._say(f"resuming from step {record.step} in {self.output.checkpoint}")
        if record.scaler:
            self.scaler.load_state_dict(record.scaler)
        [group] = self.optimizer.param_groups
        for flag, name in _SETTING_OF_FLAG.items():
            if group[name] != (wanted := self.optimizer.defaults[name]):
                warn(f"--{flag} changes from the checkpoint's {group[name] or 0} to {wanted or 0}")
                group[name] = wanted
        return record

    def _step(self) -> Tensor:
        """Returns this worker's mean loss."""
        record, applied = self.record, self.optimizer.steps
        windows = self.corpus.training_windows(self.options.seed, record.step, self.rank, self.windows_a_step)
        batches = windows.to(self.device).split(self.options.per_device_train_batch_size)
        total = torch.zeros((), device=self.device)
        self.model.train()
        for number, batch in enumerate(batches, 1):
            with accumulating(self.model, number < len(batches)):
                loss = token_losses(self.model, batch).mean() / len(batches)
                self.scaler.scale(loss).backward()
            total += loss.detach()
        self.scaler.step(self.optimizer)  # which divides the scale out and clips, in fp32
        self.scaler.update()
        self.optimizer.zero_grad()
        record.step += 1
        record.tokens += self.tokens_a_step
        record.skipped_steps += self.optimizer.steps == applied
        return total

    @torch.no_grad()
    def _evaluate(self) -> None:
        windows = self.corpus.held_out_windows(0, 1)[: self.options.max_eval_samples].to(self.device)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        self.model.eval()
        for batch in windows.split(self.workers * self.options.per_device_train_batch_size):
            if len(own := batch[self.rank :: self.workers]):
                total += token_losses(self.model, own).sum(dtype=torch.float64)
            else:
                token_losses(self.model, batch[:1])  # the others still need this worker's shards
        loss = self._add_up(total)[0] / windows[:, 1:].numel()
        if not math.isfinite(loss):
            advice = "use --dtype bfloat16 or float32" if self.dtype == torch.float16 else "check the model"
            advice += ", or lower --learning_rate" if self.record.step else ""
            raise NonFiniteError(f"the held-out loss is {loss} at step {self.record.step}: {advice}")
        self.record.held_out.append({"step": self.record.step, "loss": loss})
        self._say(f"step {self.record.step}/{self.last_step}  held-out loss {loss:.4f}")

    def _add_up(self, *numbers: Tensor | bool) -> list[float]:
        message = torch.tensor(list(map(float, numbers)), dtype=torch.float64, device=self.device)
        dist.all_reduce(message)
        return message.tolist()

    def _save(self) -> None:
        self.record.scaler = self.scaler.state_dict()
        self.output.save(self.biases, self.optimizer, self.record)

    def _introduce(self) -> None:
        trained, whole = (sum(p.numel() for p in part.parameters()) for part in (self.biases, self.model))
        stored, used = (str(dtype).removeprefix("torch.") for dtype in (self.inputs.stored_dtype, self.dtype))
        self._say(f"workers: {self.workers} on {self.device.type}, over {dist.get_backend()}")
        self._say(f"model: {trained:,} of {whole:,} parameters train, held in {stored} and used in {used}")
        self._say(f"text: {self.corpus.size:,} tokens, {self.tokens_a_step:,} a step")

    def _show_progress(self, loss: float, seconds_a_step: float) -> None:
        record = self.record
        parts = [
            f"step {record.step}/{self.last_step}",
            f"epoch {record.tokens / self.corpus.size:.2f}",
            f"loss {loss:.4f}",
            f"{self.tokens_a_step / seconds_a_step:,.0f} tokens/s",
        ]
        if self.scaler.is_enabled():
            parts.append(f"scale {self.scaler.get_scale():g}")
        if record.skipped_steps:
            parts.append(f"skipped {record.skipped_steps}")
        if self.device.type == "cuda":
            parts.append(f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        parts.append(f"{tqdm.format_interval((self.last_step - record.step) * seconds_a_step)} left")
        self._say("  ".join(parts))

    @staticmethod
    def _say(text: str) -> None:
        if is_first_on_host():
            say(text)
