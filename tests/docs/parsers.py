"""Gives a command line to the parser of the program that it starts."""

import importlib
import itertools
import re

import pytest
from torch.distributed import run as torchrun

from tests.docs.blocks import ROOT
from thinwire._utils.processes import RESTARTS_VARIABLE
from thinwire.cli import main as cli
from thinwire.cli import run
from thinwire.comm.transport.addresses import split_address
from thinwire.recipes import auto_train, builders
from thinwire.recipes import neox_options as neox
from thinwire.train.lm import TrainOptions


class Parsed(Exception):
    """Ends a recipe before it loads anything."""


def split_variables(words):
    """The assignments that begin a command, and the rest of it."""
    words = words[words[0] == "export" :]
    assignments = list(itertools.takewhile(re.compile(r"[A-Z_]+=").match, words))
    return dict(word.split("=", 1) for word in assignments), words[len(assignments) :]


def check_thinwire(words, workers):
    arguments = cli._build_parser().parse_args(words)
    if arguments.command == "train":
        options = TrainOptions.from_flags(vars(arguments))
        assert (workers or options.local_workers) % options.shard == 0
    if arguments.command == "run" and (script := run.read_arguments(arguments)[1])[0] == "-m":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(RESTARTS_VARIABLE, "0")
            check_module(script[1], script[2:])
    for address in filter(None, (vars(arguments).get(name) for name in ("address", "join"))):
        split_address(address)


def check_module(name, words, workers=None):
    def stop(*_):
        raise Parsed

    if name == "thinwire":
        check_thinwire(words, workers)
    elif name == "thinwire.recipes.auto_train":
        auto_train.methods_for(auto_train.parse(words), workers or 1)
    elif name == "thinwire.recipes.finetune_neox":
        neox.parse(words)
    else:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
            patch.setattr(builders, "build_config", stop)
            importlib.import_module(name).main(words)


def check(words):
    """Raises if a program of this project would refuse the command."""
    match split_variables(words)[1]:
        case ["thinwire", *rest]:
            check_module("thinwire", rest)
        case ["python", "-m", name, *rest] if name.startswith("thinwire"):
            check_module(name, rest)
        case ["torchrun", *rest]:
            job = torchrun.parse_args(rest)
            if job.module:
                workers = int(job.nnodes.partition(":")[0]) * int(job.nproc_per_node)
                check_module(job.training_script, job.training_script_args, workers)
        case ["docker", "run", *rest]:
            check(rest[rest.index("thinwire") :])  # the image, whose entry point has the same name
        case ["docker", "build", *_] | ["useradd", *_]:  # they name an image and a user
            pass
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["python", script, *rest] | [script, *rest] if script.startswith("benchmarks/"):
            # Its parser lies behind imports of the peers, and a script may borrow another's flags.
            source = "".join(path.read_text() for path in (ROOT / "benchmarks").rglob("*.py"))
            flags = [word for word in rest if re.fullmatch(r"--[\w-]+", word)]
            assert (ROOT / script).is_file() and [f for f in flags if f'"{f}"' not in source] == []
        case other:
            assert not any(re.match(r"thinwire($|\.)", word) for word in other), f"cannot check {other}"
