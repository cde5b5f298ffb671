"""`thinwire witness`: a member that does not train. With no address to call, it is a hub."""

import argparse
import logging
import signal

from thinwire._utils.console import say
from thinwire.elastic import Witness
from thinwire.elastic.settings import Limits
from thinwire.errors import InputError
from thinwire.train.flags import add_flag, flag, options_of
from thinwire.train.launcher import LaunchOptions
from thinwire.train.launcher.contact import reach
from thinwire.train.launcher.meeting import check_joiner, invite, open_meeting
from thinwire.train.launcher.notices import Notices


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address",
        nargs="?",
        metavar="HOST:PORT",
        help="a reachable member of the run to witness. Without it, this is a hub at which a run can begin",
    )
    parser.add_argument(
        "--listen",
        metavar="HOST[:PORT]",
        help="where to accept connections; 0.0.0.0 or [::] is every interface (default: a free port on the "
        "interface that leads to the run)",
    )
    add_flag(parser, next(entry for entry in options_of(LaunchOptions) if entry.name == "announce"), flag)
    parser.set_defaults(announce=None)
    for name, default, meaning in (
        ("--heartbeat-timeout", Limits.heartbeat_timeout, "seconds of silence; give the workers' value"),
        ("--timeout", LaunchOptions.timeout, "seconds to wait for a run that is out of reach"),
    ):
        parser.add_argument(name, type=float, default=default, help=f"{meaning} (default: {default:g})")


def witness(args: argparse.Namespace) -> None:
    """Returns when the run ends."""
    if args.address is None and args.listen is None:
        raise InputError("give the HOST:PORT of a member, or to be the hub of a new run, --listen HOST:PORT")
    limits = Limits(heartbeat_timeout=args.heartbeat_timeout, timeout=args.timeout)
    Notices().install()
    logging.getLogger("thinwire").setLevel(logging.INFO)  # a leave without a reason is an event too
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a clean leave shrinks the quorum
    if args.address is None:
        _host(args.listen, args.announce, limits)
    else:
        check_joiner(args.address, args.listen, args.announce)
        reach(args.address, limits.timeout)
        with _witness(args.address, args.listen, args.announce, limits) as voter:
            say(f"witnessing the run at {args.address} from {voter.address}")
            voter.wait()
    say("the run has ended")


def _host(listen: str, announce: str | None, limits: Limits) -> None:
    with open_meeting(None, listen, announce) as meeting:
        join = ["--join", meeting.address]
        lines = [["train", *join, "--data", "PATH"], ["run", *join, "SCRIPT"]]
        while True:
            with _witness(None, meeting.listen, meeting.announce, limits) as hub:
                say(f"this is the hub at {meeting.address}. The first machine to join begins the run")
                invite(lines, shows_secret=meeting.made_secret)
                hub.wait()
                # A worker that leaves with a reason has failed, or was sent away, before the run's end.
                reasons = [event.reason for event in hub.take_events() if not event.member.is_witness]
            if not (hub.was_abandoned or any(reasons[-1:])):
                return
            say("the run has lost all its workers. One that comes back resumes it from its checkpoint")


def _witness(address: str | None, listen: str | None, announce: str | None, limits: Limits) -> Witness:
    return Witness(
        address,
        listen=listen,
        announce=announce,
        heartbeat_timeout=limits.heartbeat_timeout,
        timeout=limits.timeout,
    )
