"""The machines as the cost model sees them, and how they are measured."""

import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from thinwire._utils import system
from thinwire._utils.console import quantity
from thinwire.comm import Group
from thinwire.comm.job import backend_on

LONGEST_PROBE_SECONDS = 0.25
SMALLEST_PROBE_BYTES, LARGEST_PROBE_BYTES = 2**16, 2**26
USABLE_SHARE = 0.9  # the rest is for the allocator's gaps, the libraries and the data


@dataclass(frozen=True)
class LinkSpeed:
    rate: float  # bytes a second, in each direction
    latency: float  # seconds, one way

    def __str__(self) -> str:
        return f"{quantity(8 * self.rate, 'bit/s')} and {quantity(self.latency, 's')} a hop"


@dataclass(frozen=True)
class Cluster:
    """The ranks of a host are adjacent, and share its link.

    Attributes:
        local_link: between the ranks of one host.
        memory: the bytes that a worker may hold.
        uses_nccl: if not, Gloo. It has no true reduce-scatter, and FSDP cannot overlap its transfers.
        copy_rate: the bytes that a worker copies in a second, within its memory.
        call_seconds: what a small torch call adds to a step. Nothing on a GPU, where the host runs ahead.
        host_memory: the bytes that a worker may offload. None of them on a CPU, which has only one memory.
    """

    workers: int
    link: LinkSpeed
    per_host: int
    local_link: LinkSpeed
    memory: float
    uses_nccl: bool
    copy_rate: float
    call_seconds: float
    host_memory: float = math.inf

    def __str__(self) -> str:
        if self.workers == 1:
            return "1 worker"
        if 1 < self.per_host < self.workers:
            return f"{self.workers} workers, {self.link} between hosts, {self.local_link} within one"
        return f"{self.workers} workers, {self.link}"


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def measure_cluster(
    world: Group, device: torch.device, memory_limit: float | None, seconds: float
) -> Cluster:
    """Every rank calls it, and gets the same figures. It takes about `seconds` at most."""
    probe = min(LONGEST_PROBE_SECONDS, seconds / 10)
    sizes = set(world.share("the hosts", int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    per_host = sizes.pop() if len(sizes) == 1 and world.size % min(sizes) == 0 else 1
    memory = min(world.share("the memory", min(memory_limit or math.inf, _capacity(device, per_host))))
    largest = int(min(LARGEST_PROBE_BYTES, max(SMALLEST_PROBE_BYTES, memory / 8)))
    link = local_link = LinkSpeed(math.inf, 0.0)
    if world.size > 1:
        link = local_link = _measure_link(world, None, device, probe, largest)
    if 1 < per_host < world.size:
        hosts = torch.arange(world.size, device="cpu").view(-1, per_host).tolist()
        own_host, _ = dist.new_subgroups_by_enumeration(hosts)
        local_link = _measure_link(world, own_host, device, probe, largest)
        dist.destroy_process_group(own_host)
        # Only one hop in `per_host` of the whole ring was between hosts.
        link = LinkSpeed(
            link.rate, max(link.latency, per_host * link.latency - (per_host - 1) * local_link.latency)
        )
    source, target = torch.zeros(2, largest // 16, dtype=torch.float32, device=device)
    copy_seconds = seconds_each(world, device, lambda: target.copy_(source), probe / 2)
    small = torch.zeros(1, device="cpu")
    call_seconds = seconds_each(world, device, small.clone, probe / 2) if device.type == "cpu" else 0.0
    uses_nccl = device.type != "cpu" and (world.size == 1 or backend_on(None, device.type) == "nccl")
    copy_rate = source.nbytes / copy_seconds
    host = min(world.share("the memory", 0.0 if device.type == "cpu" else _capacity(small.device, per_host)))
    return Cluster(world.size, link, per_host, local_link, memory, uses_nccl, copy_rate, call_seconds, host)


def seconds_each(world: Group, device: torch.device, action: Callable[[], object], seconds: float) -> float:
    """A rank's time for one call, at their mean rate. All are busy meanwhile, since they may share cores."""
    action()
    world.share("a measurement", None)
    began, calls = clock(device), 0
    while not calls or clock(device) - began < seconds:
        for _ in range(burst := 1 + calls // 8):
            action()
        calls += burst
    return 1 / statistics.fmean(world.share("a measurement", calls / (clock(device) - began)))


def _capacity(device: torch.device, per_host: int) -> float:
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return USABLE_SHARE * (free + torch.cuda.memory_reserved(device))
    return USABLE_SHARE * system.memory_bytes() / per_host


def _measure_link(
    world: Group, group: dist.ProcessGroup | None, device: torch.device, probe: float, largest: int
) -> LinkSpeed:
    """By all-reduces, which are rings: the slowest link in it sets the pace."""
    hops = 2 * (dist.get_world_size(group) - 1)

    def timed(size: int, times: int) -> float:
        message, seconds = torch.zeros(size // 4, dtype=torch.float32, device=device), []
        for _ in range(times):
            began = clock(device)
            dist.all_reduce(message, group=group)
            seconds.append(clock(device) - began)
        return float(max(world.share("measuring the link", statistics.median(seconds))))

    empty = timed(4 * hops, 2)
    if 2 * empty < probe:
        empty = timed(4 * hops, min(21, int(probe / empty)))
    size = SMALLEST_PROBE_BYTES
    while (seconds := timed(size, 1) - empty) < probe / 2 and 4 * size <= largest:
        size *= 4
    # A longer one, now that TCP's window has opened. In a short one, a shaper's burst would count.
    if seconds < 3 * probe:
        size = 4 * int(min(largest, size * 3 * probe / max(seconds, probe / 2)) / 4)
        seconds = timed(size, 1 if seconds > probe / 2 else 3) - empty
    return LinkSpeed(size * hops / dist.get_world_size(group) / max(seconds, empty / 10), empty / hops)
