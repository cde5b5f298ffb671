"""One training run of tasks.py, and the file that keeps finished ones so that the script resumes."""

import json
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import thinwire
from harness.race_task import rate_share
from harness.task_suite import Task
from thinwire._utils.hashing import hash_tensors
from thinwire.optim.plain.muon import LocalMuon

ADAMW, MUON, STREAMING, VOTE = "AdamW, DDP", "Muon, DDP", "StreamingMuon", "Muon vote"
BETAS = (0.9, 0.95)  # of the two under DDP. thinwire's own have their defaults


class Trial(NamedTuple):
    task: str
    steps: int
    batch: int
    method: str
    lr: float
    bits: float | None = None
    is_scheduled: bool = True


def make_optimizer(
    trial: Trial, model: nn.Module, store: dist.Store, rank: int, workers: int
) -> torch.optim.Optimizer:
    if trial.method == ADAMW:
        return torch.optim.AdamW(model.parameters(), trial.lr, BETAS, weight_decay=0, fused=True)
    if trial.method == MUON:
        return LocalMuon(model, trial.lr, BETAS)
    group = dist.ProcessGroupGloo(store, rank, workers, timedelta(minutes=5))
    if trial.method == VOTE:
        return thinwire.Muon(model, trial.lr, group=group)
    return thinwire.StreamingMuon(model, trial.lr, bits=trial.bits, group=group)


def train(trial: Trial, task: Task, device: str) -> dict[str, float]:
    """Workers are threads. Under DDP one has the whole batch, which is the same mathematics."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    workers, store, models = 1 if trial.method in (ADAMW, MUON) else task.workers, dist.HashStore(), []
    for _ in range(workers):
        torch.manual_seed(0)
        models.append(task.make_model().to(device).train())
    ranks, generator = range(workers), torch.Generator().manual_seed(0)
    with ThreadPoolExecutor(workers) as threads:
        optimizers = list(threads.map(lambda r: make_optimizer(trial, models[r], store, r, workers), ranks))
        for step in range(trial.steps):
            shares = (part.chunk(workers) for part in task.whole_batch(generator, device))
            for model, optimizer, *batch in zip(models, optimizers, *shares, strict=True):
                optimizer.zero_grad()
                task.loss(model, *batch).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
                for group in optimizer.param_groups if trial.is_scheduled else ():
                    group["lr"] = trial.lr * rate_share(step, trial.steps)
            must_meet = step == 0 or trial.method == VOTE  # else turns are quicker than fighting for the GIL
            list((threads.map if must_meet else map)(lambda optimizer: optimizer.step(), optimizers))
        if trial.method == STREAMING:
            list(threads.map(lambda optimizer: optimizer.sync(), optimizers))
    if len({hash_tensors([param.cpu() for param in model.parameters()]) for model in models}) > 1:
        raise RuntimeError(f"the replicas differ after {trial}")
    trained = sum(param.numel() for param in models[0].parameters() if param.requires_grad)
    sent = max(optimizer.stats.bytes_sent for optimizer in optimizers) if workers > 1 else 0
    score = task.score(models[0].eval(), device)
    if math.isnan(score["loss"]):
        score["loss"] = math.inf  # so that a search leaves this rate
    return {**score, "parameters": trained, "bits": 8 * sent / trained / trial.steps}


class Trials:
    """With `only_stored`, a trial that is not in the file has a loss of NaN."""

    def __init__(self, tasks: dict[str, Task], log: Path, device: str, *, only_stored: bool) -> None:
        self._tasks, self._log, self._device, self._only_stored = tasks, log, device, only_stored
        log.parent.mkdir(parents=True, exist_ok=True)
        records = map(json.loads, log.read_text().splitlines() if log.exists() else [])
        self.results = {Trial(*trial): result for trial, result in records}

    def __call__(self, trial: Trial) -> dict[str, float]:
        if trial not in self.results and not self._only_stored:
            began = time.process_time()
            self.results[trial] = result = train(trial, self._tasks[trial.task], self._device)
            print(*trial, *(f"{x:.4g}" for x in result.values()), end=" ")
            print(f"in {time.process_time() - began:.0f} core-seconds", flush=True)
            with self._log.open("a") as log:
                print(json.dumps([trial, result]), file=log)
        return self.results.get(trial, {"loss": math.nan})
