"""The witness that the launcher of an elastic run hosts, so that a local pair survives either crash."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from thinwire._utils.console import complain, say
from thinwire.comm.transport.addresses import split_address
from thinwire.elastic import Witness
from thinwire.elastic.settings import Limits
from thinwire.errors import InputError, ThinwireError

_POLL_SECONDS = 0.05


@contextlib.contextmanager
def local_witness(
    address: str, workers: int, limits: Limits, has_begun: Callable[[], bool]
) -> Iterator[None]:
    """Votes in a thread, for the run that `workers` local workers begin at `address`."""
    done, host = threading.Event(), address.rpartition(":")[0]
    has_found_run = threading.Event()
    heartbeat_timeout, timeout = limits.heartbeat_timeout, limits.timeout

    def serve() -> None:
        while not has_begun():  # the time that the workers take to start is not part of `timeout`
            if done.wait(_POLL_SECONDS):
                return
        try:
            with Witness(address, listen=host, heartbeat_timeout=heartbeat_timeout, timeout=timeout) as voter:
                has_found_run.set()
                _vote_while_useful(voter, workers, done)
        except (ThinwireError, InputError, OSError) as error:
            if not has_found_run.is_set() and not done.is_set():  # later, the workers say what went wrong
                complain(f"this run has no witness: {error}")

    thread = threading.Thread(target=serve, name="thinwire-witness", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(heartbeat_timeout if has_found_run.is_set() else 0)


def _vote_while_useful(voter: Witness, voters: int, done: threading.Event) -> None:
    """Among three hosts, a second vote on this one would make it the host that the run cannot lose."""
    host = split_address(voter.address)[0]
    elsewhere: set[str] = set()
    while not done.is_set() and not voter.wait(_POLL_SECONDS):
        for event in voter.take_events():
            member, has_joined = event.member, event.kind == "joined"
            if member.address != voter.address:
                voters += 1 if has_joined else -1
            if has_joined and split_address(member.address)[0] != host:
                elsewhere.add(member.id)
            else:
                elsewhere.discard(member.id)
        if elsewhere and voters > 2:
            say("the launcher's witness leaves, so that the run can outlive this machine")
            return
