"""How long training pauses when one of 4 test hosts fails or joins, under thinwire and torchft. Needs root.

At a random moment a worker gets SIGKILL (each host in turn) or SIGSTOP, or its host's packets are
dropped. Once the others step again it is started anew, and joins them. At the end the whole first host
is killed, which for torchft also holds the lighthouse.

From the survivors' own logs, the pause is the longest time from one applied step to the next, so it
includes one step. A lost step is a batch that a survivor computed and that did not advance the run.
Steps during a transfer are those that the members applied between a joiner's being ready and its first.

"torchft" has the best settings that we found: collectives that time out with the heartbeat, a
lighthouse that looks for a quorum every 10 ms and waits 100 ms for a late worker, the asynchronous
quorum and no first sync. That wait drops a worker that is only slow, which thinwire keeps.
"torchft-patient" keeps it too, with the 60 s wait that torchft's lighthouse command has by default.
"torchft-stock" also keeps the default tick and 60 s timeouts, so each freeze or cut takes it a minute.
"""

import argparse
import itertools
import random
import signal
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import slowlink
from harness.common import print_table
from harness.failure_workers import LIGHTHOUSE_HOST, serve_lighthouse, train_thinwire, train_torchft
from harness.host_network import homes_and_hub, open_places
from harness.host_workers import Controller, Record, Worker, comes_true, on_hosts, preload, start_hub

HOSTS = 4
DEFAULT_HEARTBEAT = 5.0  # of both systems
SYSTEMS = ("thinwire", "torchft", "torchft-patient", "torchft-stock")
FAULTS = ("kill", "freeze", "cut", "first-host")
# A timeout of torchft's must also cover the large model's gradients, and its state, at 100 Mbit/s.
LARGE_TRANSFER_SECONDS = 10.0


@dataclass(frozen=True)
class Outcome:
    pause: float
    lost: int


def applied_times(records: Sequence[Record]) -> list[float]:
    return [new["time"] for old, new in itertools.pairwise(records) if new["step"] > old["step"]]


def have_ended(workers: Sequence[Worker]) -> bool:
    return not any(worker.process.is_alive() for worker in workers)


def outcome_since(moment: float, workers: Sequence[Worker]) -> Outcome:
    """The worst of any worker, from its last step before `moment`."""
    pauses, lost = [], []
    for worker in workers:
        records = list(worker.records)
        begin = max(at for at in applied_times(records) if at <= moment)
        records = [record for record in records if record["time"] >= begin]
        times = [begin, *applied_times(records)]
        pauses.append(max(new - old for old, new in itertools.pairwise(times)))
        lost.append(sum(new["step"] != old["step"] + 1 for old, new in itertools.pairwise(records)))
    return Outcome(max(pauses), max(lost))


class Trial:
    """One run of one system, which goes through all the faults."""

    def __init__(
        self, controller: Controller, system: str, heartbeat: float | None, large: bool, seed: int
    ) -> None:
        self._controller, self._system, self._heartbeat, self._large = controller, system, heartbeat, large
        self._random = random.Random(seed)
        self._timeout = (heartbeat or DEFAULT_HEARTBEAT) + LARGE_TRANSFER_SECONDS * large
        self._steady_steps = 3 if large else 10
        self.outcomes: dict[str, list[Outcome]] = defaultdict(list)
        self.transfer_steps: list[int] = []
        self.stalled: dict[str, str] = {}  # the fault that the run did not get over, and what we saw
        self._lighthouse = None if system == "thinwire" else self._start_lighthouse()
        self._workers = [self._start(host, founders=HOSTS) for host in range(HOSTS)]
        controller.wait_until(lambda: self._are_steady(self._workers, 0), "the run to begin")
        began = time.monotonic()
        controller.wait_until(lambda: self._are_steady(self._workers, began, 3), "calm steps")
        times = [at for at in applied_times(self._workers[0].records) if at > began]
        self.calm_step = statistics.median(new - old for old, new in itertools.pairwise(times))

    def victims(self, fault: str) -> list[int]:
        if fault == "kill":  # in the order of the hosts, each would be the oldest member when its turn came
            return self._random.sample(range(HOSTS), HOSTS)
        if fault == "first-host":
            return [LIGHTHOUSE_HOST]
        # A cut there would take the lighthouse too, which "first-host" covers.
        return [self._random.choice([host for host in range(HOSTS) if host != LIGHTHOUSE_HOST])]

    def inflict(self, fault: str, host: int) -> None:
        victim, survivors = self._workers[host], self._workers[:host] + self._workers[host + 1 :]
        # Over a whole heartbeat interval, since the time since the last beat shortens the wait.
        time.sleep(self._random.uniform(0, max(1.0, self.calm_step)))
        moment = time.monotonic()
        if fault == "cut":
            self._controller.network.cut([host])
        else:
            victim.signal(signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
        if fault == "first-host" and self._lighthouse:
            self._lighthouse.kill()
        patience = 2 * self._timeout + 5 if fault == "first-host" else 150
        comes_true(lambda: self._are_steady(survivors, moment) or have_ended(survivors), patience)
        if not self._are_steady(survivors, moment):
            waited = f"no recovery in {time.monotonic() - moment:.0f} s"
            self.stalled[fault] = "the run ended" if have_ended(survivors) else waited
            return
        self.outcomes[fault].append(outcome_since(moment, survivors))
        victim.kill()
        self._controller.network.mend()
        if fault != "first-host":
            self._rejoin(host, survivors)

    def _rejoin(self, host: int, members: Sequence[Worker]) -> None:
        moment = time.monotonic()
        joiner = self._workers[host] = self._start(host, founders=None)
        self._controller.wait_until(lambda: self._are_steady(self._workers, moment), "a join")
        self.outcomes["join"].append(outcome_since(moment, members))
        ready = joiner.records[0]["time"]
        first = next(record["step"] for record in joiner.records if record["step"])
        before = max(record["step"] for record in members[0].records if record["time"] <= ready)
        self.transfer_steps.append(first - 1 - before)

    def _are_steady(self, workers: Sequence[Worker], since: float, times: int = 1) -> bool:
        """Whether just these workers have taken their last several steps together."""
        count = self._steady_steps * times
        return all(
            len(tail := worker.records[-count - 1 :]) > count
            and tail[1]["time"] > since
            and len(applied_times(tail)) == count
            and all(record["members"] == len(workers) for record in tail[1:])
            for worker in workers
        )

    def _start(self, host: int, founders: int | None) -> Worker:
        if self._system == "thinwire":
            options = {"founders": founders, "heartbeat": self._heartbeat}
            return self._controller.start(host, train_thinwire, large=self._large, **options)
        timeout = None if self._system == "torchft-stock" else self._timeout
        return self._controller.start(host, train_torchft, large=self._large, timeout=timeout)

    def _start_lighthouse(self) -> Worker:
        settings = {"join_timeout_ms": 100 if self._system == "torchft" else 60_000}
        if self._system != "torchft-stock":
            settings["quorum_tick_ms"] = 10
        if self._heartbeat:
            settings["heartbeat_timeout_ms"] = round(1000 * self._heartbeat)
        lighthouse = self._controller.start(LIGHTHOUSE_HOST, serve_lighthouse, **settings)
        self._controller.wait_until(lambda: lighthouse.records, "the lighthouse")
        return lighthouse


def measure(args: argparse.Namespace, system: str, heartbeat: float | None) -> list[list[object]]:
    logs = args.logs and args.logs / f"{system}-{heartbeat or 'default'}"
    rate = "100mbit" if args.large else "none"
    with on_hosts((homes_and_hub if args.nat else open_places)(HOSTS, rate), logs) as controller:
        if args.nat:
            start_hub(controller)
        trial = Trial(controller, system, heartbeat, args.large, args.seed)
        faults = [fault for fault in args.faults if fault != "first-host"] * args.rounds
        for fault in faults + ["first-host"] * ("first-host" in args.faults):
            for host in trial.victims(fault):
                if not trial.stalled:
                    trial.inflict(fault, host)
    rows: list[list[object]] = []
    setting = [system, f"{heartbeat:g} s" if heartbeat else "default", f"{trial.calm_step:.3f}"]
    for event in (*FAULTS, "join"):
        if outcomes := trial.outcomes[event]:
            pauses = [outcome.pause for outcome in outcomes]
            figures = [f"{statistics.median(pauses):.2f}", f"{max(pauses):.2f}"]
            during = f"{statistics.median(trial.transfer_steps):g}" if event == "join" else ""
            rows.append([*setting, event, len(outcomes), *figures, sum(o.lost for o in outcomes), during])
        if event in trial.stalled:
            rows.append([*setting, event, 1, "", trial.stalled[event], "", ""])
    return rows


def heartbeat_option(text: str) -> float | None:
    return None if text == "default" else float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS)
    parser.add_argument(
        "--heartbeats", nargs="+", type=heartbeat_option, default=[None, 1.0], help='seconds, or "default"'
    )
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--large", action="store_true", help="10M parameters at 100 Mbit/s")
    parser.add_argument("--nat", action="store_true", help="each host behind a router, and a fifth as hub")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the workers' logs")
    args = parser.parse_args()
    args.systems = args.systems or SYSTEMS[: 1 if args.nat else 3]
    if args.nat and set(args.systems) != {"thinwire"}:
        parser.error("torchft's workers must reach each other, so --nat is for thinwire alone")
    slowlink.clean_up_on_sigterm()
    preload(*["transformers.models.gpt2.modeling_gpt2"] * args.large)
    rows: list[list[object]] = []
    for heartbeat, system in itertools.product(args.heartbeats, args.systems):
        print(f"{system}, heartbeat timeout {heartbeat or 'default'}", file=sys.stderr)
        try:
            rows += measure(args, system, heartbeat)
        except TimeoutError as error:  # on a busy machine, a short wait for late workers keeps dropping them
            print(error, file=sys.stderr)
            rows.append([system, heartbeat or "default", "", "", "", "", "never steady", "", ""])
    model = "10M parameters, 100 Mbit/s" if args.large else "a small GPT, no rate limit"
    print(f"\n{HOSTS} hosts{' behind routers, and a hub' * args.nat}, {model}")
    header = ["system", "heartbeat timeout", "calm step, s", "event", "times", "median pause, s"]
    print_table([*header, "longest pause, s", "steps lost in all", "steps during a transfer"], rows)
    if any(row[0] == "thinwire" and row[-2] != 0 for row in rows):
        raise SystemExit("thinwire lost a step, or did not recover")


if __name__ == "__main__":
    main()
