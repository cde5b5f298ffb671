"""The training loops that failures.py disturbs: one under thinwire, and one under torchft.

Each logs a record when it is ready for its first step, and one after every batch. `step` counts the
steps that the run has applied, and `members` the workers that took part in the last.
"""

import os
import signal
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

import thinwire
from harness.common import small_gpt2
from harness.host_network import address
from harness.host_workers import Log, elastic_group
from thinwire.train.gpt import ByteGPT

LIGHTHOUSE_HOST, LIGHTHOUSE_PORT, STORE_PORT = 0, 29510, 29511


def build_model(large: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    return small_gpt2() if large else ByteGPT(layers=2, width=64, heads=4, context=64)


def backward_pass(model: torch.nn.Module, host: int, large: bool) -> Callable[[], None]:
    generator = torch.Generator().manual_seed(host)

    def run() -> None:
        tokens = torch.randint(256, (2, 65), generator=generator)
        output = model(tokens[:, :-1])
        logits = output.logits if large else output
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()

    return run


def train_thinwire(
    log: Log, host: int, *, founders: int | None, large: bool, heartbeat: float | None
) -> None:
    model = build_model(large)
    limits = {"heartbeat_timeout": heartbeat} if heartbeat else {}
    with elastic_group(host, founders, **limits) as group:
        optimizer = thinwire.Lion(model.parameters(), lr=1e-4, group=group)
        backward = backward_pass(model, host, large)
        log(step=0, members=0)
        while True:
            optimizer.zero_grad()
            backward()
            optimizer.step()
            log(step=optimizer.steps, members=len(group.members))


def serve_lighthouse(log: Log, host: int, **settings: int) -> None:
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(bind=f"{address(host)}:{LIGHTHOUSE_PORT}", min_replicas=2, **settings)
    log(address=server.address())
    signal.pause()


def train_torchft(log: Log, host: int, *, large: bool, timeout: float | None) -> None:
    """One replica group on each host, and one all-reduce of all gradients in each step.

    torchft's own DDP wrapper is left out: when an all-reduce fails, an assertion in it ends the survivors.
    """
    os.environ["TORCHFT_USE_OTEL"] = "false"
    import torchft

    model, own = build_model(large), address(host)
    # The fastest local Lion that we have, so that only the exchange differs.
    lion = thinwire.FusedLion(model.parameters(), lr=1e-4)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        lion.load_state_dict(state["optimizer"])

    store = torch.distributed.TCPStore(own, STORE_PORT, is_master=True, wait_for_workers=False)
    limit = {"timeout": timedelta(seconds=timeout)} if timeout else {}
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(**limit),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": lion.state_dict()},
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr=own,
        store_port=store.port,
        lighthouse_addr=f"http://{address(LIGHTHOUSE_HOST)}:{LIGHTHOUSE_PORT}",
        replica_id=f"host{host}",
        hostname=own,
        init_sync=False,  # all begin with the same weights
        **limit,
    )
    optimizer = torchft.Optimizer(manager, lion)
    backward, params = backward_pass(model, host, large), list(model.parameters())
    gradients = torch.zeros(sum(param.numel() for param in params))
    for param, part in zip(params, gradients.split([param.numel() for param in params]), strict=True):
        param.grad = part.view_as(param)
    log(step=0, members=0)
    while True:
        optimizer.zero_grad(set_to_none=False)
        backward()
        manager.allreduce(gradients).wait()
        optimizer.step()
        log(step=manager.current_step(), members=manager.num_participants())
