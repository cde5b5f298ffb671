"""A method as it is laid out on the machines, and the figures that follow from its workers' steps."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from thinwire.auto.cost.cluster import Cluster, LinkSpeed
from thinwire.auto.plan.question import Machine, Question
from thinwire.auto.plan.token_cost import STREAMING, token_cost
from thinwire.optim.methods import Method

LOCAL = "local"


@dataclass(frozen=True)
class Layout:
    """How a replica is made to fit. `program` is `thinwire train` or a recipe."""

    program: Literal["train", "run_clm", "sft_llama2"] = "train"
    shard: int = 1
    recomputes: bool = False
    is_quantized: bool = False
    spans_machines: bool = False
    offloads: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether each worker has all of the model on its device."""
        return self.shard == 1 and not self.offloads

    @property
    def is_last_resort(self) -> bool:
        return self.spans_machines or self.offloads


class Step(NamedTuple):
    """One worker's step on one kind of machine.

    Attributes:
        seconds: without its wait for slower machines.
        sent_bytes: over the machine's link, or by a worker if there is only one machine.
        host_memory: of the whole machine, besides its GPUs'.
    """

    batch_size: int
    accumulation: int
    computing: float
    seconds: float
    sent_bytes: float
    memory: float
    host_memory: float


@dataclass(frozen=True)
class Run:
    """A method on the question's machines, with the predictions for it.

    Attributes:
        compress: of local SGD's rounds.
        steps: one for each of `question.machines`.
    """

    question: Question
    method: Method
    compress: str | None
    layout: Layout
    steps: tuple[Step, ...] = ()

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.method.name, self.compress]))

    @property
    def is_elastic(self) -> bool:
        return self.question.machine_count > 1 and not (self.method.uses_ddp or self.layout.spans_machines)

    @property
    def is_one_voter(self) -> bool:
        """Whether a machine's workers average among themselves, and cross the link as one."""
        return self.is_elastic and self.layout.is_whole

    @property
    def has_own_pace(self) -> bool:
        return self.is_elastic and self.method.name == STREAMING

    @property
    def replicas(self) -> int:
        return (
            self.question.machine_count if self.is_one_voter else self.question.workers // self.layout.shard
        )

    @property
    def weight_bytes(self) -> int:
        """Of a trained weight, as the program keeps it."""
        dtype, program, votes = self.question.dtype, self.layout.program, self.method.votes
        if program == "run_clm":
            return 2 if dtype == "bf16" and (votes or self.method.name == STREAMING) else 4
        return 2 if program == "train" and votes and dtype != "fp32" else 4

    @property
    def by_machine(self) -> list[tuple[Machine, Step]]:
        return list(zip(self.question.machines, self.steps, strict=True))

    @property
    def fullness(self) -> float:
        """Of the fullest memory, a worker's or a host's."""
        return max(self.host_fullness, *(step.memory / machine.memory for machine, step in self.by_machine))

    @property
    def host_fullness(self) -> float:
        return max(step.host_memory / machine.host_memory for machine, step in self.by_machine)

    @property
    def fits(self) -> bool:
        return self.fullness <= 1

    def seconds(self, step: Step) -> float:
        return step.seconds if self.has_own_pace else max(each.seconds for each in self.steps)

    def tokens(self, step: Step) -> int:
        return step.batch_size * step.accumulation * self.question.context

    @property
    def step_seconds(self) -> float:
        """The fastest worker's."""
        return min(map(self.seconds, self.steps))

    @property
    def tokens_a_second(self) -> float:
        return sum(m.count * m.workers * self.tokens(s) / self.seconds(s) for m, s in self.by_machine)

    @property
    def computing_share(self) -> float:
        """Each worker counts by its speed."""
        weights = [(m.count * m.workers * m.speed, s) for m, s in self.by_machine]
        return sum(w * s.computing / self.seconds(s) for w, s in weights) / sum(w for w, _ in weights)

    @property
    def budget(self) -> float:
        """The bits that the slowest link carries for each trained parameter, while a step computes."""
        question = self.question
        if self.replicas == 1:
            return math.inf
        senders = 1 if question.machine_count == 1 else self.cluster.per_host
        values = senders * question.model.trained.parameters / self.layout.shard
        # Streaming's flights go on while a GPU waits for its shards, or for an offloaded step.
        streams = self.method.name == STREAMING
        seconds = self.step_seconds if streams else max(step.computing for step in self.steps)
        return 8 * question.slowest_link * seconds / values

    @property
    def hours(self) -> float:
        return self.question.total_tokens / self.tokens_a_second / 3600

    @property
    def token_cost(self) -> float | None:
        return token_cost(self.method.name, self.budget)

    @property
    def hours_to_loss(self) -> float | None:
        """To the loss that AdamW has after the question's tokens."""
        return None if self.token_cost is None else self.token_cost * self.hours

    @property
    def cluster(self) -> Cluster:
        """As if all machines had the slowest link, and as many workers as the largest."""
        question, hardware = self.question, self.question.hardware
        per_host = 1 if self.is_one_voter else max(machine.workers for machine in question.machines)
        link = LinkSpeed(question.slowest_link * hardware.payload_share, hardware.latency)
        rest = hardware.local_link, math.inf, hardware.uses_nccl, hardware.copy_rate, hardware.call_seconds
        return Cluster(self.replicas * self.layout.shard, link, per_host, *rest)
