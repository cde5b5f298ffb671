"""The invariants of a soak, judged from the workers' own logs."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.host_workers import Record, Worker

# Growth from early to late that still counts as flat. A leak of one descriptor or thread in every
# 30 events of a full soak exceeds it.
ALLOWED_GROWTH = {"memory, MiB": 10, "descriptors": 2, "threads": 2}
EARLY, LATE = (0.1, 0.35), (0.75, 1.0)


class Check(NamedTuple):
    name: str
    found: str
    holds: bool


def steps_of(worker: Worker) -> list[Record]:
    return [record for record in worker.records if "step" in record]


def stints(workers: Sequence[Worker]) -> list[list[Record]]:
    """The steps of each membership, from an admission to a loss or to the end."""
    return [
        list(records)
        for worker in workers
        for _, records in itertools.groupby(steps_of(worker), key=lambda record: record["number"])
    ]


def check_steps(workers: Sequence[Worker]) -> Iterator[Check]:
    memberships = stints(workers)
    last = max(stint[-1]["step"] for stint in memberships)
    jumps = sum(b["step"] != a["step"] + 1 for stint in memberships for a, b in itertools.pairwise(stint))
    versions: dict[int, set[tuple[str, int]]] = defaultdict(set)
    for stint in memberships:
        # Just before it is lost, a worker may apply a step that the others never see, and vote on again.
        for record in stint if stint[-1]["step"] == last else stint[:-1]:
            versions[record["step"]].add((record["weights"], record["dealt"]))
    missing = last - len(versions)
    idle = sum(versions[step] == versions[step - 1] for step in list(versions) if step - 1 in versions)
    found = f"{last} steps: {missing} missing, {jumps} repeated or skipped by a member, {idle} with no effect"
    yield Check("every step applied once", found, not (missing or jumps or idle))
    split = sum(len(seen) > 1 for seen in versions.values())
    found = f"{split} steps with two hashes, over {len(memberships)} memberships"
    yield Check("same weights and data position after every step", found, not split)


def check_flights(workers: Sequence[Worker]) -> Check:
    memberships, versions = stints(workers), defaultdict(set)
    for stint in memberships:
        # Just before it is lost, a worker may land a flight that the others never see, and fly again.
        for record in stint:
            if record["flights"] < stint[-1]["flights"]:
                versions[record["flights"]].add(record["weights"])
    split = sum(len(seen) > 1 for seen in versions.values())
    found = f"{split} of {len(versions)} flights with two hashes, over {len(memberships)} memberships"
    return Check("same anchors after every flight", found, not split)


def check_goodput(workers: Sequence[Worker], seconds_frozen: float, faults: int) -> Check:
    """A joiner's first step does not count, nor do a lost member's since the last flight but one."""
    memberships, worked = stints(workers), 0.0
    last = max(stint[-1]["step"] for stint in memberships)
    for stint in memberships:
        sent = math.inf if stint[-1]["step"] == last else stint[-1]["flights"] - 1
        worked += sum(record["worked"] for record in stint[1:] if record["flights"] < sent)
    lives = sum((worker.killed_at or worker.last["time"]) - worker.started_at for worker in workers)
    lives -= seconds_frozen
    found = f"{worked / lives:.1%}. The rest is {(lives - worked) / max(faults, 1):.1f} s for each fault"
    return Check("95% of the living workers' time in steps that count", found, worked >= 0.95 * lives)


def check_survivors(survivors: Sequence[Worker]) -> Check:
    hashes = {worker.last["final_weights"] for worker in survivors}
    return Check("identical survivors", f"{len(survivors)} workers: {', '.join(hashes)}", len(hashes) == 1)


def check_resources(histories: Sequence[list[Record]], size: int) -> Iterator[Check]:
    """Medians over steps with `size` members, since each peer rightly takes some descriptors."""

    def median(records: list[Record], name: str, span: tuple[float, float]) -> float:
        low, high = (share * records[-1]["dealt"] for share in span)
        alike = [
            r["resources"][name] for r in records if low <= r["dealt"] <= high and len(r["hosts"]) == size
        ]
        return statistics.median(alike) if alike else float("nan")

    for name, allowed in ALLOWED_GROWTH.items():
        pairs = [(median(records, name, EARLY), median(records, name, LATE)) for records in histories]
        found = ", ".join(f"{early:.0f} to {late:.0f}" for early, late in pairs)
        yield Check(f"{name}, early to late", found, all(late - early <= allowed for early, late in pairs))


def check_loss(chaotic: float, calm: float) -> Check:
    found = f"{chaotic:.4f} against {calm:.4f}: {chaotic / calm - 1:+.2%}"
    return Check("validation loss within 2% of the calm run's", found, abs(chaotic / calm - 1) <= 0.02)
