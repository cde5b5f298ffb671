"""Parses the command line, and turns every expected failure into one line."""

import argparse
import io
import itertools
import os
import sys
from collections.abc import Sequence

from thinwire import __version__
from thinwire._utils.console import printable, route_notices
from thinwire._utils.processes import exit_status
from thinwire.cli import chat, plan, run, status, witness
from thinwire.cli.info import info
from thinwire.cli.report import report
from thinwire.train.flags import Parser, add_flag, flag, options_of
from thinwire.train.lm import TrainOptions, sample, train

# The headings of `thinwire train --help`, each under the name of its first option.
_TRAIN_SECTIONS = {
    "data": "the data and the run",
    "text_column": "a table's columns, if they have unusual names",
    "model": "the model",
    "optimizer": "the optimizer",
    "sync_interval": "for --optimizer local without --bits",
    "eval_every": "validation and saving",
    "workers": "this machine's workers",
    "elastic": "an elastic run, which machines may join and leave",
}


def _build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="thinwire", description="Train PyTorch models across slow links.")
    parser.add_argument("--version", action="version", version=f"thinwire {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    _add_train_flags(add("train", "train a language model on text, on one machine or several"))
    run.add_flags(add("run", "run your script or a recipe on this machine, as a member of an elastic run"))
    witness.add_flags(add("witness", "be the hub of an elastic run, or a third vote on who its members are"))
    status.add_flags(add("status", "show the step, the loss and the members of an elastic run"))
    drawing = add("report", "draw the loss of runs against steps, time and bytes, as one HTML file")
    drawing.add_argument("folders", nargs="+", metavar="DIR", help="the folders of up to 10 runs")
    drawing.add_argument(
        "--out", default="report.html", metavar="FILE", help="the file to write (default: report.html)"
    )
    chat.add_flags(add("chat", "talk to a chat model, such as the result of a fine-tune"))
    _add_sample_flags(add("sample", "continue a text with the model or checkpoint of `thinwire train`"))
    plan.add_flags(add("plan", "recommend a method for a model and machines, and print their commands"))
    add("info", "print versions, devices and the kernel in use")
    return parser


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    sections = {name: parser.add_argument_group(title) for name, title in _TRAIN_SECTIONS.items()}
    section: argparse._ActionsContainer = parser
    for option in options_of(TrainOptions):
        section = sections.get(option.name, section)
        add_flag(section, option, flag)


def _add_sample_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the --out of a run, which may still be training")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    parser.add_argument("--length", type=int, default=300, help="tokens to generate (default: 300)")
    parser.add_argument(
        "--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: 0.8)"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the random draws (default: 0)")


def main(argv: Sequence[str] | None = None) -> int:
    route_notices(show=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return exit_status(lambda: _run(sys.argv[1:] if argv is None else argv))


def _run(argv: Sequence[str]) -> int:
    args = _build_parser().parse_args(argv)
    try:
        match args.command:
            case "train":
                return train(vars(args), ["-m", "thinwire", *argv])
            case "run":
                return run.run(args)
            case "sample":
                pieces = sample(args.folder, args.prompt, args.length, args.temperature, args.seed)
                for text in itertools.chain([args.prompt], pieces, ["\n"]):
                    print(printable(text, keep="\n\t"), end="", flush=True)
            case "chat":
                chat.chat(args)
            case "status":
                status.status(args)
            case "plan":
                plan.plan(args)
            case "report":
                report(args.folders, args.out)
            case "witness":
                witness.witness(args)
            case "info":
                info()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
