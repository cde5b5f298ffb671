"""Asks `thinwire plan` a question, in the words of its command line."""

import shlex

from thinwire.auto.plan.ranking import rank
from thinwire.cli import main as cli


def ranked(flags):
    arguments = cli._build_parser().parse_args(["plan", *shlex.split(flags)])
    return rank(cli.plan.read_question(arguments)[0])


def by_name(flags):
    return {run.name: run for run in ranked(flags)}
