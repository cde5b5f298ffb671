"""What comes of an exchange, and how the shards of a replica come to one decision."""

from typing import Any, TypedDict, cast

from torch import Tensor

from thinwire._utils.hashing import hash_tensors
from thinwire.comm.site import Site

# Each part makes those before it void.
_PARTS = ("levels", "non_finite", "outdated", "weights_hashes", "facts", "agree_again")


class Decision(TypedDict, total=False):
    """It is the same on all members, and has one of these parts."""

    agree_again: bool
    facts: list[dict[str, Any]]  # by rank, if they differ
    weights_hashes: list[int]  # by rank, if they differ
    outdated: list[int]  # the ranks whose gradients changed after an overlapped backward pass
    non_finite: list[int]  # the ranks that had an inf or NaN
    levels: list[Tensor]  # by bucket. The two below come with it
    top_level: int
    has_gradient: bytes  # bit i is for the i-th parameter that votes


def concur(decision: Decision, workers: Site, topic: str) -> tuple[Decision | None, list[int]]:
    """Each shard has its own vote, but all apply theirs or none does.

    Returns the decision that overrules the votes, if any, and a hash of each worker's result.
    """
    gravity = next(index for index, part in enumerate(_PARTS) if part in decision)
    rows = workers.gather([gravity, hash_tensors(decision.get("levels", ())) >> 1])
    hashes, worst = [row[1] for row in rows], max(row[0] for row in rows)
    if worst == 0:
        return None, hashes
    objections = list(filter(None, workers.share(topic, decision if gravity == worst else None)))
    if "non_finite" in objections[0]:
        return Decision(non_finite=sorted({rank for one in objections for rank in one["non_finite"]})), hashes
    return cast(Decision, objections[0]), hashes
