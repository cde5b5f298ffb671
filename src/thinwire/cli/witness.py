"""`thinwire witness`: a member that votes on the member list, and does not train."""

import logging
import signal

from thinwire._utils.console import say
from thinwire.elastic import Witness
from thinwire.train.launcher.notices import Notices


def witness(address: str, listen: str | None, heartbeat_timeout: float, timeout: float) -> None:
    """Returns when the run ends."""
    Notices().install()
    logging.getLogger("thinwire").setLevel(logging.INFO)  # a leave without a reason is an event too
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a clean leave shrinks the quorum
    with Witness(address, listen=listen, heartbeat_timeout=heartbeat_timeout, timeout=timeout) as voter:
        say(f"witnessing the run at {address} from {voter.address}")
        voter.wait()
    say("the run has ended")
