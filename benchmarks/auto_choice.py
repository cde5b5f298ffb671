"""The automatic choice against the best of an exhaustive search, on test hosts. Needs root.

The models are those of thinwire.recipes.auto_train, which takes any further flags. Every strategy is
timed briefly in a real loop. The fastest few then take turns with the chosen one.
"""

import argparse
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import paired_ratio, print_table

import thinwire
from thinwire.auto.search.candidates import label
from thinwire.recipes import auto_train


def every_strategy(hosts: int, has_replacements: bool) -> list[thinwire.Strategy]:
    sizes, found = [size for size in range(1, hosts + 1) if hosts % size == 0], []
    switches = ["checkpoint", "amp_native", *["module_replace"] * has_replacements]
    for tensor, zero, data in itertools.product(sizes, repeat=3):
        mode = ("parallel_mode", ([("tensor", tensor), ("zero", zero), ("data", data)], None))
        stages = [["zero1"], ["zero2"], ["fsdp"]] if zero > 1 else [[]]
        for stage, *chosen in itertools.product(stages, *([[], [name]] for name in switches)):
            if tensor * zero * data == hosts:
                found.append(thinwire.Strategy([mode, *stage, *itertools.chain(*chosen)]))
    return found


def stepper(flags: list[str], strategy: thinwire.Strategy | None) -> tuple[Callable[[], None], Any]:
    args = auto_train.parse(flags)
    torch.manual_seed(0)
    example = auto_train.example_for(args)
    _, result, strategy = thinwire.auto_accelerate(
        example.model,
        torch.optim.AdamW,
        example.dataset,
        example.loss,
        model_input_format=example.input_format,
        batch_size=args.batchsize,
        load_strategy=strategy,
    )
    batches = itertools.cycle(result.dataloader)

    def step() -> None:
        batch = next(batches)
        result.optim.zero_grad()
        output = result.model(**batch) if example.input_format else result.model(batch)
        result.loss_func(batch, output).backward()
        result.optim.step()

    return step, strategy


def seconds_a_step(step: Callable[[], None], steps: int) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    seconds = torch.tensor((time.perf_counter() - began) / steps)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def compare(flags: list[str], args: argparse.Namespace) -> list[tuple[object, ...]]:
    briefly: dict[str, list[tuple[float, int]]] = {rate: [] for rate in args.rates}
    strategies, rows = every_strategy(args.hosts, "toy" not in flags), []
    for index, strategy in enumerate(strategies):
        slowlink.set_own_rate("10gbit")
        step, _ = stepper(flags, strategy)
        seconds_a_step(step, 2)
        for rate in args.rates:
            slowlink.set_own_rate(rate)
            briefly[rate].append((seconds_a_step(step, 2), index))
    for rate in args.rates:
        slowlink.set_own_rate(rate)
        began = time.perf_counter()
        chosen = stepper(flags, None)
        search_seconds = time.perf_counter() - began
        entries = [chosen, *(stepper(flags, strategies[index]) for _, index in sorted(briefly[rate])[:4])]
        rounds = [[seconds_a_step(step, 5) for step, _ in entries] for _ in range(args.rounds + 1)][1:]
        times = list(zip(*rounds, strict=True))
        best = min(range(1, len(entries)), key=lambda index: statistics.median(times[index]))
        names = label(chosen[1]), label(entries[best][1])
        ratio = paired_ratio(times[best], times[0])
        rows.append((flags[1], rate, f"{search_seconds:.0f}", len(strategies), *names, ratio))
        if dist.get_rank() == 0:
            print(*rows[-1], sep="; ", flush=True)
    return rows


def work(args: argparse.Namespace, flags: list[str]) -> None:
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    rows = [row for model in args.models for row in compare(["--model_type", model, *flags], args)]
    if dist.get_rank() == 0:
        print_table(
            ["model", "link", "search, s", "strategies", "chosen", "best", "throughput over the best's"], rows
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--rates", nargs="+", default=["10gbit", "100mbit"])
    parser.add_argument("--models", nargs="+", default=["toy", "gpt2", "llama"])
    parser.add_argument("--rounds", type=int, default=11)
    args, flags = parser.parse_known_args()
    slowlink.run_script(args.hosts, "10gbit", lambda: work(args, flags))
