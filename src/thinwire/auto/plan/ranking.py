"""Lays each method out on the machines, predicts its run, and ranks the methods by their time to a loss."""

import math
from collections.abc import Iterator
from dataclasses import replace

from thinwire.auto.cost.model import BUS_RATE, predict
from thinwire.auto.cost.workload import Workload
from thinwire.auto.plan.question import Machine, Question
from thinwire.auto.plan.run import LOCAL, Layout, Run, Step
from thinwire.auto.plan.token_cost import ADAMW, STREAMING
from thinwire.auto.search.candidates import divisors
from thinwire.auto.strategy import Strategy
from thinwire.optim.methods import METHODS, Method, outer_sgd_settings, voting_methods

# These three are measured: by benchmarks/unequal.py, and by streaming_memory.py for each size of a weight.
STREAMING_PACE = 0.97
_HOST_BYTES = {4: 17, 2: 21}
_NF4_BYTES = 0.5 + 4 / 64  # with a scale for each 64 values
_OPTIMIZER_COPIES = 3.5  # AdamW reads four tensors, and writes three
_MOST_TOKENS_A_PASS = 8192  # a larger pass takes more memory, and is hardly quicker
_BATCH_TOLERANCE = 0.05
_WORTH_A_CHANGE = 1.1  # times as quick as a plainer layout
FAST_LINK = 10e9 / 8  # no replica is sharded across a slower one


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
        if layout.is_last_resort and any(run.fits and not run.layout.is_last_resort for run in runs):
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
    if question.hardware.device != "cpu":
        yield Layout(shard=workers, offloads=True)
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
    cost = predict(strategy, workload, run.cluster)
    computing = accumulation * (workload.forward + workload.backward)
    computing += _direction_operations(run) / machine.speed / shard
    seconds, host_memory = cost.seconds, cost.offloaded * machine.workers
    if run.is_one_voter:  # a ring all-reduce of the gradients
        averaged = 2 * (1 - 1 / machine.workers) * workload.parameters * workload.weight_size
        seconds += averaged / question.hardware.local_link.rate
    if run.method.name == STREAMING and run.replicas > 1:
        seconds /= STREAMING_PACE
        senders = 1 if run.is_one_voter else machine.workers
        each = _HOST_BYTES[run.weight_bytes] * senders + 4 * (
            machine.workers - senders
        )  # the rest keep anchors
        host_memory += each * workload.parameters / shard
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
    direction = _direction_operations(run) / machine.speed
    if direction and run.layout.offloads:  # the matrices go to the GPU and back, in fp32
        direction += 2 * 4 * model.trained.parameters * model.trained.hidden_share / BUS_RATE
    return replace(
        model.trained,
        weight_size=run.weight_bytes,
        state_size=8.0,
        forward=forward,
        backward=backward,
        passes=accumulation,
        optimizer=_OPTIMIZER_COPIES * 4 * model.trained.parameters / question.hardware.copy_rate,
        direction=direction,
        activations=activations,
    )


def _other_memory(run: Run) -> float:
    """What the programs hold besides that which the cost model counts."""
    model, layout, value_bytes = run.question.model, run.layout, _value_bytes(run.question)
    quantized = model.quantizable * layout.is_quantized
    memory = (model.frozen - quantized) * value_bytes + quantized * _NF4_BYTES
    if layout.is_whole:
        memory += (
            model.trained.parameters * value_bytes * (run.weight_bytes > value_bytes)
        )  # autocast's copies
        memory += model.trained.parameters * 4 * (run.method.uses_ddp and run.replicas > 1)  # DDP's buckets
    return memory


def _strategy(run: Run) -> Strategy:
    shard, method = run.layout.shard, run.method
    methods: list[object] = [("parallel_mode", ([("zero", shard), ("data", run.replicas)], None))]
    methods += ["offload"] * run.layout.offloads
    if not run.layout.is_whole:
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
