"""What `thinwire plan` is asked: a model, the machines, and the tokens to train on."""

import math
from dataclasses import dataclass

import torch

from thinwire.auto.cost.cluster import Cluster, LinkSpeed, seconds_each
from thinwire.auto.plan.sizes import ModelSize
from thinwire.auto.plan.token_cost import MIDDLE_BUDGET
from thinwire.comm import Group

FEWEST_TOKENS, MOST_TOKENS = 2048, 32768  # for a worker's step, where the plan chooses them
_PCIE = LinkSpeed(16e9, 1e-5)
_FEWEST_STEPS = 1000  # that the choice leaves to the run, if it can
_ORTHOGONALIZING_SHARE = 0.1  # of the passes' time, that it allows for Muon's direction


@dataclass(frozen=True)
class Machine:
    """`count` machines that are alike.

    Attributes:
        workers: its GPUs, or its processes on a CPU.
        memory: the bytes that each worker's tensors may take.
        speed: the operations that each worker sustains in a second.
        link: the bytes that the machine sends in a second.
        host_memory: the bytes of its own memory, beside its GPUs'.
    """

    count: int
    workers: int
    memory: float
    speed: float
    link: float
    host_memory: float = math.inf


@dataclass(frozen=True)
class Hardware:
    """What the machines have in common. The defaults are those of GPUs on PCIe 4.

    Attributes:
        payload_share: of a link's rate, what packet headers and acknowledgements leave. The default is that
            of DDP in the race.
        local_link, uses_nccl, copy_rate, call_seconds: as for `Cluster`.
    """

    device: str = "cuda"
    latency: float = 1e-4
    payload_share: float = 48 / 51.3
    local_link: LinkSpeed = _PCIE
    uses_nccl: bool = True
    copy_rate: float = 5e11
    call_seconds: float = 0.0

    @classmethod
    def typical(cls, device: str) -> "Hardware":
        if device == "cuda":
            return cls()
        loopback = LinkSpeed(1e9, 1e-4)
        return cls(device, local_link=loopback, uses_nccl=False, copy_rate=5e9, call_seconds=1e-6)

    @classmethod
    def measured(cls, device: str, cluster: Cluster) -> "Hardware":
        common = cluster.local_link, cluster.uses_nccl, cluster.copy_rate, cluster.call_seconds
        return cls(device, cluster.link.latency, 1.0, *common)


@dataclass(frozen=True)
class Question:
    """The first machine is the one that the others call.

    Attributes:
        dtype: of the arithmetic.
        tokens: in a step of the fastest worker.
        activation_bytes: for each token, in place of the estimate.
    """

    model: ModelSize
    machines: tuple[Machine, ...]
    hardware: Hardware
    dtype: str
    context: int
    tokens: int
    total_tokens: float
    sync_interval: int
    activation_bytes: float | None = None

    @property
    def machine_count(self) -> int:
        return sum(machine.count for machine in self.machines)

    @property
    def workers(self) -> int:
        return sum(machine.count * machine.workers for machine in self.machines)

    @property
    def fastest(self) -> float:
        return max(machine.speed for machine in self.machines)

    @property
    def slowest_link(self) -> float:
        """Between machines, or within the only one. Every member must receive each result over it."""
        if self.machine_count == 1:
            return self.hardware.local_link.rate if self.workers > 1 else math.inf
        return min(machine.link for machine in self.machines)

    def enough_tokens(self) -> int:
        """The smallest step at which streaming costs few tokens, and orthogonalising takes little time."""
        operations, tokens = self.model.operations(self.context), FEWEST_TOKENS
        seconds = MIDDLE_BUDGET * self.model.trained.parameters / 8 / self.slowest_link
        wanted = max(seconds * self.fastest, self.model.orthogonalizing / _ORTHOGONALIZING_SHARE) / operations
        while tokens < wanted and 2 * tokens <= min(
            MOST_TOKENS, self.total_tokens / self.workers / _FEWEST_STEPS
        ):
            tokens *= 2
        return tokens


def measure_speed(world: Group, device: torch.device, dtype: torch.dtype) -> float:
    """Training is taken to sustain half the rate of a large matrix product."""
    side = 512 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    return side**3 / seconds_each(world, device, lambda: matrix @ matrix, 0.3)
