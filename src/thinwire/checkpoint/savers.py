"""Who still takes part in a save, as disks fail."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from thinwire.checkpoint.together import Together
from thinwire.errors import CheckpointError


class DiskError(CheckpointError):
    """A disk failed, and no snapshot was made. The older ones are intact, and training can go on."""


class Savers:
    """In an elastic group a replica whose disk fails drops out. In a fixed group all raise `DiskError`.

    Args:
        shards: the workers to a replica of an elastic group, or None.

    Attributes:
        ranks: those that are still in.
        problems: for each of the others, which path failed and why.
    """

    def __init__(self, together: Together, root: Path, shards: int | None) -> None:
        self._together, self._root, self._shards = together, root, shards
        self.rank, self.ranks = together.group.rank, list(range(together.group.size))
        self.problems: dict[int, str] = {}

    def run(self, action: Callable[[], Any]) -> dict[int, Any]:
        """Returns the results, which must be JSON, of those that are still in afterwards."""

        def attempt() -> tuple[Any, str | None]:
            try:
                return action() if self.rank in self.ranks else None, None
            except (OSError, SafetensorError) as error:
                return None, f"{self._root.absolute()} could not be written: {error}"

        results, problems = zip(*self._together.run(attempt), strict=True)
        for rank, problem in enumerate(problems):
            if problem is not None:
                self.drop(rank, f"on worker {rank}: {problem}" if len(problems) > 1 else problem)
        return {rank: results[rank] for rank in self.ranks}

    def drop(self, failed: int, problem: str) -> None:
        """The other shards go too: their old snapshot is of no use without its, nor is their new one."""
        self.problems[failed] = problem
        if self._shards is not None:
            for rank in self.ranks:
                if rank // self._shards == failed // self._shards:
                    self.problems.setdefault(rank, problem)
            self.ranks = [rank for rank in self.ranks if rank not in self.problems]
        if self._shards is None or not self.ranks:
            raise DiskError(f"no checkpoint was saved, and the last one stands: {problem}")
