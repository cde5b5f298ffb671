"""Under "auto", the step at which all members land a flight that none can land by itself.

They are at different steps, and none may wait for another's training thread, which could be in a collective
of the loop's own. So the background threads settle it: each promises a step that its member has yet to pass.
"""

import threading

import torch

from thinwire.comm import Group


class Meeting:
    """Of one flight, which left after `step`."""

    def __init__(self, step: int) -> None:
        self._lock, self._passed, self._promise = threading.Lock(), step, 0

    def propose(self, group: Group) -> int:
        """In the background. Returns the latest of the members' promises."""
        with self._lock:
            self._promise = self._promise or self._passed + 1
        return int(group.all_gather(torch.tensor([self._promise], device="cpu"))().max())

    def call_off(self) -> None:
        """A try of the flight called for it, and the one that counted did not."""
        with self._lock:
            self._promise = 0

    def may_pass(self, step: int) -> bool:
        """On the training thread. If not, it must first hear of the flight, which is as good as done."""
        with self._lock:
            if 0 < self._promise <= step:
                return False
            self._passed = max(self._passed, step)
            return True
