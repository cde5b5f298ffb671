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
from thinwire.train.launcher import LaunchOptions
from thinwire.train.lm import TrainOptions, sample, train


def _build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="thinwire", description="Train across slow links.")
    parser.add_argument("--version", action="version", version=f"thinwire {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    training = add("train", "train a language model on local workers, or under torchrun")
    launching = training.add_argument_group("the workers")
    for option in options_of(TrainOptions):
        add_flag(launching if hasattr(LaunchOptions, option.name) else training, option, flag)
    sampling = add("sample", "generate text from a trained model")
    sampling.add_argument("folder", metavar="DIR", help="the --out of a run")
    sampling.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    sampling.add_argument("--length", type=int, default=300, help="tokens to generate (default: 300)")
    sampling.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    sampling.add_argument("--seed", type=int, default=0, help="(default: 0)")
    chat.add_flags(add("chat", "talk to a chat model, such as the result of a fine-tune"))
    run.add_flags(add("run", "run a script or a recipe on this machine, as one voter of an elastic run"))
    witness.add_flags(add("witness", "be the hub of an elastic run, or a third vote on its members"))
    status.add_flags(add("status", "show the step, the loss and the members of an elastic run"))
    plan.add_flags(add("plan", "recommend a method for a model and machines, and print their commands"))
    drawing = add("report", "draw the loss of runs against steps, time and bytes, as one HTML file")
    drawing.add_argument("folders", nargs="+", metavar="DIR", help="the --out or --output_dir of a run")
    drawing.add_argument("--out", default="report.html", metavar="FILE", help="(default: report.html)")
    add("info", "print versions, devices and the kernel in use")
    return parser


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
