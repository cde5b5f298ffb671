"""The answer of `thinwire plan`, as lines of text."""

import math
import textwrap
from collections.abc import Iterator

from thinwire._utils.console import quantity, table
from thinwire.auto.plan import token_cost as race
from thinwire.auto.plan.commands import ADDRESS, DATA, MODEL, RANK, commands
from thinwire.auto.plan.question import Question
from thinwire.auto.plan.ranking import FAST_LINK
from thinwire.auto.plan.run import Run
from thinwire.comm.transport import gloo

_WIDTH = 110
_TITLES = {
    race.STREAMING: "streaming",
    race.VOTE: "the Muon vote",
    race.ADAMW: "AdamW under DDP",
    "vote": "the Lion vote",
}


def describe(question: Question) -> Iterator[str]:
    model, hardware = question.model, question.hardware
    size = f"{model.frozen or model.trained.parameters:,} parameters"
    lora = f", with LoRA of rank {model.lora_rank} ({model.trained.parameters:,} trained)" * bool(
        model.frozen
    )
    yield f"Model: {', '.join(filter(None, [model.name, size]))}{lora}, computed in {question.dtype}."
    rows, first = [], 1
    for machine in question.machines:
        memory = quantity(machine.memory, "B") if machine.memory < math.inf else "no limit"
        link = machine.link if question.machine_count > 1 else question.slowest_link
        latency = hardware.latency if question.machine_count > 1 else hardware.local_link.latency
        hop = f"{quantity(8 * link, 'bit/s')}, {quantity(latency, 's')} a hop" if link < math.inf else "none"
        numbers = _numbers(first, first + machine.count - 1)
        rows.append((numbers, str(machine.workers), memory, quantity(machine.speed, "FLOP/s"), hop))
        first += machine.count
    workers = "GPUs" if hardware.device == "cuda" else "workers"
    yield from table(["machine", workers, "usable memory of each", "speed of each", "link"], rows)


def answer(runs: list[Run], address: str | None, data: list[str] | None) -> Iterator[str]:
    """`runs` are ranked."""
    best = runs[0]
    if best.budget < math.inf:
        yield from _wrapped(
            f"Budget: {_digits(best.budget, 2)} bits a parameter, which the slowest link carries while a "
            "step "
            "computes. A vote needs 1 to 2, and averaged gradients 32 to 64."
        )
    yield ""
    yield f"Predictions, not measurements, for {best.question.total_tokens:,.0f} tokens:"
    yield from _methods(runs)
    yield ""
    if not best.fits:
        yield from _wrapped(_why_nothing_fits(min(runs, key=lambda run: run.fullness)))
        return
    yield from _wrapped(f"Recommended: {_title(best)}. {_reason(runs)}")
    yield from _wrapped(_outlook(best))
    yield ""
    lines = list(commands(best, address, data))
    for first, last, line in lines:
        yield f"On machine{'s' * (last > first)} {_numbers(first, last)}:"
        yield f"  {line}"
    yield ""
    blanks = {
        f"{ADDRESS} by the first machine's (--address)": not address and best.question.machine_count > 1,
        f"{DATA} by your files (--data)": not data,
        f"{MODEL} by the model's name (--model)": not best.question.model.name
        and best.layout.program != "train",
        f"{RANK} by the machine's number less 1": not best.is_elastic
        and any(c.last > c.first for c in lines),
        "the dots by the secret that the first machine prints": best.is_elastic,
    }
    replacing = "; ".join(text for text, is_blank in blanks.items() if is_blank)
    for note in [*[f"Replace {replacing}."] * bool(replacing), *_notes(best)]:
        yield from textwrap.wrap(
            note, _WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
        )


def _methods(runs: list[Run]) -> list[str]:
    titles = [
        "method",
        "memory",
        "sent a step",
        "step",
        "computing",
        "hours",
        "token cost",
        "hours to the loss",
    ]
    rows = [
        [
            run.name,
            quantity(max(step.memory for step in run.steps), "B") + _excess(run),
            quantity(max(step.sent_bytes for step in run.steps), "B"),
            quantity(run.step_seconds, "s"),
            _percent(run.computing_share),
            _digits(run.hours),
            "unknown" if run.token_cost is None else f"{run.token_cost:.2f}",
            "" if run.hours_to_loss is None else _digits(run.hours_to_loss),
            _layout(run),
        ]
        for run in runs
    ]
    return [
        *table([*titles, "with" * any(row[-1] for row in rows)], rows),
        *_wrapped(
            "The loss is AdamW's after those tokens. The token cost is how many a method needs for it, over "
            "AdamW's. It was measured on a model of 1M parameters, and yours may differ."
        ),
    ]


def _excess(run: Run) -> str:
    return (
        "" if run.fits else " (too much on the host)" if run.host_fullness == run.fullness else " (too much)"
    )


def _layout(run: Run) -> str:
    layout, where = run.layout, "across machines" if run.layout.spans_machines else "in a machine"
    parts = {
        f"{layout.shard} shards {where}": layout.shard > 1,
        "bf16 weights": layout.program == "run_clm" and run.weight_bytes == 2,
        "recomputed activations": layout.recomputes,
        "offload": layout.offloads,
        "a 4-bit base": layout.is_quantized,
    }
    return ", ".join(text for text, applies in parts.items() if applies)


def _title(run: Run) -> str:
    if run.replicas == 1 and run.method.name == race.STREAMING:
        return "streaming, which on one replica is plain Muon"
    return _TITLES.get(run.method.name, run.name)


def _reason(runs: list[Run]) -> str:
    best, *others = (run for run in runs if run.fits)
    if best.hours_to_loss is None:
        return "No method with a known token cost fits, and of the others it takes the least time."
    rival = next((run for run in others if run.hours_to_loss), None)
    if rival is None or rival.hours_to_loss is None:
        return "No other method with a known token cost fits."
    causes = []
    if best.computing_share > rival.computing_share + 0.01:
        shares = _percent(best.computing_share), _percent(rival.computing_share)
        causes.append(f"computes {shares[0]} of the time against {shares[1]}")
    if (tokens := best.hours_to_loss / best.hours / (rival.hours_to_loss / rival.hours)) < 0.99:
        causes.append(f"needs {1 - tokens:.0%} fewer tokens")
    gain = _digits(rival.hours_to_loss / best.hours_to_loss)
    cause = " and ".join(causes) or "has less to compute for each token"
    return f"It {cause}, so it should reach a loss {gain} times as soon as {_title(rival)}, the next best."


def _outlook(run: Run) -> str:
    machine, step = max(run.by_machine, key=lambda each: (each[1].memory / each[0].memory, each[1].memory))
    limit = f" of its {quantity(machine.memory, 'B')}" * (machine.memory < math.inf)
    host = max(step.host_memory for step in run.steps)
    return (
        f"Predicted: {_digits(run.hours)} hours, at {run.tokens_a_second:,.0f} tokens a second and computing "
        f"{_percent(run.computing_share)} of the time. The fullest worker needs "
        f"{quantity(step.memory, 'B')}{limit}"
        + f", and a machine up to {quantity(host, 'B')} of host memory" * bool(host)
        + "."
    )


def _why_nothing_fits(nearest: Run) -> str:
    question = nearest.question
    if nearest.host_fullness == nearest.fullness:
        machine, step = max(nearest.by_machine, key=lambda each: each[1].host_memory / each[0].host_memory)
        need = f"{quantity(step.host_memory, 'B')} on a host that has {quantity(machine.host_memory, 'B')}"
    else:
        machine, step = max(nearest.by_machine, key=lambda each: each[1].memory / each[0].memory)
        need = f"{quantity(step.memory, 'B')} on a worker that has {quantity(machine.memory, 'B')}"
    remedies = ["a shorter --context", "a smaller model"]
    if question.dtype == "fp32":
        remedies.insert(0, "--dtype bf16")
    slow_link = ""
    if not question.model.lora_rank:
        remedies = ["--lora 8", "more GPUs in each machine", *remedies]
        if question.machine_count > 1 and not nearest.layout.spans_machines:
            fast = quantity(8 * FAST_LINK, "bit/s")
            slow_link = (
                f" A model is sharded across machines only if they are alike, and have {fast} or more."
            )
    return (
        f"Nothing is predicted to fit. The nearest is {_title(nearest)}, with {need}.{slow_link} "
        f"Try {', '.join(remedies[:-1])} or {remedies[-1]}."
    )


def _notes(run: Run) -> Iterator[str]:
    question, is_train = run.question, run.layout.program == "train"
    if not question.model.name and is_train:
        yield "The commands train the built-in GPT at about this size. Give --model for another."
    if not (question.model.name and is_train):
        yield f"Add a learning rate that suits the model, with {'--lr' if is_train else '--learning_rate'}."
    if run.layout.offloads:
        yield (
            "In one machine the model fits only with --offload. The speeds of the bus and of the host's step "
            "are assumed. With --lora, steps would be far quicker."
        )
    if any(step.host_memory and machine.host_memory == math.inf for machine, step in run.by_machine):
        yield "Check that each machine has that much host memory, or pass --host-memory."
    if question.machine_count > 1 and not run.is_elastic:
        yield (
            "This is a fixed run, which is not encrypted and needs all ports open: keep it on a private "
            f"network. Set {gloo.INTERFACE_VARIABLE} to each machine's interface."
        )
    if run.is_elastic and run.replicas > 2:
        yield (
            "The prediction takes every machine to be reachable. If some are not, the others send more: see "
            "--listen and --announce."
        )
    if (question.model.name or not is_train) and run.method.name != race.ADAMW:
        yield (
            "Token costs are from training from scratch. On short fine-tunes, no method needed fewer "
            "than AdamW."
        )
    if run.method.name != race.STREAMING or run.replicas == 1:
        return
    turns = run.hours * 3600 / run.step_seconds * min(1.0, run.budget / 2)
    if run.budget < race.LOWEST_BUDGET:
        yield (
            f"The budget is below the lowest that was measured, {race.LOWEST_BUDGET}, so streaming's "
            "token cost is "
            "extrapolated. A larger step (--tokens) or --lora raises it."
        )
    if turns < race.FEWEST_TURNS:
        yield (
            f"Each weight crosses the link only about {turns:.0f} times, and a run needs some tens: train "
            "for longer."
        )
    if run.replicas > race.WORKERS:
        yield (
            f"Token costs are from {race.WORKERS} workers. On 16 with small batches, streaming needed far "
            "more."
        )


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, break_on_hyphens=False)


def _numbers(first: int, last: int) -> str:
    return f"{first} to {last}" if last > first else str(first)


def _digits(value: float, digits: int = 3) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
