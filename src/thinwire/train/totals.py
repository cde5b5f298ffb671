"""The counts that a run carries through checkpoints, and hands to joiners."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass
class Totals:
    """One worker's, over the whole run, through restarts."""

    step: int = 0
    skipped_steps: int = 0  # of those, for an inf or NaN
    tokens: int = 0  # of all workers
    seconds: float = 0.0
    bytes_sent: int = 0
    seconds_waited: float | None = 0.0

    @property
    def traffic(self) -> tuple[int, float]:
        return self.bytes_sent, self.seconds_waited or 0.0

    def follow(self, clock: float, traffic: tuple[float, float]) -> None:
        """Takes the leader's counts, so that the record goes on from them if this worker comes to lead."""
        self.seconds = max(self.seconds, clock)
        self.bytes_sent, self.seconds_waited = round(traffic[0]), traffic[1]

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
