"""A voter that does not train."""

import time
from typing import Self

from thinwire.comm.transport.addresses import Endpoint
from thinwire.elastic.membership.lifecycle import find_run, leave_run
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Event
from thinwire.elastic.settings import POLL_SECONDS, Limits
from thinwire.errors import ExchangeError, ThinwireError


class Witness:
    """A third vote on the member list, with which a pair survives the crash of either worker.

    It sees no tensors. Its arguments are those of `ElasticGroup`, and it returns once it has found the run.
    """

    def __init__(
        self,
        address: str,
        *,
        secret: str | None = None,
        listen: str | None = None,
        heartbeat_timeout: float = Limits.heartbeat_timeout,
        timeout: float = Limits.timeout,
    ) -> None:
        limits = Limits(heartbeat_timeout=heartbeat_timeout, timeout=timeout)
        endpoint = Endpoint.choose(address, listen, secret, is_first=False)
        self._membership = Membership(endpoint, limits, shards=None)
        self._membership.reviewers = [self._offer]
        self.address = self._membership.address
        self._last_in_touch = time.monotonic()
        find_run(self._membership)

    @property
    def is_voter(self) -> bool:
        """Whether its vote counts at present."""
        return self._membership.is_voter

    def wait(self, seconds: float | None = None) -> bool:
        """Returns whether the run has ended, at the latest after `seconds`. Raises if it is out of reach."""
        membership, began = self._membership, time.monotonic()
        with membership.changed:
            while membership.view is not None and membership.view.members:
                if membership.failure is not None:
                    raise membership.failure
                if seconds is not None and time.monotonic() - began >= seconds:
                    return False
                membership.changed.wait(POLL_SECONDS)
        return True

    def take_events(self) -> list[Event]:
        """The changes of members since the last call."""
        return self._membership.take_events()

    def close(self) -> None:
        self._membership.reviewers = []
        self._membership.status.offers_to_witness = False
        leave_run(self._membership, "")
        self._membership.stop(ThinwireError("this witness is closed"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _offer(self) -> None:
        """Only while it hears everyone, or a member that cannot reach it would drop it again."""
        membership = self._membership
        if membership.view is None or not membership.view.members:
            self._last_in_touch = time.monotonic()
            return
        hears_all = not membership.peers.not_in_touch(membership.view)
        if hears_all or membership.is_voter:
            self._last_in_touch = time.monotonic()
        elif time.monotonic() - self._last_in_touch > membership.limits.timeout:
            membership.stop(ExchangeError(f"the run was out of reach for {membership.limits.timeout:g} s"))
        if membership.status.offers_to_witness != hears_all:
            membership.status.offers_to_witness = hears_all
            membership.announce()
