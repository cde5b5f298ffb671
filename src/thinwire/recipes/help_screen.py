"""`--help` shows a recipe's main flags on one screen, and `--help-all` shows every flag."""

import argparse
import functools
import itertools
import shutil
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from thinwire.train.flags import Parser

_NARROWEST, _WIDEST = 72, 110
_UNBROKEN = "\N{NO-BREAK SPACE}"


@dataclass(frozen=True)
class HelpScreen:
    """What `--help` prints.

    Attributes:
        recipe: the name of its module.
        summary: what it does.
        sections: the names of the flags under each title.
        rest: what else `--help-all` lists.
        wording: replaces a flag's own help, where a library's would fill the screen.
    """

    recipe: str
    summary: str
    sections: Mapping[str, Sequence[str]]
    rest: str
    wording: Mapping[str, str] = field(default_factory=dict)

    def parser(self, kind: type[Parser] = Parser, **settings: Any) -> Parser:
        """One that has both kinds of help. `kind` is given the settings."""
        names = {"prog": f"python -m thinwire.recipes.{self.recipe}", "usage": "%(prog)s [flags]"}
        parser = kind(**names, description=self.summary, add_help=False, **settings)
        unset: dict[str, Any] = {"dest": argparse.SUPPRESS, "default": argparse.SUPPRESS}
        parser.add_argument(
            "-h", "--help", action=_ShowScreen, nargs=0, const=self, help="Show the main flags.", **unset
        )
        parser.add_argument("--help-all", "--help_all", action="help", help="Show all flags.", **unset)
        return parser

    def lines(self, parser: argparse.ArgumentParser) -> Iterator[str]:
        width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)
        shown = itertools.chain(*self.sections.values())
        actions = {name: parser._option_string_actions[f"--{name}"] for name in shown}
        labels = {name: f"  --{name}{_placeholder(action)}  " for name, action in actions.items()}
        column = max(map(len, labels.values()))
        fill = functools.partial(textwrap.fill, width=width, break_on_hyphens=False)
        yield parser.format_usage()
        yield fill(self.summary)
        for title, names in self.sections.items():
            yield f"\n{title}:"
            for name in names:
                text = self.wording.get(name, actions[name].help or "") + _default(actions[name])
                text = fill(text, initial_indent=labels[name].ljust(column), subsequent_indent=" " * column)
                yield text.replace(_UNBROKEN, " ")
        yield "\n" + fill(f"--help-all adds {self.rest}.")


class _ShowScreen(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(*self.const.lines(parser), sep="\n")
        parser.exit()


def _placeholder(action: argparse.Action) -> str:
    if action.const is True:  # a switch needs a value only to be turned off
        return " BOOL" if action.default is True else ""
    if action.choices:
        return " " + "|".join(action.choices)
    text = "PATH" if action.dest.endswith(("_dir", "_file")) else "NAME"
    word = action.metavar or ("N" if action.type is int else "X" if action.type is float else text)
    return f" {word}" + " ..." * (action.nargs == "+")


def _default(action: argparse.Action) -> str:
    """An `option` has it in its help already, and -1 is how transformers says "none"."""
    is_unset = action.default is False or action.default in (None, -1, argparse.SUPPRESS)
    return "" if is_unset else f" (default:{_UNBROKEN}{action.default})"
