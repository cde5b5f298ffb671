"""Elastic workers as real processes on the benchmarks' test hosts, and checks of their logs."""

import contextlib
import shutil
import subprocess
import sys
import time

import pytest
import torch

import thinwire
from tests.support import ROOT, fork_server
from thinwire.errors import ThinwireError

sys.path.append(str(ROOT / "benchmarks"))
from harness.host_network import PORT, Network, Place, address, open_places, sent_bytes
from harness.host_workers import elastic_group, fingerprint, member_hosts, on_hosts, start_hub
from harness.packet_capture import captured_streams

__all__ = ["PORT", "address", "captured_streams", "on_hosts", "open_places", "sent_bytes", "start_hub"]

PARAMETERS = 10_000
METHODS = {
    "vote": lambda params, group: thinwire.Lion(params, lr=0.01, weight_decay=0.1, group=group),
    "dense": lambda params, group: local_sgd(params, group, None),
    "int4": lambda params, group: local_sgd(params, group, "int4"),
}


def local_sgd(params, group, compress):
    inner = torch.optim.AdamW(params, lr=0.01)
    return thinwire.LocalSGD(inner, sync_interval=1, compress=compress, group=group)


def require_hosts(*places):
    """Skips the test unless such hosts can be made."""
    if not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs iproute2 and nftables")
    try:
        with Network([Place(), *places]) as network:
            network.cut([0])
    except (subprocess.CalledProcessError, OSError):
        pytest.skip("needs root, and a kernel with network namespaces, nftables and TAP devices")
    fork_server.ensure_running()


@contextlib.contextmanager
def fixed_group():
    torch.distributed.init_process_group("gloo")
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def steps_of(method, host, group):
    """Yields the state after each step, and after an error with that."""
    generator = torch.Generator().manual_seed(host)
    weights = torch.nn.Parameter(torch.randn(PARAMETERS, generator=generator))
    optimizer = METHODS[method]([weights], group)

    def state():
        momentum = optimizer.state[weights].get("exp_avg", torch.zeros(1))
        return {
            "step": optimizer.steps,
            "weights": fingerprint([weights]),
            "momentum": fingerprint([momentum]),
        }

    while True:
        weights.grad = torch.randn(PARAMETERS, generator=generator)
        try:
            optimizer.step()
        except ThinwireError as error:
            yield {**state(), "error": f"{type(error).__name__}: {error}"}
            return
        yield state()


def train(log, host, founders, method="vote", heartbeat_timeout=1.5, timeout=60, **options):
    with elastic_group(
        host, founders, heartbeat_timeout=heartbeat_timeout, timeout=timeout, **options
    ) as group:
        for state in steps_of(method, host, group):
            if "error" in state:
                log(**state)
                return
            hosts, reachable = member_hosts(group), len(group._membership.view.reachable)
            log(**state, hosts=hosts, reachable=reachable, address=group.address)
            time.sleep(0.01)


def begin(crew, founders, **options):
    workers = [crew.start(host, train, founders=founders, **options) for host in range(founders)]
    await_steps_together(crew, workers)
    return workers


def await_steps_together(crew, workers, count=10):
    """Until each of these workers has taken `count` further steps with just the others."""
    hosts, since = sorted(worker.host for worker in workers), time.monotonic()

    def has_stepped(worker):
        assert worker.process.is_alive(), crew.report()
        tail = [record for record in worker.records[-count:] if record["time"] > since]
        return [sorted(record.get("hosts", [])) for record in tail] == [hosts] * count

    crew.wait_until(lambda: all(map(has_stepped, workers)), f"hosts {hosts} to step together", 60)


def await_reachable(crew, workers, count):
    crew.wait_until(lambda: all(w.last.get("reachable") == count for w in workers), f"{count} reachable")


def weights_by_step(worker):
    return {record["step"]: record["weights"] for record in worker.records}


def assert_every_step_once_and_identical(workers):
    histories = [[(record["step"], record["weights"]) for record in worker.records] for worker in workers]
    shared = min(map(len, histories))
    for history in histories:
        assert [step for step, _ in history] == list(range(1, len(history) + 1))
        assert history[:shared] == histories[0][:shared]
    assert len({weights for _, weights in histories[0]}) == len(histories[0])


def assert_joined(records, survivor):
    """From the first of these records on, the worker has had the survivor's weights."""
    records, theirs = list(records), weights_by_step(survivor)
    compared = [record for record in records if record["step"] in theirs]
    assert compared and all(record["weights"] == theirs[record["step"]] for record in compared)


def assert_healed(worker, survivor):
    """It missed steps once, and came back as the youngest."""
    records = worker.records
    [back] = [i for i in range(1, len(records)) if records[i]["step"] != records[i - 1]["step"] + 1]
    assert_joined(records[back:], survivor)
    assert records[back]["hosts"][-1] == worker.host
