"""A seeded soak: 3 to 5 workers train a small GPT on text through kills, freezes and joins. Needs root.

The seed fixes each event's kind, its victim and its place in the run. It lands at a random moment of a
step, or of the recovery or join before it, and waits only while it would cost the quorum. Those that
are still waiting near the end are left out. A freeze is SIGSTOP until the others have dropped the worker,
and then SIGCONT, so that it joins again. Any worker may be hit, the first too, except that two others are
only ever frozen: their resources are compared early and late in the run.

The calm run has the same initial weights, stream of data and number of tokens, and as many workers as
the soak had on average. Both take their learning rate from the tokens dealt, not from the step. Batches
that a lost worker had drawn count as dealt, so that losing them counts against the soak.

With --nat each worker is behind a router of its own, and all traffic goes through a hub, which is never hit.
Its resources are compared too.

With --step-seconds they stream under "auto" in place of the vote, at speeds from 1 to 1/4. The calm run then
has the first four of those speeds.

Exits non-zero if an invariant in the table fails.
"""

import argparse
import itertools
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from harness import slowlink
from harness import soak_checks as checks
from harness.common import print_table
from harness.host_network import homes_and_hub, open_places
from harness.host_workers import Controller, Record, Worker, on_hosts, preload, start_hub
from harness.soak_worker import BATCH_SIZE, CONTEXT, LAYERS, Job, resources, train

from thinwire.data.corpus import write_tokens

FEWEST, FOUNDERS, HOSTS = 3, 4, 5
STEPS_AN_EVENT, CLOSING_STEPS = 14, 150  # the last joiner must get in before the run ends
HANG_SECONDS = 30
SPEEDS = (1, 1 / 2, 1 / 4, 1, 1 / 2)


@dataclass
class Fault:
    victim: Worker
    step: int  # the run's, at that moment
    thaws_after: float | None  # None for a kill
    began: float = field(default_factory=time.monotonic)


class Run:
    """A run of `founders` workers, and what the controller knows of it from their logs."""

    def __init__(self, controller: Controller, job: Job, founders: int, has_hub: bool = False) -> None:
        self._controller, self._job = controller, job
        self.hub = start_hub(controller) if has_hub else None
        self.hub_samples: list[Record] = []  # like a worker's records, but taken from outside
        self.running = {
            host: controller.start(host, train, job=job, founders=founders) for host in range(founders)
        }
        self.front: Record = {"step": 0, "dealt": 0, "hosts": [], "time": time.monotonic()}
        self.seconds_frozen = 0.0
        self._thawed_at: dict[Worker, float] = {}
        self.events: Counter[str] = Counter()
        self._unsettled: list[Fault] = []  # whose victims may still be in the list of members

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Meanwhile it follows the logs, thaws whoever is due, and ends the soak at a crash or a hang."""
        while True:
            self._follow_logs()
            if condition():
                return
            codes = [worker.process.exitcode for worker in self.running.values()]
            if any(codes) or (self.hub and self.hub.process.exitcode):
                raise SystemExit(f"a worker crashed\n{self._controller.report()}")
            if time.monotonic() - self.front["time"] > HANG_SECONDS:
                raise SystemExit(f"a hang: no step for {HANG_SECONDS} s\n{self._controller.report()}")
            if stuck := next(filter(self._is_stuck, self.running.values()), None):
                stuck.signal(signal.SIGUSR1)
                time.sleep(1)
                raise SystemExit(f"a hang: {stuck.name} takes no step\n{stuck.output}")
            time.sleep(0.02)

    def join(self, host: int) -> None:
        self._await_event(lambda: all(fault.victim.host != host for fault in self._unsettled))
        self.running[host] = self._controller.start(host, train, job=self._job, founders=None)
        self.events["joins"] += 1

    def strike(self, host: int, frozen_for: float | None) -> None:
        self._await_event(lambda: self._can_spare(host))
        victim = self.running[host]
        if frozen_for is None:
            self.running.pop(host).kill()
        else:
            victim.signal(signal.SIGSTOP)
        self.events["kills" if frozen_for is None else "freezes"] += 1
        self.events["faults that overlapped another"] += bool(self._unsettled)
        self.events["faults of the oldest member"] += self.front["hosts"][0] == host
        self.events["faults of a joiner"] += host not in self.front["hosts"]
        self._follow_logs()
        self._unsettled.append(
            Fault(victim, self.front["step"], frozen_for and time.monotonic() + frozen_for)
        )

    def finish(self) -> list[Worker]:
        survivors = list(self.running.values())
        self.wait_until(lambda: all(worker.process.exitcode == 0 for worker in survivors))
        return survivors

    def _await_event(self, is_allowed: Callable[[], bool]) -> None:
        self.wait_until(lambda: is_allowed() or self.front["dealt"] >= self._job.windows)
        if self.front["dealt"] >= self._job.windows:
            raise SystemExit(f"the tokens ran out before the events did\n{self._controller.report()}")

    def _is_stuck(self, worker: Worker) -> bool:
        if worker.process.exitcode == 0 or any(fault.victim is worker for fault in self._unsettled):
            return False
        since = max(worker.started_at, worker.last.get("time", 0), self._thawed_at.get(worker, 0))
        return time.monotonic() - since > 2 * HANG_SECONDS

    def _can_spare(self, host: int) -> bool:
        """Whether the members that are well would outnumber all that may be listed and are not."""
        struck = {fault.victim.host for fault in self._unsettled}
        return host not in struck and len(set(self.front["hosts"]) - struck - {host}) > len(struck) + 1

    def _follow_logs(self) -> None:
        for worker in self.running.values():
            for record in worker.records[-2:]:  # the very last may hold the validation loss
                if record.get("step", 0) > self.front["step"]:
                    self.front = record
                    if self.hub and record["dealt"] < self._job.windows and self.hub.process.is_alive():
                        self.hub_samples.append({**record, "resources": resources(self.hub.process.pid)})
        for fault in list(self._unsettled):
            # A step that was in flight may still have the victim's ballot, or admit it.
            is_out = self.front["step"] > fault.step + 2 and fault.victim.host not in self.front["hosts"]
            if is_out and time.monotonic() >= (fault.thaws_after or 0):
                fault.victim.signal(signal.SIGCONT)
                self._thawed_at[fault.victim] = time.monotonic()
                self.seconds_frozen += time.monotonic() - fault.began if fault.thaws_after else 0
                self._unsettled.remove(fault)


def disturb(run: Run, job: Job, events: int) -> list[Worker]:
    """Returns the workers that were never killed."""
    generator = random.Random(job.seed)
    spared = generator.sample(range(1, FOUNDERS), 2)
    span = job.windows - CLOSING_STEPS * FOUNDERS * BATCH_SIZE
    for place in sorted(generator.uniform(1, span) for _ in range(events)):
        run.wait_until(lambda place=place: run.front["dealt"] >= place)
        if run.front["dealt"] > (span + job.windows) / 2:  # recoveries have put the events behind
            break
        time.sleep(generator.uniform(0, 0.05))  # or it would always come early in a step
        size = len(run.running)
        weights = {"freeze": 1, "kill": size - FEWEST, "join": HOSTS - size}
        [kind] = generator.choices(list(weights), list(weights.values()))
        if kind == "join":
            run.join(generator.choice([host for host in range(HOSTS) if host not in run.running]))
        elif kind == "kill":
            run.strike(generator.choice(sorted(set(run.running) - set(spared))), None)
        else:
            frozen_for = job.heartbeat_timeout * generator.uniform(1.0, 1.3)
            run.strike(generator.choice(sorted(run.running)), frozen_for)
    return [run.running[host] for host in spared]


def soak(job: Job, events: int, logs: Path | None, nat: bool) -> list[checks.Check]:
    with on_hosts((homes_and_hub if nat else open_places)(HOSTS), logs and logs / "soak") as controller:
        run = Run(controller, job, FOUNDERS, has_hub=nat)
        veterans = disturb(run, job, events)
        survivors = run.finish()
        histories = [*map(checks.steps_of, veterans), *[run.hub_samples] * nat]
        steps = {r["step"]: r for worker in controller.workers for r in checks.steps_of(worker)}
        size = statistics.mean(len(record["hosts"]) for record in steps.values())
        times = sorted(r["time"] for worker in controller.workers for r in checks.steps_of(worker))
        gap = max(later - earlier for earlier, later in itertools.pairwise(times))
        if job.step_seconds:
            workers, faults = controller.workers, run.events["kills"] + run.events["freezes"]
            goodput = checks.check_goodput(workers, run.seconds_frozen, faults)
            of_method = [checks.check_flights(workers), goodput]
        else:
            of_method = list(checks.check_steps(controller.workers))
        found = [
            checks.Check("no hang or crash", f"at most {gap:.2f} s between steps", gap <= HANG_SECONDS),
            *of_method,
            checks.check_survivors(survivors),
            *checks.check_resources(histories, round(size)),
        ]
        loss = survivors[0].last["validation_loss"]
    print(f"\nseed {job.seed}: " + ", ".join(f"{count} {kind}" for kind, count in sorted(run.events.items())))
    calm_size = FOUNDERS if job.step_seconds else round(size)
    print(f"{job.windows * CONTEXT:,} tokens in {times[-1] - times[0]:.0f} s, to a loss of {loss:.4f}")
    print(f"{size:.2f} members on average, {calm_size} in the calm run")
    show(found)  # the calm run takes as long again
    with on_hosts(open_places(HOSTS), logs and logs / "calm") as controller:
        calm_loss = Run(controller, job, calm_size).finish()[0].last["validation_loss"]
    show([of_loss := checks.check_loss(loss, calm_loss)])
    return [*found, of_loss]


def show(results: list[checks.Check]) -> None:
    rows = [(check.name, check.found, "yes" if check.holds else "NO") for check in results]
    print_table(["invariant", "found", "holds"], rows)
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", nargs="+", default=[], help="by default, Python's own help topics")
    parser.add_argument("--events", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--heartbeat-timeout", type=float, default=1.0)
    parser.add_argument("--nat", action="store_true", help="each worker behind a router, with a hub")
    parser.add_argument("--steps-an-event", type=int, default=STEPS_AN_EVENT)
    parser.add_argument("--step-seconds", type=float, default=0.0, help="of the fastest worker that streams")
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the workers' logs")
    args = parser.parse_args()
    slowlink.clean_up_on_sigterm()
    preload()
    windows = (args.events * args.steps_an_event + CLOSING_STEPS) * FOUNDERS * BATCH_SIZE
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens")
        job = Job(tokens, windows, args.seed, args.heartbeat_timeout, args.step_seconds, SPEEDS, args.layers)
        write_tokens(job.tokens, args.data, CONTEXT)
        results = soak(job, args.events, args.logs, args.nat)
    if not all(check.holds for check in results):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
