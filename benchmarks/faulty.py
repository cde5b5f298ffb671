"""How soon is a faulty worker named, and what does it cost? Is one with other data left alone?

Four workers, as threads, train a GPT of 0.14M parameters on the bytes of a text. The last is the odd one.
The loss is on held-out text, and is compared with that of three sound workers that take as many steps.
"""

import argparse
import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from harness.common import print_table
from harness.race_task import CONTEXT, make_model, rate_share
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import thinwire
from thinwire.comm.transport.addresses import reserve_address
from thinwire.errors import FaultyWorkerError

OUTER = {"outer_optim_class": torch.optim.SGD, "outer_optim_kwargs": {"lr": 0.8, "momentum": 0.6}}
METHODS = {
    "lion": lambda model, group: thinwire.Lion(model.parameters(), 1e-3, group=group),
    "muon": lambda model, group: thinwire.Muon(model, 2e-3, group=group),
    "streaming": lambda model, group: thinwire.StreamingMuon(model, 8e-3, bits=1, group=group),
    "elastic": lambda model, group: thinwire.StreamingMuon(model, 8e-3, group=group),
    "local": lambda model, group: thinwire.LocalSGD(
        torch.optim.AdamW(model.parameters(), 4e-3), sync_interval=8, group=group, **OUTER
    ),
}
CASES = {
    "three": "there is no fourth worker",
    "calm": "it is sound",
    "code": "its text is Python code",
    "foreign": "its text has no byte in common with the others'",
    "switch": "its text turns into that foreign one at the onset",
    "small": "its batch is a quarter",
    "random": "its gradients are noise of the same size",
    "flipped": "its gradients have the wrong sign",
    "huge": "its gradients are 1,000 times too large",
    "stale": "it keeps the gradients of one step",
    "rate": "its learning rate is 100 times too large, which a vote refuses",
    "noisy": "it keeps the gradients of one step, with a tenth of fresh noise and a scale that varies",
    "late": "its gradients are those of 20 steps ago",
    "old": "its gradients are of new batches, at the weights that it had when the fault began",
    "summed": "it never zeroes its gradients",
    "tokens": "its text is random bytes",
    "labels": "its labels are shuffled",
}
SEQUENCES, DELAY = 4, 20


class Result(NamedTuple):
    loss: float
    named_after: int | None  # the odd worker's own steps since its fault began
    messages: list[str]


def bytes_in(*paths: Path) -> Tensor:
    return torch.frombuffer(bytearray().join(path.read_bytes() for path in paths), dtype=torch.uint8).long()


def loss_on(model: nn.Module, windows: Tensor, case: str, generator: torch.Generator) -> Tensor:
    if case == "tokens":
        windows = torch.randint(256, windows.shape, generator=generator)
    labels = windows[:, 1:].flatten()
    if case == "labels":
        labels = labels[torch.randperm(len(labels), generator=generator)]
    return cross_entropy(model(windows[:, :-1]).flatten(0, 1), labels)


def spoil(
    case: str, gradients: list[Tensor], earlier: list[list[Tensor]], generator: torch.Generator
) -> None:
    if not earlier:
        earlier.append([gradient.clone() for gradient in gradients])
    scale = 0.5 + torch.rand((), generator=generator).item() if case == "noisy" else 1
    for gradient, old in zip(gradients, earlier[0], strict=True):
        if case == "random":
            gradient.normal_(0, gradient.std().item(), generator=generator)
        elif case in ("flipped", "huge"):
            gradient.mul_(-1 if case == "flipped" else 1000)
        elif case in ("stale", "late"):
            gradient.copy_(old)
        elif case == "noisy":
            gradient.normal_(0, old.std().item() / 10, generator=generator).add_(old).mul_(scale)


def on_workers(
    count: int, work: Callable[[int, Any], None], hear: Callable[[str], None], is_elastic: bool = False
) -> None:
    """Runs `work(rank, group)` on threads. `hear` gets what they log of faults."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.HashStore()

    def connect_and_work(rank: int) -> None:
        if not is_elastic:
            return work(rank, dist.ProcessGroupGloo(store, rank, count, timedelta(minutes=2)))
        group = thinwire.ElasticGroup(address, rank=rank, world_size=count)
        with group, contextlib.suppress(FaultyWorkerError):
            work(rank, group)

    handler, logger = logging.Handler(), logging.getLogger("thinwire.sync.left_out")
    handler.emit = lambda record: hear(record.getMessage())
    logger.addHandler(handler)
    with reserve_address("127.0.0.1", 0) as address, ThreadPoolExecutor(count) as threads:
        list(threads.map(connect_and_work, range(count)))
    logger.removeHandler(handler)


def train(text: Tensor, method: str, case: str, steps: int, onset: int, seed: int = 0) -> Result:
    workers, cut = 3 if case == "three" else 4, len(text) * 19 // 20
    spare, *models = (make_model("proxy", seed) for _ in range(workers + 1))
    code = bytes_in(*sorted(Path(nn.__file__).parent.glob("modules/*.py")))
    odd_text = code if case == "code" else text[:cut]
    taken, heard = [0] * workers, list[tuple[int, str]]()

    def work(rank: int, group: Any) -> None:
        model, own_case, earlier = models[rank], case if rank == 3 else "calm", list[list[Tensor]]()
        optimizer, generator = METHODS[method](model, group), torch.Generator().manual_seed(4 * seed + rank)
        windows = (odd_text if rank == 3 else text[:cut]).unfold(0, CONTEXT + 1, 1)
        peak, optimizer.batch_size = optimizer.param_groups[0]["lr"], 1 if own_case == "small" else SEQUENCES
        source = model  # of the gradients
        while not optimizer.reached(steps):
            now = own_case if taken[rank] >= onset else "calm"
            if now == "old" and source is model:
                source = spare
                for param, theirs in zip(model.parameters(), source.parameters(), strict=True):
                    theirs.detach().copy_(param.detach())
            if now != "summed":
                source.zero_grad()
            starts = torch.randint(len(windows), [optimizer.batch_size], generator=generator)
            batch = (
                (windows[starts] + 128) % 256 if own_case == "foreign" or now == "switch" else windows[starts]
            )
            loss_on(source, batch, now, generator).backward()
            for param, theirs in zip(model.parameters(), source.parameters(), strict=True):
                param.grad = theirs.grad
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if own_case == "late":
                earlier[:] = [*earlier[-DELAY:], [param.grad.clone() for param in model.parameters()]]
            if now != "calm":
                spoil(now, [param.grad for param in model.parameters()], earlier, generator)
            for each in optimizer.param_groups:
                each["lr"] = peak * rate_share(optimizer.steps, steps)
                each["lr"] *= 100 if now == "rate" and taken[rank] else 1
            taken[rank] += 1
            optimizer.step()
        optimizer.sync()

    on_workers(workers, work, lambda line: heard.append((taken[-1] - onset, line)), method == "elastic")
    held_out = text[cut:].unfold(0, CONTEXT + 1, CONTEXT + 1)[:512]
    with torch.no_grad():
        loss = loss_on(models[0], held_out, "calm", torch.Generator()).item()
    return Result(loss, heard[0][0] if heard else None, list(dict.fromkeys(message for _, message in heard)))


def rows_of(text: Tensor, args: argparse.Namespace) -> Iterator[list[object]]:
    for method in args.methods:
        three = train(text, method, "three", args.steps, args.onset, args.seed).loss
        yield [method, "three", "", f"{three:.4f}", "", ""]
        for case in args.cases:
            if case != "rate" or method not in ("lion", "muon"):
                loss, named_after, messages = train(text, method, case, args.steps, args.onset, args.seed)
                named = "never" if named_after is None else named_after
                yield [method, case, named, f"{loss:.4f}", f"{loss / three - 1:+.1%}", "; ".join(messages)]


def main() -> None:
    cases = "\n".join(f"  {name}: {meaning}" for name, meaning in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"cases:\n{cases}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="such as Tiny Shakespeare")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--cases", nargs="+", choices=list(CASES)[1:], default=list(CASES)[1:])
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--onset", type=int, default=60, help="the step at which a fault begins")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    header = ["method", "case", "named after steps", "loss", "against three", "log"]
    print_table(header, rows_of(bytes_in(args.text), args))


if __name__ == "__main__":
    main()
