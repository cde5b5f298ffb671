"""Checksums at load. Workers that read the same bytes of the same file share the work of hashing them."""

import socket
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from thinwire._utils.hashing import hash_json
from thinwire.checkpoint.participants import Participants


class PendingChecksums:
    """What this worker relies on, and nobody has verified yet."""

    def __init__(self) -> None:
        self._pending: dict[str, tuple[int, Callable[[], None]]] = {}

    def add(self, path: Path, part: str, nbytes: int, verify: Callable[[], None]) -> None:
        """`part` says which bytes of the file `verify` hashes, and what it expects of them."""
        stat = path.stat()  # equal paths on two hosts may be two copies, of which one is damaged
        file = [socket.gethostname(), path.name, stat.st_dev, stat.st_ino, stat.st_ctime_ns]
        self._pending[f"{hash_json([file, part]):x}"] = nbytes, verify

    def run_after(self, participants: Participants, action: Callable[[], None]) -> None:
        """Runs `action`, and then the checks that it added on any worker, each on just one of them."""

        def collect() -> dict[str, int]:
            action()
            return {key: nbytes for key, (nbytes, _) in self._pending.items()}

        def verify_ours() -> None:
            for key in ours:
                self._pending[key][1]()

        claims = participants.run(collect)
        ours = _divide(claims)[participants.group.rank]
        if any(claims):
            participants.run(verify_ours)
        self._pending.clear()


def _divide(claims: list[dict[str, int]]) -> list[list[str]]:
    """Gives each check to the least busy of the workers that need it."""
    claimants = defaultdict(list)
    for rank, theirs in enumerate(claims):
        for key in theirs:
            claimants[key].append(rank)
    shares: list[list[str]] = [[] for _ in claims]
    loads = [0] * len(claims)
    for key, ranks in sorted(claimants.items(), key=lambda item: len(item[1])):
        rank = min(ranks, key=loads.__getitem__)
        shares[rank].append(key)
        loads[rank] += claims[rank][key]
    return shares
