"""Parses the command line, and turns every expected failure into one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from thinwire import __version__
from thinwire._utils.console import complain, route_notices
from thinwire._utils.processes import INTERRUPTED
from thinwire.cli import plan
from thinwire.cli.info import info
from thinwire.cli.report import report
from thinwire.cli.sample import sample
from thinwire.cli.witness import witness
from thinwire.elastic.settings import Limits
from thinwire.errors import InputError, ThinwireError
from thinwire.train.elastic_launch import launch_elastic
from thinwire.train.elastic_worker import work_under_torchrun
from thinwire.train.launch import launch
from thinwire.train.options import TrainOptions
from thinwire.train.worker import join_torchrun, under_torchrun


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _build_parser() -> argparse.ArgumentParser:
    # Abbreviated flags would break whenever a new flag began alike.
    parser = _Parser(prog="thinwire", description="Train across slow links.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"thinwire {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    TrainOptions.add_flags(add("train", "train a language model on local workers, or under torchrun"))
    sampling = add("sample", "generate text from a trained model")
    sampling.add_argument("folder", metavar="DIR", help="the --out of a run")
    sampling.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    sampling.add_argument("--length", type=int, default=300, help="tokens to generate (default: 300)")
    sampling.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    sampling.add_argument("--seed", type=int, default=0, help="(default: 0)")
    voting = add("witness", "vote on the members of an elastic run, so that a pair survives either crash")
    voting.add_argument("address", metavar="HOST:PORT", help="any member of the run")
    voting.add_argument(
        "--listen", metavar="HOST[:PORT]", help="(default: a free port on the interface that leads there)"
    )
    for name, default, meaning in (
        ("--heartbeat-timeout", Limits.heartbeat_timeout, "the same as the workers'"),
        ("--timeout", TrainOptions.timeout, "seconds to wait for the run"),
    ):
        voting.add_argument(name, type=float, default=default, help=f"{meaning} (default: {default:g})")
    plan.add_flags(add("plan", "predict the memory, traffic and step time of each method"))
    drawing = add("report", "draw the loss of runs against steps, time and bytes, as one HTML file")
    drawing.add_argument("folders", nargs="+", metavar="DIR", help="the --out of a run")
    drawing.add_argument("--out", default="report.html", metavar="FILE", help="(default: report.html)")
    add("info", "print versions, devices and the kernel in use")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    route_notices(show=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        arguments = _build_parser().parse_args(argv)
        if arguments.command == "train":
            options = TrainOptions.from_values(vars(arguments))
            if options.is_elastic:
                return work_under_torchrun(options) if under_torchrun() else launch_elastic(options)
            return join_torchrun(options) if under_torchrun() else launch(options)
        if arguments.command == "sample":
            sample(
                arguments.folder, arguments.prompt, arguments.length, arguments.temperature, arguments.seed
            )
        elif arguments.command == "plan":
            plan.plan(arguments)
        elif arguments.command == "report":
            report(arguments.folders, arguments.out)
        elif arguments.command == "witness":
            witness(arguments.address, arguments.listen, arguments.heartbeat_timeout, arguments.timeout)
        else:
            info()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, ThinwireError, OSError) as error:
        complain(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
