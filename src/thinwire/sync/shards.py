"""Each shard of a replica has an exchange of its own, but all apply theirs or none does."""

from collections.abc import Callable
from typing import Any

from thinwire._utils.hashing import hash_tensors
from thinwire.comm import Group
from thinwire.comm.site import Site
from thinwire.exchange import Activity
from thinwire.sync.replica import Outcome

ExchangeOnce = Callable[[Group], Outcome]

_SEVERITY = ("result", "standings", "state_hashes", "facts", "agree_again", "calls")


def exchange_on_all_shards(exchange_once: ExchangeOnce, group: Group, site: Site) -> Outcome:
    """In a fixed group."""
    outcome = exchange_once(group)
    return outcome if site.size == 1 else _overruling(outcome, site)[0] or outcome


def round_on_all_shards(
    exchange_once: ExchangeOnce, run: Callable[[Callable[[Group, Group], Any]], Any]
) -> Outcome:
    """In an elastic group, whose `run` makes a round of an attempt."""
    own: list[Outcome] = []

    def attempt(everyone: Group, holders: Group) -> tuple[Outcome | None, list[int]]:
        own[:] = [exchange_once(holders)]
        # Each shard keeps its own result. The round only records that all have one.
        return (own[0], []) if everyone is holders else _overruling(own[0], Site([everyone]), with_hash=True)

    outcome: Outcome | None = run(attempt)[0]
    return own[0] if outcome is None else outcome


def _overruling(
    outcome: Outcome, shards: Site, *, with_hash: bool = False
) -> tuple[Outcome | None, list[int]]:
    """The outcome that overrules those of the shards, if any, and a hash of each one's result."""
    severity = next((index for index, part in enumerate(_SEVERITY) if part in outcome), 0)
    tensors = outcome["result"]["tensors"] if with_hash and "result" in outcome else []
    own = [severity, hash_tensors(tensors) >> 1, outcome.get("meeting", 0)]
    severities, hashes, meetings = zip(*shards.gather(own), strict=True)
    if not any(severities):
        return None, list(hashes)
    # Nobody is judged by an exchange that has no result, and JSON cannot hold the reports' bytes.
    told = {part: value for part, value in outcome.items() if part != "conduct"}
    worst = list(filter(None, shards.share(Activity.STEP, told if severity == max(severities) else None)))
    if "standings" in worst[0]:
        by_replica = zip(*(theirs["standings"] for theirs in worst), strict=True)
        worst[0]["standings"] = list(map(max, by_replica))
    if any(meetings):
        worst[0]["meeting"] = max(meetings)
    return worst[0], list(hashes)
