"""Lays each method out on the machines, predicts its run, and ranks the methods by their time to a loss."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from thinwire.auto.cost.cluster import Cluster, LinkSpeed
from thinwire.auto.cost.model import predict
from thinwire.auto.cost.workload import Workload
from thinwire.auto.plan.question import Machine, Question
from thinwire.auto.plan.token_cost import ADAMW, STREAMING, token_cost
from thinwire.auto.search.candidates import divisors
from thinwire.auto.strategy import Strategy
from thinwire.optim.methods import METHODS, Method, outer_sgd_settings, voting_methods

LOCAL = "local"
# These three are from docs/benchmarks.md: "Unequal workers", and "Streaming's memory" by a weight's bytes.
STREAMING_PACE = 0.97
_HOST_BYTES = {4: 17, 2: 21}
_NF4_BYTES = 0.5 + 4 / 64  # with a scale for each 64 values
_OPTIMIZER_COPIES = 3.5  # AdamW reads four tensors, and writes three
_MOST_TOKENS_A_PASS = 8192  # a larger pass takes more memory, and is hardly quicker
_BATCH_TOLERANCE = 0.05
_WORTH_A_CHANGE = 1.1  # times as quick as a plainer layout
FAST_LINK = 10e9 / 8  # no replica is sharded across a slower one


@dataclass(frozen=True)
class Layout:
    """How a replica is made to fit. `program` is `thinwire train` or a recipe."""

    program: Literal["train", "run_clm", "sft_llama2"] = "train"
    shard: int = 1
    recomputes: bool = False
    is_quantized: bool = False
    spans_machines: bool = False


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
        return self.is_elastic and self.layout.shard == 1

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
        """Of the fullest worker's memory."""
        return max(step.memory / machine.memory for machine, step in self.by_machine)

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
        senders = 1 if question.machine_count == 1 else _cluster(self).per_host
        values = senders * question.model.trained.parameters / self.layout.shard
        pace = min if self.has_own_pace else max
        return 8 * question.slowest_link * pace(step.computing for step in self.steps) / values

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


def rank(question: Question) -> list[Run]:
    """Those that fit come first, by their time to a loss. Those that were not in the race follow them."""
    methods: list[tuple[Method, str | None]] = [(METHODS[STREAMING], None), (METHODS[ADAMW], None)]
    methods += [(method, None) for method in voting_methods().values()]
    if question.workers > 1:
        methods += [(METHODS[LOCAL], compress) for compress in (None, "int4", "sparse")]
    runs = [_best_layout(question, *each) for each in methods]
    return sorted(runs, key=lambda run: (not run.fits, run.token_cost is None, _hours(run)))


def _best_layout(question: Question, method: Method, compress: str | None) -> Run:
    """If none fits, the one that comes nearest."""
    runs: list[Run] = []
    for layout in _layouts(question):
        if layout.spans_machines and any(run.fits and not run.layout.spans_machines for run in runs):
            break
        strategy = _strategy(run := Run(question, method, compress, layout))
        runs.append(replace(run, steps=tuple(_step(run, strategy, machine) for machine in question.machines)))
    if not (fitting := [run for run in runs if run.fits]):
        return min(runs, key=lambda run: run.fullness)
    return next(run for run in fitting if _hours(run) <= _WORTH_A_CHANGE * min(map(_hours, fitting)))


def _hours(run: Run) -> float:
    return run.hours_to_loss or run.hours


def _layouts(question: Question) -> Iterator[Layout]:
    """Plainer ones first."""
    if question.model.lora_rank:
        yield Layout("sft_llama2")
        yield Layout("sft_llama2", recomputes=True)
        yield Layout("sft_llama2", recomputes=True, is_quantized=True)
        return
    workers = math.gcd(*(machine.workers for machine in question.machines))
    yield from (Layout(shard=shard) for shard in divisors(workers))
    yield from (Layout("run_clm", recomputes=recomputes) for recomputes in (False, True))
    are_alike = len({replace(machine, count=1) for machine in question.machines}) == 1
    if are_alike and question.slowest_link >= FAST_LINK:  # shards take equal batches
        yield from (
            Layout(shard=n * workers, spans_machines=True) for n in divisors(question.machine_count)[1:]
        )


def _step(run: Run, strategy: Strategy, machine: Machine) -> Step:
    """With the largest pass that fits."""
    question = run.question
    tokens: float = question.tokens
    if not run.has_own_pace:  # a slower worker takes fewer, so that all end the step together
        fixed = _direction_operations(run) / run.layout.shard / question.model.operations(question.context)
        tokens = (tokens + fixed) * machine.speed / question.fastest - fixed
    sequences = max(1, round(tokens / question.context))
    for batch_size in range(max(1, min(sequences, _MOST_TOKENS_A_PASS // question.context)), 0, -1):
        accumulation = sequences // batch_size
        if (
            batch_size * accumulation
            >= (1 - _BATCH_TOLERANCE * (machine.speed < question.fastest)) * sequences
        ):
            step = _predicted_step(run, strategy, machine, batch_size, accumulation)
            if step.memory <= machine.memory:
                break
    return step


def _predicted_step(
    run: Run, strategy: Strategy, machine: Machine, batch_size: int, accumulation: int
) -> Step:
    question, shard = run.question, run.layout.shard
    workload = _workload(run, machine, batch_size, accumulation)
    cost = predict(strategy, workload, _cluster(run))
    computing = accumulation * (workload.forward + workload.backward) + workload.direction / shard
    seconds, host_memory = cost.seconds, 0.0
    if run.is_one_voter:  # a ring all-reduce of the gradients
        averaged = 2 * (1 - 1 / machine.workers) * workload.parameters * workload.weight_size
        seconds += averaged / question.hardware.local_link.rate
    if run.method.name == STREAMING and run.replicas > 1:
        seconds /= STREAMING_PACE
        senders = 1 if run.is_one_voter else machine.workers
        each = _HOST_BYTES[run.weight_bytes] * senders + 4 * (
            machine.workers - senders
        )  # the rest keep anchors
        host_memory = each * workload.parameters / shard
    memory = cost.memory + _other_memory(run)
    if question.hardware.device == "cpu":
        memory, host_memory = memory + host_memory / machine.workers, 0.0
    sent = cost.host_bytes if question.machine_count > 1 else cost.sent_bytes
    return Step(batch_size, accumulation, computing, seconds, sent, memory, host_memory)


def _value_bytes(question: Question) -> int:
    return 4 if question.dtype == "fp32" else 2


def _direction_operations(run: Run) -> float:
    return run.question.model.orthogonalizing if run.method.group_settings else 0.0


def _workload(run: Run, machine: Machine, batch_size: int, accumulation: int) -> Workload:
    question, model = run.question, run.question.model
    tokens, value_bytes = batch_size * question.context, _value_bytes(question)
    forward = tokens * model.forward_operations(question.context) / machine.speed
    backward = tokens * model.operations(question.context) / machine.speed - forward
    activations = tokens * (question.activation_bytes or model.activation_bytes(value_bytes))
    if run.layout.recomputes:
        backward += forward
        activations *= model.share_kept_by_checkpoints(value_bytes)
    return replace(
        model.trained,
        weight_size=run.weight_bytes,
        state_size=8.0,
        forward=forward,
        backward=backward,
        passes=accumulation,
        optimizer=_OPTIMIZER_COPIES * 4 * model.trained.parameters / question.hardware.copy_rate,
        direction=_direction_operations(run) / machine.speed,
        activations=activations,
    )


def _other_memory(run: Run) -> float:
    """What the programs hold besides that which the cost model counts."""
    model, layout, value_bytes = run.question.model, run.layout, _value_bytes(run.question)
    quantized = model.quantizable * layout.is_quantized
    memory = (model.frozen - quantized) * value_bytes + quantized * _NF4_BYTES
    if layout.shard == 1:
        memory += (
            model.trained.parameters * value_bytes * (run.weight_bytes > value_bytes)
        )  # autocast's copies
        memory += model.trained.parameters * 4 * (run.method.uses_ddp and run.replicas > 1)  # DDP's buckets
    return memory


def _strategy(run: Run) -> Strategy:
    shard, method = run.layout.shard, run.method
    methods: list[object] = [("parallel_mode", ([("zero", shard), ("data", run.replicas)], None))]
    if shard > 1:
        methods += ["fsdp", *["amp_native"] * (run.weight_bytes > _value_bytes(run.question))]
    if method.votes:
        methods.append(("vote", {"optimizer": method.alias or method.name}))
    elif method.name == STREAMING:
        methods.append("streaming")
    elif method.name == LOCAL:
        rounds = {"sync_interval": run.question.sync_interval, "compress": run.compress}
        outer = {"outer_optim_class": "SGD", "outer_optim_kwargs": outer_sgd_settings()}
        methods.append(("local_sgd", rounds | outer))
    return Strategy(methods)


def _cluster(run: Run) -> Cluster:
    """As if all machines had the slowest link, and as many workers as the largest."""
    question, hardware = run.question, run.question.hardware
    per_host = 1 if run.is_one_voter else max(machine.workers for machine in question.machines)
    link = LinkSpeed(question.slowest_link * hardware.payload_share, hardware.latency)
    rest = hardware.local_link, math.inf, hardware.uses_nccl, hardware.copy_rate, hardware.call_seconds
    return Cluster(run.replicas * run.layout.shard, link, per_host, *rest)
