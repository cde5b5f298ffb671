"""The training that soak.py and unequal.py run: a byte-level GPT whose rate follows the tokens so far."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import thinwire
from harness.host_workers import Log, elastic_group, fingerprint, member_hosts
from thinwire.train.gpt import ByteGPT

CONTEXT, BATCH_SIZE, PEAK_RATE, WARMUP = 48, 8, 2e-3, 0.05
STREAMING_RATE, HELD_OUT_SHARE, LAYERS = 1e-2, 0.1, 2


@dataclass(frozen=True)
class Job:
    """With `step_seconds` it streams, and a host sleeps until its pass has taken that over its speed."""

    tokens: Path
    windows: int  # of CONTEXT tokens, that all workers together are dealt
    seed: int
    heartbeat_timeout: float
    step_seconds: float = 0.0
    speeds: Sequence[float] = ()
    layers: int = LAYERS


def share_of_rate(progress: float) -> float:
    if progress < WARMUP:
        return progress / WARMUP
    return 0.51 + 0.49 * math.cos(math.pi * min(1.0, (progress - WARMUP) / (1 - WARMUP)))


def loss_of(model: ByteGPT, windows: Tensor) -> Tensor:
    windows = windows.long()
    return torch.nn.functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def resources(process: int | str = "self") -> dict[str, float]:
    pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
    return {
        "memory, MiB": pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "descriptors": len(list(Path(f"/proc/{process}/fd").iterdir())),
        "threads": len(list(Path(f"/proc/{process}/task").iterdir())),
    }


def make_model(layers: int = LAYERS) -> ByteGPT:
    return ByteGPT(layers=layers, width=64, heads=4, context=CONTEXT)


def vote(
    log: Log,
    model: ByteGPT,
    training: Tensor,
    sampler: thinwire.ElasticSampler,
    group: thinwire.ElasticGroup,
    job: Job,
) -> None:
    optimizer = thinwire.Lion(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, group=group)
    for batch in sampler:
        optimizer.param_groups[0]["lr"] = PEAK_RATE * share_of_rate(sampler.position / job.windows)
        optimizer.zero_grad()
        loss_of(model, training[batch]).backward()
        optimizer.step()
        log(step=optimizer.steps, dealt=sampler.position, weights=fingerprint(model.parameters()))
        if sampler.position >= job.windows:
            break


def take_step(model: ByteGPT, optimizer: torch.optim.Optimizer, batch: Tensor, until: float) -> None:
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    time.sleep(max(0.0, until - time.monotonic()))
    optimizer.step()


def step_alone(log: Log, host: int, *, job: Job, seconds: float) -> None:
    """As `stream` does, with plain Muon and no group."""
    model, end = make_model(job.layers), time.monotonic() + seconds
    optimizer = thinwire.StreamingMuon(model, weight_decay=0.1, group=thinwire.SoloGroup())
    while (began := time.monotonic()) < end:
        batch = torch.randint(256, (BATCH_SIZE, CONTEXT + 1))
        take_step(model, optimizer, batch, began + job.step_seconds / job.speeds[host])
        log(step=optimizer.steps, weights=fingerprint(model.parameters()), resources=resources())


def stream(
    log: Log, model: ByteGPT, batches: Iterator[Tensor], group: thinwire.ElasticGroup, job: Job, speed: float
) -> None:
    """A step's record has the hash of the anchors after so many flights, and the seconds that it worked."""
    optimizer, dealt = thinwire.StreamingMuon(model, weight_decay=0.1, group=group), 0
    while not (optimizer.global_batch_size and optimizer.reached(job.windows // optimizer.global_batch_size)):
        began, waited = time.monotonic(), optimizer.stats.seconds_waited
        for settings in optimizer.param_groups:
            settings["lr"] = STREAMING_RATE * share_of_rate(dealt / job.windows)
        take_step(model, optimizer, next(batches), began + job.step_seconds / speed)
        dealt, anchors = (
            optimizer.steps * optimizer.global_batch_size,
            optimizer.outer.param_groups[0]["params"],
        )
        worked = time.monotonic() - began - (optimizer.stats.seconds_waited - waited)
        flights = optimizer._worker.progress.pace.flights
        log(step=optimizer.steps, dealt=dealt, flights=flights, weights=fingerprint(anchors), worked=worked)
    optimizer.sync()


def train(log: Log, host: int, *, job: Job, founders: int | None) -> None:
    """Logs each step, and at the end the validation loss."""
    windows = torch.from_numpy(np.fromfile(job.tokens, np.uint8)).unfold(0, CONTEXT + 1, CONTEXT)
    split = round(len(windows) * (1 - HELD_OUT_SHARE))
    training, held_out = windows[:split], windows[split:]
    # A joiner begins with other weights, so that it cannot pass without a transfer.
    torch.manual_seed(job.seed if founders else os.getpid())
    model = make_model(job.layers)
    with elastic_group(host, founders, heartbeat_timeout=job.heartbeat_timeout) as group:
        sampler = thinwire.ElasticSampler(training, BATCH_SIZE, group, seed=job.seed)

        def log_step(**fields: object) -> None:
            number = group.members[group.rank].number  # a new one at each admission
            log(**fields, hosts=member_hosts(group), number=number, resources=resources())

        if job.step_seconds:
            stream(log_step, model, (training[batch] for batch in sampler), group, job, job.speeds[host])
        else:
            vote(log_step, model, training, sampler, group, job)
    with torch.no_grad():
        total = sum(float(loss_of(model, part)) * len(part) for part in held_out.split(128))
    log(validation_loss=total / len(held_out), final_weights=fingerprint(model.parameters()))
