"""What rank 0 keeps on disk, so that after a restart it does not begin a second run beside its first."""

import contextlib
import hmac
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from thinwire.comm.transport.control import ControlLink
from thinwire.elastic.membership.view import Member, View

logger = logging.getLogger(__name__)


class LastRun:
    """The last member list that a process at this address saw.

    Attributes:
        view: as an earlier process left it, until this one finds a run. None if that run has ended.
    """

    def __init__(self, address: str, secret: bytes) -> None:
        home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
        name = hmac.digest(secret, address.encode(), "sha256").hex()[:16]  # another secret is another run
        self.path = Path(os.path.expanduser(home), "thinwire", f"run-{name}.json")  # noqa: PTH111 (never raises)
        self._address, self._is_kept = address, True
        self.view: View | None = None
        with contextlib.suppress(OSError, ValueError):
            self.view = View.from_json(json.loads(self.path.read_bytes()))

    @property
    def addresses(self) -> set[str]:
        return {voter.address for voter in self.view.voters} if self.view else set()

    def survivors(self, links: Mapping[str, ControlLink]) -> list[Member]:
        """The voters that may be going on with that run. Too few of them to be a quorum cannot."""
        if self.view is None or not self.path.exists():
            return []

        def has_ended(voter: Member) -> bool:
            link = links.get(voter.address, ControlLink())
            return link.is_vacant or link.refusal is not None or link.peer not in (None, voter.id)

        voters = [
            voter for voter in self.view.voters if voter.address != self._address and not has_ended(voter)
        ]
        return voters if self.view.is_quorum([voter.id for voter in voters]) else []

    def record(self, view: View, own_id: str) -> None:
        self.view = None
        if not self._is_kept:
            return
        # A leave without a reason is the end of the program, which the others are reaching too.
        has_finished = any(e.member.id == own_id and e.kind == "left" and not e.reason for e in view.events)
        try:
            if has_finished or not view.members:
                self._is_kept = False
                self.path.unlink(missing_ok=True)
            else:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                (temporary := self.path.with_suffix(".new")).write_text(json.dumps(view.to_json()))
                temporary.replace(self.path)
        except OSError as error:
            self._is_kept = False
            logger.warning(
                "the member list cannot be kept on disk, so if this worker restarts while it is cut off, it "
                "trains alone until the others reach it: %s",
                error,
            )
