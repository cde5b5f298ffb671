"""One worker's language model and optimizer, with a vote, streaming, local SGD or DDP."""

import contextlib
import functools
import gc
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from thinwire._utils.console import quantity
from thinwire._utils.hashing import hash_json, hash_tensors
from thinwire._utils.shards import REPLICA, SHARD, local
from thinwire.comm import FixedGroup, require_equal
from thinwire.errors import warn
from thinwire.optim import Stats
from thinwire.optim.methods import METHODS
from thinwire.sharding import ShardedGradScaler, accumulating, clip_grad_norm_, shard
from thinwire.train.balance import AccumulationBalancer
from thinwire.train.budget import Budget, measure_budget
from thinwire.train.flags import flag
from thinwire.train.job import Job
from thinwire.train.launcher import Worker
from thinwire.train.lm.agreement import common_options, common_precision, common_to_shards
from thinwire.train.lm.choice import ALONE, AUTO, VOTE, choose_by_budget
from thinwire.train.lm.inputs import fine_tuning_defaults, open_corpus, record_of
from thinwire.train.lm.models import PretrainedModel, model_source
from thinwire.train.lm.optimizers import build_optimizer, set_hyperparameters
from thinwire.train.lm.options import DTYPES, TrainOptions, run_folder, weight_dtype
from thinwire.train.lm.validation import first_workers_tokens, held_out_loss
from thinwire.train.metric_names import BITS, EPOCH, GRAD_NORM, PASSES, bits_per_param_step
from thinwire.train.windows import WindowDealer


class LanguageModelJob(Job):
    """With --shard, it is ZeRO-3 inside a replica, and the method runs between replicas.

    The options that are left open get their values as the run starts, resumes or joins.
    """

    steps_flag = "--steps"
    scaler: torch.amp.GradScaler
    _forward: nn.Module  # the model, or DDP around it
    _dealer: WindowDealer
    _balancer: AccumulationBalancer | None = None
    # With --own-data, the tokens that the run began with. A mean over all members' would move with each join.
    _held_out: Tensor | None = None
    _scaled_norm: tuple[Tensor, float] | None = None  # of the last clipped gradient, and its loss scale

    def __init__(self, options: TrainOptions, worker: Worker) -> None:
        super().__init__(worker)
        self._source, self._mesh = model_source(vars(options)), worker.mesh
        if "context" in options.left_open:
            context = min(options.context, self._source.positions or options.context)
            options = replace(options, context=context)
        self._options, self._corpus = options, open_corpus(options, worker.scratch)
        self.folder = run_folder(options.out, options.model)
        self.record = record_of(options, self._corpus)
        self.eval_every, self.save_every = options.eval_every, options.save_every
        self._unsettled, self.report_to = options.left_open, options.report_to
        self._adopt(options)
        self.require_agreement(common_options(options, self.record.fingerprints["data"]))
        require_equal(worker.replica, "the options", common_to_shards(options))

        if options.optimizer == AUTO:
            self._choose_optimizer()
        self.require_agreement(common_precision(self._options))
        if options.optimizer != AUTO:
            self._build_model(options.optimizer)
        options, method = self._options, self._options.method
        self.local_steps = options.sync_interval if method.sync == "rounds" and options.bits is None else 0
        self._parameters = sum(param.numel() for param in self.model.parameters())  # of all shards
        torch.manual_seed(hash_json([options.seed, self.group.rank]))  # each worker's own dropout
        voters: Any = self.group if options.is_elastic else None  # None is the default process group
        if self._mesh is not None:
            voters = voters or self._mesh.get_group(REPLICA)
            self.exporters = self.group.size if method.uses_ddp else options.shard
        elif method.uses_ddp:  # a batch may not reach all parts of a pretrained model
            self._forward = DistributedDataParallel(self.model, find_unused_parameters=bool(options.model))
        self.optimizer = build_optimizer(options, self.model, voters)
        scaler_class = torch.amp.GradScaler if self._mesh is None else ShardedGradScaler
        self.scaler = scaler_class(self.device.type, enabled=options.arithmetic == "fp16")
        self._counts_samples = getattr(self.optimizer, "counts_samples", False)

    def _build_model(self, optimizer: str) -> None:
        options, dtype = self._options, weight_dtype(optimizer, self._options.dtype)
        torch.manual_seed(options.seed)
        if self._mesh is None:
            self.model = self._forward = self._source.build(dtype).to(self.device)
            self._autocasts = dtype != DTYPES[options.arithmetic]
            return
        model, weights = self._source.build_to_shard(dtype)
        # A voting replica never meets the others in FSDP's collectives, and so can outlive them.
        mesh = self._mesh if METHODS[optimizer].uses_ddp else self._mesh[SHARD]
        # Not autocast, which would keep a copy of each gathered weight for backward.
        compute_dtype = None if options.arithmetic == "fp32" else DTYPES[options.arithmetic]
        self.model = self._forward = shard(
            model, mesh, stage=3, compute_dtype=compute_dtype, offload=options.offload, pretrained=weights
        )
        self._autocasts = False

    def _choose_optimizer(self) -> None:
        """In a fixed group. It builds the model, and leaves all as if the optimizer had been named."""
        options = self._options
        is_alone = self.group.size == options.shard
        self._build_model(built_for := ALONE.optimizer if is_alone else VOTE)
        choice = ALONE if is_alone else choose_by_budget(self._measure_budget())
        self._adopt(options.with_choice(choice))
        if weight_dtype(choice.optimizer, options.dtype) != weight_dtype(built_for, options.dtype):
            del self.model, self._forward
            gc.collect()  # the device may have no room for both, and hooks tie a model into cycles
            self._build_model(choice.optimizer)

    def _measure_budget(self) -> Budget:
        options = replace(self._options, **self._defaults(hidden_norm=1.0))  # which only the rate depends on
        batch = torch.zeros(options.batch_size, options.context + 1, dtype=torch.long)
        model = self.model.eval()  # so that it draws no random numbers, and keeps its buffers

        def compute() -> None:
            (loss := self._loss(model, batch)).backward()
            model.zero_grad()
            loss.item()

        replicas = self.group if self._mesh is None else FixedGroup(self._mesh.get_group(REPLICA))
        parameters = sum(param.numel() for param in model.parameters()) // options.shard
        return measure_budget(self.group, replicas, parameters, compute, options.accumulation)

    @property
    def learning_rate(self) -> float:
        # A worker that was dropped after the last step takes one more, to learn how the run ended.
        return self._options.learning_rate(min(self.totals.step, self.steps - 1))

    @torch.no_grad()
    def start(self) -> None:
        if isinstance(source := self._source, PretrainedModel):
            tokens = self._corpus.training_windows(0, 0, 0, 2)[:, :-1].to(self.device)
            states = source.last_hidden_states(self.model.eval(), tokens).float()
            norm = max(states.shape[-1], states.abs().sum(-1).nan_to_num(0, 0).mean().item())
            own = {"batch_size": self._options.batch_size} | self._defaults(hidden_norm=norm)
            self._settle(self.group.share("the defaults", own)[0])

    def _defaults(self, *, hidden_norm: float) -> dict[str, Any]:
        return fine_tuning_defaults(
            self._options,
            positions=self._source.positions,
            tokens=self._corpus.size,
            workers=max(self.group.size, self._options.min_workers or 1),
            hidden_norm=hidden_norm,
        )

    def before_first_step(self) -> None:
        options, count = self._options, self._options.batch_size * self._options.accumulation
        self._dealer = WindowDealer(self, options.seed, count, counts_samples=self._counts_samples)
        if options.balance:
            self._balancer = AccumulationBalancer(
                options.accumulation, group=self.group, shards=options.shard
            )
            if options.accumulation == 1:
                warn(
                    "--balance cannot relieve a worker with --accumulation 1: raise that, and lower the batch"
                )
        if options.own_data and self.group.is_member:
            own = self._corpus.held_out if self._held_out is None else self._held_out
            self._held_out = first_workers_tokens(self.group, own)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({} if self._held_out is None else {"validation": self._held_out})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._held_out = state.get("validation")
        self._settle(state["record"]["options"])

    def _settle(self, values: dict[str, Any]) -> None:
        """Gives the options that are left open their values. A worker that joins again keeps its batch."""
        self._adopt(replace(self._options, **{name: values[name] for name in self._unsettled}))
        self._unsettled = tuple(name for name in self._unsettled if name != "batch_size")

    def _adopt(self, options: TrainOptions) -> None:
        if options.context != self._options.context:
            self._corpus = open_corpus(options, self.worker.scratch)
        self._options, self.steps, self.record.options = options, options.steps, options.recorded
        self._set_passes(options.accumulation)

    def _set_passes(self, passes: int) -> int:
        """Returns the step's windows."""
        self.samples_a_step = samples = self._options.batch_size * passes
        self.tokens_a_step = samples * self._options.context
        return samples

    def backward(self) -> float:
        options = self._options
        count = self._set_passes(self._balancer.count if self._balancer else options.accumulation)
        windows = self._dealer.draw(self._corpus, count)
        weight = self._dealer.weight if options.method.uses_ddp else 1.0
        if not self.model.training:
            self.model.train()
        self.optimizer.zero_grad()
        set_hyperparameters(self.optimizer, options)
        batches, total = windows.split(options.batch_size), torch.zeros((), device=self.device)
        for batch in batches:
            with self._backward_pass(is_last=batch is batches[-1]):
                loss = self._loss(self._forward, batch) / len(batches)
                self.scaler.scale(loss * weight).backward()
            total += loss.detach()
        if options.clip:
            # The gradients stay scaled, since fp16 could not hold them otherwise. So is the limit.
            scale = self.scaler.get_scale()
            self._scaled_norm = self._clip(options.clip * scale), scale
        return total.item()

    def update(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate
        if balancer := self._balancer:
            balancer.batch_size = self._options.batch_size
            balancer.before_step()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if balancer:
            balancer.after_step()

    def traffic_since(self, before: Stats) -> tuple[int, float | None]:
        if not self._options.method.uses_ddp:
            return super().traffic_since(before)
        replicas, whole = self.group.size // self._options.shard, self.model.parameters()
        ring_all_reduce = 2 * (replicas - 1) / replicas
        return round(ring_all_reduce * sum(param.numel() * param.element_size() for param in whole)), None

    def evaluate(self, *, briefly: bool) -> float:
        """NaN on a worker that is not a member."""
        options, speed = self._options, None
        if not self.group.is_member:
            return math.nan
        if self._held_out is not None:
            self._corpus.held_out = self._held_out
        if not briefly and (self._counts_samples or options.balance):
            speed = (self.samples_a_step if options.balance else self.speed) or 0.0
        windows = self._corpus.held_out_windows(1 if briefly else options.eval_tokens)
        loss_of = functools.partial(self._loss, self.model.eval())
        return held_out_loss(self.worker, windows, options.batch_size, loss_of, speed)

    def export(self, folder: Path) -> None:
        self._source.export(self.model, folder)

    def tracked_figures(self) -> dict[str, Any]:
        figures = {EPOCH: self.totals.tokens / self._corpus.training_size}
        if self._scaled_norm is not None:
            figures[GRAD_NORM] = self._scaled_norm[0].item() / self._scaled_norm[1]
        if self._balancer is not None:
            figures[PASSES] = self.tokens_a_step // (self._options.batch_size * self._options.context)
        return figures

    def summary(self) -> tuple[dict[str, Any], list[str]]:
        options, totals = self._options, self.totals
        bits = bits_per_param_step(totals.bytes_sent, self._parameters, totals.step)
        hashes = self.group.share("the summary", hash_tensors(map(local, self.model.parameters())))
        are_identical = all(own == hashes[rank % options.shard] for rank, own in enumerate(hashes))
        entries = {
            **{name: getattr(options, name) for name in ("shard", "optimizer", "dtype")},
            "parameters": self._parameters,
            BITS: bits,
            "kernel": getattr(self.optimizer, "kernel", None),
            "replicas_identical": are_identical,
        }
        verdict = "identical" if are_identical else "DIFFERENT"
        return entries, [f"{bits:.2f} bits a parameter a step; replicas are {verdict}"]

    def describe(self) -> list[str]:
        options, size = self._options, self.group.size
        replicas = f"replicas: {size // options.shard} of {options.shard} shards, " * (options.shard > 1)
        kernel = getattr(self.optimizer, "kernel", None) or "none"
        setting = f"kernel: {kernel}" if options.bits is None else f"bits: {options.bits}"
        lines = [
            f"{self._parameters:,} parameters, {self._corpus.size:,} tokens, workers: {size}, {replicas}"
            f"optimizer: {options.optimizer}, {setting}"
        ]
        if options.reason:
            lines.append(f"chose --optimizer {options.optimizer}: {options.reason}")
        if self.group.is_member and options.left_open:
            chosen = " ".join(f"{flag(name)} {getattr(options, name):g}" for name in options.left_open)
            lines.append(f"{'as before' if self.totals.step else 'for this model and text'}: {chosen}")
        return lines

    def describe_step(self, row: dict[str, Any], seconds: float) -> str:
        speed, sent = tqdm.format_sizeof(row["tokens_per_second"]), quantity(row["bytes_sent"], "B")
        waited = "" if row["seconds_waited"] is None else f"  waited {row['seconds_waited']:.1f}s"
        return f"loss {row['loss']:.3f}  {speed} tokens/s  sent {sent}{waited}  members {row['members']}"

    def _loss(self, model: nn.Module, windows: Tensor) -> Tensor:
        options, windows = self._options, windows.to(self.device)
        with torch.autocast(self.device.type, DTYPES[options.arithmetic], enabled=self._autocasts):
            logits = self._source.logits(model, windows[:, :-1])
        return cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())

    def _backward_pass(self, *, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """Only the last of a step communicates."""
        if is_last:
            optimizer: Any = self.optimizer  # only a voting method accepts --overlap
            return optimizer.overlap() if self._options.overlap else contextlib.nullcontext()
        if self._mesh is not None:
            return accumulating(self.model)
        return getattr(self._forward, "no_sync", contextlib.nullcontext)()

    def _clip(self, limit: float) -> Tensor:
        """Returns the norm before clipping."""
        if self._mesh is not None:
            return clip_grad_norm_(self.model.parameters(), limit)
        params = [p for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        norms = torch._foreach_norm([param.grad for param in params], 2, dtype=torch.float32)
        norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
        # torch would multiply every gradient even by 1. The host waits for the loss next in any case.
        if not norm.item() <= limit:
            nn.utils.clip_grads_with_norm_(params, limit, norm)
        return norm
