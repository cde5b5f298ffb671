"""`thinwire run`: a script or a recipe on this machine, as one voter of an elastic run."""

import argparse

from thinwire.errors import InputError
from thinwire.train.flags import add_flag, flag, options_of
from thinwire.train.launcher import LaunchOptions
from thinwire.train.launcher.notices import Notices
from thinwire.train.launcher.script import run_script

_AS_FOR_TRAIN = ("join", "listen", "announce", "min_workers", "max_restarts")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]"
    for entry in options_of(LaunchOptions):
        if entry.name in _AS_FOR_TRAIN:
            add_flag(parser, entry, flag)
    parser.add_argument(
        "--workers", type=int, help="processes to start on this machine (default: one for each GPU, or 1)"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=LaunchOptions.timeout,
        help=f"seconds to wait for the run, and for workers to stop (default: {LaunchOptions.timeout:g})",
    )
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module, as a recipe is")
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="the script and its arguments. It must give its optimizer the group from "
        "thinwire.init_process_group() or thinwire.ElasticGroup.from_env(), as the recipes do",
    )


def run(args: argparse.Namespace) -> int:
    """Returns the exit status."""
    Notices(show_events=False).install()
    return run_script(*read_arguments(args))


def read_arguments(args: argparse.Namespace) -> tuple[LaunchOptions, list[str]]:
    """The launcher's options, and the words for Python."""
    if not (words := args.words[args.words[:1] == ["--"] :]):
        raise InputError("name a script, or -m and a module (see `thinwire run --help`)")
    given = {
        name: value for name, value in vars(args).items() if name in (*_AS_FOR_TRAIN, "workers", "timeout")
    }
    return LaunchOptions(**given, elastic=True, runs_a_script=True), ["-m"] * args.module + words
