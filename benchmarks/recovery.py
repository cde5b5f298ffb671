"""How soon a run on a slow link steps again after an outage, and how soon a joiner is in. Needs root.

An outage drops every packet between 4 test hosts, from a random moment. The figure is the time from its
end until the last host has applied a step. A run that loses a member fails.

A joiner comes to a founder that is alone, and steps as fast as it can. The figure is the time from the
joiner's start until it has applied a step, over the time that plain TCP takes for as many bytes as its
state has, on the same link in the same run. The state is the fp32 weights and a bf16 momentum.
"""

import argparse
import itertools
import random
import socket
import statistics
import time

import torch
from harness import slowlink
from harness.common import print_table
from harness.host_network import PORT, address, open_places
from harness.host_workers import Log, Worker, elastic_group, fingerprint, member_hosts, on_hosts, preload

import thinwire

HOSTS = 4
STATE_BYTES = 4 + 2  # for each parameter


def train(log: Log, host: int, *, parameters: int, founders: int | None) -> None:
    log(started=True)
    torch.manual_seed(0 if founders else 1)
    weights = torch.nn.Parameter(torch.randn(parameters))
    torch.manual_seed(host)
    gradients = itertools.cycle(torch.randn(3, parameters))
    with elastic_group(host, founders) as group:
        optimizer = thinwire.Lion([weights], group=group)
        while True:
            weights.grad = next(gradients)
            optimizer.step()
            log(step=optimizer.steps, hosts=member_hosts(group), weights=fingerprint([weights]))


def copy_by_tcp(log: Log, host: int, *, nbytes: int) -> None:
    if host == 0:
        with socket.create_server((address(0), PORT)) as server:
            log(listening=True)
            with server.accept()[0] as connection:
                connection.sendall(bytes(nbytes))
        return
    began = time.monotonic()
    with socket.create_connection((address(0), PORT)) as connection:
        while connection.recv(2**20):
            pass
    log(seconds=time.monotonic() - began)


def steps_since(worker: Worker, moment: float) -> list[dict]:
    return [record for record in worker.records if "step" in record and record["time"] > moment]


def require_identical(workers: list[Worker]) -> None:
    seen: dict[int, str] = {}
    for record in (record for worker in workers for record in steps_since(worker, 0)):
        if seen.setdefault(record["step"], record["weights"]) != record["weights"]:
            raise SystemExit(f"the weights differ at step {record['step']}")


def outages(args: argparse.Namespace) -> list[float]:
    generator, seconds = random.Random(0), []
    with on_hosts(open_places(HOSTS, args.rate)) as controller:
        workers = [
            controller.start(host, train, parameters=args.parameters, founders=HOSTS) for host in range(HOSTS)
        ]
        controller.wait_until(lambda: all(steps_since(worker, 0) for worker in workers), "the run to begin")
        for _ in range(args.outages):
            time.sleep(generator.uniform(0, 1))
            controller.network.cut_all()
            time.sleep(args.seconds)
            ended = time.monotonic()
            controller.network.mend(args.stagger)
            ended += args.stagger * (HOSTS - 1)
            controller.wait_until(
                lambda at=ended: all(len(steps_since(w, at)) > 1 for w in workers), "two steps"
            )
            seconds.append(max(steps_since(worker, ended)[0]["time"] for worker in workers) - ended)
            if any(r["hosts"] != list(range(HOSTS)) for worker in workers for r in steps_since(worker, 0)):
                raise SystemExit(f"the members changed\n{controller.report()}")
        require_identical(workers)
    return seconds


def join(args: argparse.Namespace) -> tuple[float, float]:
    """The seconds of a join, and those of plain TCP."""
    with on_hosts(open_places(2, args.rate)) as controller:
        sender = controller.start(0, copy_by_tcp, nbytes=STATE_BYTES * args.parameters)
        controller.wait_until(lambda: sender.records, "the sender")
        receiver = controller.start(1, copy_by_tcp, nbytes=0)
        controller.wait_until(lambda: receiver.records, "plain TCP", 600)
        founder = controller.start(0, train, parameters=args.parameters, founders=1)
        controller.wait_until(lambda: len(founder.records) > 10, "the founder to step")
        joiner = controller.start(1, train, parameters=args.parameters, founders=None)
        controller.wait_until(lambda: len(steps_since(joiner, 0)) > 1, "the join", 600)
        require_identical([founder, joiner])
        return joiner.records[1]["time"] - joiner.records[0]["time"], receiver.last["seconds"]


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rate", default="10mbit")
    parser.add_argument("--parameters", type=int, default=4_000_000)
    parser.add_argument("--outages", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=15, help="of an outage")
    parser.add_argument("--stagger", type=float, default=0, help="seconds from one host's return to the next")
    parser.add_argument("--joins", type=int, default=3)
    args = parser.parse_args()
    slowlink.clean_up_on_sigterm()
    preload()
    rows = []
    if args.outages:
        rows.append(["from an outage's end to a step of all, s", args.outages, spread(outages(args))])
    if joins := [join(args) for _ in range(args.joins)]:
        rows.append(["a join, s", args.joins, spread([own for own, _ in joins])])
        rows.append(["its state over plain TCP, s", args.joins, spread([plain for _, plain in joins])])
        rows.append(["their ratio", args.joins, spread([own / plain for own, plain in joins])])
    print_table(["what", "times", "median (least to most)"], rows)


if __name__ == "__main__":
    main()
