r"""Fine-tunes three biases in each block of a GPT-NeoX, under ZeRO-3 with AdamFP16.

    python -m thinwire.recipes.finetune_neox --model_name_or_path EleutherAI/pythia-160m \
        --train_file shakespeare.txt --output_dir tuned

It starts a process for each device, unless torchrun has. The same command resumes.
"""

import functools
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from thinwire._utils.console import route_notices, say
from thinwire._utils.hashing import hash_json
from thinwire._utils.processes import exit_status, is_first_on_host
from thinwire._utils.shards import local
from thinwire._utils.weight_files import find_files, read_slices, shapes_in
from thinwire.data import Columns, Corpus, write_tokens
from thinwire.errors import CheckpointError, InputError, NonFiniteError, ThinwireError, first_line
from thinwire.optim import AdamFP16
from thinwire.recipes.neox_options import PATHS, PROGRAM, NeoxOptions, parse
from thinwire.sharding import ShardedGradScaler, accumulating, shard
from thinwire.train import pretrained
from thinwire.train.job import Job
from thinwire.train.launcher import Ending, LaunchOptions, Worker, launch, under_torchrun
from thinwire.train.lm.models import PretrainedModel
from thinwire.train.loop import TrainingLoop
from thinwire.train.run_record import NEOX_MODEL, RunRecord
from thinwire.train.windows import WindowDealer

TRAINED = ("attention.query_key_value.bias", "attention.dense.bias", "mlp.dense_h_to_4h.bias")
RESULTS, RESULTS_VERSION = "results.json", 1
_COUNTS = ("step", "tokens", "skipped_steps")
_OWN = ("per_device_train_batch_size", "gradient_accumulation_steps", "dtype")  # or compared with a reason
_GATHERED = " (they gather the weights together in each pass)"


class NeoxModel(PretrainedModel):
    """Its configuration and tokenizer are checked before any weight is loaded."""

    def __init__(self, options: NeoxOptions) -> None:
        self.source = pretrained.readable(options.model_name_or_path)  # a folder, or a name on the hub
        super().__init__(self.source)
        if (kind := self.config.model_type) != "gpt_neox":
            raise InputError(f"{self.source} is a {kind}, and this recipe is for gpt_neox: see run_clm")
        wanted = options.block_size
        self.block_size = pretrained.fit_length("--block_size", wanted, self.config, default=wanted)

    def read_dtypes(self) -> tuple[torch.dtype, bool]:
        """A dtype that holds every weight exactly, and whether the model was trained in bf16.

        They come from the files, since config.json may say another.
        """
        found: set[torch.dtype] = set()
        for path in find_files(self.source):
            first_rows = [(key, (slice(1),)) for key in shapes_in(path) if key.endswith(".weight")]
            found.update(row.dtype for row in read_slices(path, first_rows))
        if not found or not found <= {torch.float16, torch.bfloat16, torch.float32}:
            raise InputError(f"{self.source} must hold weights in fp16, bf16 or fp32, and no quantized ones")
        # Checkpoints from bf16 often keep some weights in fp32, and some have been converted as a whole.
        return functools.reduce(torch.promote_types, found), torch.bfloat16 in {*found, self.config.dtype}


def prepare(options: NeoxOptions, scratch: Path) -> None:
    """The quick checks come first: the weights may be a download of 40 GB."""
    if is_first_on_host():
        _show_machine()
    files, folder, tokens = NeoxModel(options), options.folder, scratch / "tokens"
    folder.protect(files.source)
    folder.check(RunRecord(PROGRAM.name, {"block_size": files.block_size}, {}))
    if (folder.path / RESULTS).exists() and not (folder.overwrite or folder.checkpoint.exists()):
        raise folder.refusal(f"{folder.path / RESULTS} would be overwritten, and there is no run to resume")
    text, columns = options.train_file, Columns.named_by(options)
    write_tokens(tokens, text, files.block_size, folder.path, columns=columns, tokenizer=files.tokenizer)
    try:
        files.read_dtypes()
    except CheckpointError as error:  # the model is an input here, so the command is refused
        raise InputError(str(error)) from error


def _show_machine() -> None:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    devices = [f"cuda:{i} ({gpu.name}, {gpu.total_memory / 2**30:.0f} GiB)" for i, gpu in enumerate(gpus)]
    say(f"devices: {', '.join([*devices, f'cpu ({os.cpu_count()} cores)'])}")
    say(f"backends: {', '.join(filter(dist.is_backend_available, ('nccl', 'gloo')))}")


class NeoxJob(Job):
    """No worker ever holds the whole network. `model` is its trained biases, so checkpoints are small."""

    steps_flag = "--max_steps or --num_train_epochs"
    saves_first_state = True  # which finds a bad folder early
    counts_bytes = False  # they are FSDP's
    exports_when_stopped = False  # the model may be 40 GB
    optimizer: AdamFP16
    scaler: ShardedGradScaler

    def __init__(self, options: NeoxOptions, worker: Worker) -> None:
        super().__init__(worker)
        self._options, self._files = options, NeoxModel(options)
        self.folder, block_size = options.folder, self._files.block_size
        self.eval_every, self.save_every = options.eval_steps, options.save_steps
        self.log_every, self.exporters = options.logging_steps, self.group.size
        self._windows_a_step = options.per_device_train_batch_size * options.gradient_accumulation_steps
        self.tokens_a_step = self._windows_a_step * block_size
        self._corpus = Corpus(worker.scratch / "tokens", block_size, wide=True)
        self._held_out: list[dict[str, Any]] = []
        common = {**options.recorded, "overwrite_output_dir": options.overwrite_output_dir}
        flags = {f"--{name}": value for name, value in common.items() if name not in (*PATHS, *_OWN)}
        flags["--offload"] = options.offload
        flags[f"--gradient_accumulation_steps{_GATHERED}"] = options.gradient_accumulation_steps
        self.require_agreement({**flags, "the text": self._corpus.fingerprint})
        self._batch_sizes = self.group.share("the batches", options.per_device_train_batch_size)
        self._dealer = WindowDealer(self, options.seed, self._windows_a_step)
        self._tokens_of_all = self._dealer.total * block_size

        self._stored_dtype, is_from_bf16 = self._files.read_dtypes()
        self._dtype = options.compute_dtype(is_from_bf16=is_from_bf16)
        self.require_agreement({f"--dtype{_GATHERED}": str(self._dtype).removeprefix("torch.")})
        self._network = self._load_sharded()
        trained = {
            name.replace(".", "-"): p for name, p in self._network.named_parameters() if p.requires_grad
        }
        self.model = nn.ParameterDict(trained)
        self.optimizer = AdamFP16(
            self.model.parameters(),
            options.learning_rate,
            weight_decay=options.weight_decay,
            clip_norm=options.max_grad_norm or None,
        )
        # Sharded gradients have the weights' dtype, so fp16 weights need a scale under any arithmetic.
        needs_scale = torch.float16 in (self._dtype, self._stored_dtype)
        self.scaler = ShardedGradScaler(self.device.type, enabled=needs_scale)
        torch.manual_seed(options.seed + self.group.rank)
        fingerprints = {"model": _fingerprint(self._network), "data": self._corpus.fingerprint}
        self.record = RunRecord(PROGRAM.name, {**options.recorded, "block_size": block_size}, fingerprints)

    def _load_sharded(self) -> nn.Module:
        """Shards keep the checkpoint's dtype, so frozen weights are exported bit for bit."""
        network, weights = self._files.build_to_shard(self._stored_dtype)
        for name, param in network.named_parameters():
            param.requires_grad_(name.endswith(TRAINED))
        return shard(
            network,
            compute_dtype=self._dtype,
            checkpoint_activations=self._options.activation_checkpointing,
            offload=self._options.offload,
            pretrained=weights,
        )

    def start(self) -> None:
        # Epochs are counted in tokens, so that they keep their meaning on a resume with other workers.
        left = max(0.0, self._options.num_train_epochs * self._corpus.size - self.totals.tokens)
        self.steps = self._options.max_steps or self.totals.step + math.ceil(left / self._tokens_of_all)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "held_out": self._held_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        totals = state.get("totals") or {name: state[name] for name in _COUNTS}  # as version 1 has them
        super().load_state_dict({**state, "totals": totals})
        self.start()
        self._held_out = state["held_out"]
        for name in ("lr", "weight_decay", "clip_norm"):  # the command's win over the checkpoint's
            self.optimizer.param_groups[0][name] = self.optimizer.defaults[name]

    def backward(self) -> float:
        options, windows = self._options, self._dealer.draw(self._corpus, self._windows_a_step)
        batches = windows.to(self.device).split(options.per_device_train_batch_size)
        total = torch.zeros((), device=self.device)
        self._network.train()
        for number, batch in enumerate(batches, 1):
            with accumulating(self._network, number < len(batches)):
                loss = self._token_losses(batch).mean() / len(batches)
                self.scaler.scale(loss * self._dealer.weight).backward()
            total += loss.detach()
        return total.item()

    def update(self) -> None:
        self.scaler.step(self.optimizer)  # which divides the scale out and clips, in fp32
        self.scaler.update()
        self.optimizer.zero_grad()

    def evaluate(self, *, briefly: bool) -> float:
        options, sizes, step = self._options, self._batch_sizes, self.totals.step
        windows = self._corpus.held_out_windows()[: 1 if briefly else options.max_eval_samples]
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        self._network.eval()
        turns = [rank for turn in range(max(sizes)) for rank, size in enumerate(sizes) if turn < size]
        is_own = torch.tensor(turns) == self.group.rank
        for batch in windows.to(self.device).split(len(turns)):
            if len(own := batch[is_own[: len(batch)]]):
                total += self._token_losses(own).sum(dtype=torch.float64)
            else:
                self._token_losses(batch[:1])  # the others still need this worker's shards
        dist.all_reduce(total)
        loss = total.item() / windows[:, 1:].numel()
        if not math.isfinite(loss):
            advice = "use --dtype bfloat16 or float32" if self._dtype == torch.float16 else "check the model"
            advice += ", or lower --learning_rate" if step else ""
            raise NonFiniteError(f"the held-out loss is {loss} at step {step}: {advice}")
        is_due = not briefly and (step % self.eval_every == 0 or step == self.steps)
        if is_due and all(entry["step"] != step for entry in self._held_out):  # a resume evaluates again
            self._held_out.append({"step": step, "loss": loss})
        return loss

    def _token_losses(self, windows: Tensor) -> Tensor:
        """In fp32, for each token of the windows but the first."""
        logits = self._files.logits(self._network, windows[:, :-1]).flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, windows[:, 1:].flatten(), reduction="none")

    def after_save(self) -> None:
        counts = {name: getattr(self.totals, name) for name in _COUNTS}
        results = {"version": RESULTS_VERSION, **counts, "held_out": self._held_out}
        self._options.folder.write_json(RESULTS, results)

    def export(self, folder: Path) -> None:
        self._files.export(self._network, folder / NEOX_MODEL)

    def describe(self) -> list[str]:
        trained, whole = (sum(p.numel() for p in part.parameters()) for part in (self.model, self._network))
        stored, used = (str(dtype).removeprefix("torch.") for dtype in (self._stored_dtype, self._dtype))
        return [
            f"workers: {self.group.size} on {self.device.type}, over {dist.get_backend()}",
            f"model: {trained:,} of {whole:,} parameters train, held in {stored} and used in {used}",
            f"text: {self._corpus.size:,} tokens, {self._tokens_of_all:,} a step",
        ]

    def describe_step(self, row: dict[str, Any], seconds: float) -> str:
        parts = [f"epoch {row['tokens'] / self._corpus.size:.2f}", f"loss {row['loss']:.4f}"]
        parts.append(f"{self._tokens_of_all / seconds:,.0f} tokens/s")
        if self.scaler.is_enabled():
            parts.append(f"scale {self.scaler.get_scale():g}")
        if row["skipped_steps"]:
            parts.append(f"skipped {row['skipped_steps']}")
        if self.device.type == "cuda":
            parts.append(f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        return "  ".join([*parts, f"{tqdm.format_interval((self.steps - row['step']) * seconds)} left"])


def _fingerprint(network: nn.Module) -> Any:
    """Tells one checkpoint from another. Sums of integers are the same however the weights are sharded."""
    sums = torch.stack([_sum_of_bits(local(param).detach()) for param in network.parameters()])
    dist.all_reduce(sums)
    return hash_json(sums.tolist())


def _sum_of_bits(part: Tensor) -> Tensor:
    words = part.flatten().view(torch.int32 if part.dtype == torch.float32 else torch.int16)
    return torch.stack([piece.sum() for piece in words.split(2**22)]).sum()  # a sum first widens its input


def main(argv: Sequence[str]) -> int:
    """Returns the exit status."""
    route_notices(show=is_first_on_host())
    return exit_status(lambda: _launch(parse(argv), argv))


def _launch(options: NeoxOptions, argv: Sequence[str]) -> int:
    def work(worker: Worker) -> Ending:
        try:
            return TrainingLoop(NeoxJob(options, worker)).run()
        except torch.OutOfMemoryError as error:
            raise ThinwireError(
                "out of memory: add --activation_checkpointing or --offload, lower "
                f"--per_device_train_batch_size, or use more devices. {first_line(error)}"
            ) from error

    device, backend, count = (
        ("cuda", "nccl", torch.cuda.device_count()) if options.uses_cuda else ("cpu", "gloo", 1)
    )
    workers = LaunchOptions(
        workers=options.workers or (None if under_torchrun() else count),
        device=device,
        backend=None if options.offload else backend,  # NCCL alone cannot send offloaded shards
        timeout=options.ddp_timeout,
        shards_itself=True,
    )
    command = ["-m", "thinwire.recipes.finetune_neox", *argv]
    return launch(workers, command, work, functools.partial(prepare, options))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
