"""Entering and leaving a run, for workers and witnesses alike."""

import logging
import time

from thinwire.comm.agreement import describe_workers
from thinwire.comm.site import Site
from thinwire.comm.transport.addresses import Endpoint
from thinwire.elastic.membership.protocol import Membership
from thinwire.elastic.membership.view import Member
from thinwire.elastic.settings import POLL_SECONDS, Limits
from thinwire.errors import ExchangeError, InputError, MismatchError, ThinwireError

logger = logging.getLogger(__name__)


def create_membership(
    address: str,
    rank: int | None,
    world_size: int | None,
    limits: Limits,
    secret: str | None,
    listen: str | None,
    site: Site,
) -> Membership:
    """A worker's, from the arguments of `ElasticGroup`. All the shards of `site` must call it."""
    founder = None
    if rank is not None or world_size is not None:
        if not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
            raise InputError(f"rank must be from 0 to world_size - 1, not {rank!r} of {world_size!r}")
        founder = [rank * site.size + site.index, world_size * site.size]
    leads = site.index == 0  # the other shards may be on the same machine
    endpoint = Endpoint.choose(address, listen, secret, is_first=leads and rank == 0, takes_port=leads)
    membership = Membership(endpoint, limits, founder, site.size)
    membership.status.shard = site.index
    replica = site.share("ElasticGroup()", [membership.id, membership.address])
    membership.other_shards = [Member(*shard) for shard in replica if shard[0] != membership.id]
    return membership


def find_run(membership: Membership) -> None:
    """Starts the control thread, and waits until the run has begun. After an error it is stopped."""
    deadline = time.monotonic() + membership.limits.timeout
    seen: set[int] = set()  # ranks. Those that came may give up just before we do
    has_told = False
    membership.channel.start()
    try:
        with membership.changed:
            while membership.view is None:
                _check_welcome(membership)
                seen.update(status.founder[0] for _, status in membership.peers.healthy() if status.founder)
                if (obstacle := _last_run_in_the_way(membership)) and not has_told:
                    has_told = True
                    logger.warning("waiting to join: %s", obstacle)
                if time.monotonic() > deadline:
                    if obstacle:
                        raise ExchangeError(f"gave up after {membership.limits.timeout:g} s: {obstacle}")
                    raise _nobody_came(membership, seen)
                membership.changed.wait(POLL_SECONDS)
            if (shards := membership.view.shards) != (membership.shards or shards):
                raise MismatchError(f"a replica is {shards} workers in the run, and {membership.shards} here")
    except BaseException:
        membership.stop(ThinwireError("the run never began"))
        raise


def leave_run(membership: Membership, reason: str) -> None:
    """Takes part in choosing the list without us, so that the quorum shrinks."""
    limits = membership.limits
    with membership.changed:
        membership.proposer.leave_reason = membership.proposer.leave_reason or reason
        membership.announce()
        # Long enough for a last result to arrive, but without a quorum there is nothing to wait for.
        deadline = time.monotonic() + limits.timeout
        while membership.is_voter and not membership.lack_of_quorum() and time.monotonic() < deadline:
            membership.changed.wait(POLL_SECONDS)
        # Until the others know that list, they may need our vote to find it.
        deadline = time.monotonic() + limits.heartbeat_timeout
        while not membership.is_stopped and _has_news(membership) and time.monotonic() < deadline:
            membership.changed.wait(POLL_SECONDS)


def _has_news(membership: Membership) -> bool:
    ours = membership.status
    return any(status.run and status.epoch < ours.epoch for _, status in membership.peers.healthy())


def _last_run_in_the_way(membership: Membership) -> str | None:
    if membership.last_run is None or not (survivors := membership.survivors):
        return None
    return (
        f"the run that began at {membership.address} may be going on among workers that cannot be reached: "
        f"{', '.join(map(str, survivors))}. If they are gone for good, delete {membership.last_run.path} to "
        "begin a new run"
    )


def _check_welcome(membership: Membership) -> None:
    for address in membership.endpoint.contacts:
        if (link := membership.channel.links.get(address)) and link.refusal:
            raise MismatchError(f"cannot join: the process at {address} {link.refusal}")
    if (ours := membership.status.founder) is None:
        return
    for member, status in membership.peers.healthy():
        if status.founder and status.founder[0] == 0 and status.founder[1] != ours[1]:
            raise InputError(
                f"world_size is {ours[1]} here, and {status.founder[1]} on rank 0 ({member.address})"
            )


def _nobody_came(membership: Membership, seen: set[int]) -> ExchangeError:
    waited, founder = f"{membership.limits.timeout:g} s", membership.status.founder
    if founder and founder[0] == 0:
        missing = [rank for rank in range(1, founder[1]) if rank not in seen]
        cause = (
            f"{describe_workers(missing)} of {founder[1]} never came" if missing else "a worker came and went"
        )
        return ExchangeError(f"the run at {membership.address} did not begin within {waited}: {cause}")
    contacts = ", ".join(membership.endpoint.contacts)
    if seen:
        return ExchangeError(
            f"the run at {contacts} did not begin within {waited}: some of its ranks never came"
        )
    if any(link.peer for link in membership.channel.links.values()):
        return ExchangeError(
            f"the process at {contacts} did not call back within {waited}: can it reach {membership.address}?"
        )
    return ExchangeError(
        f"nobody answered at {contacts} within {waited}. If that worker has gone, join through the address "
        "of another member"
    )
