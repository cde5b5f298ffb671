"""A dataclass of options is the source of a program's flags, of their bounds, and of a run's record."""

import argparse
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, ClassVar, NoReturn, Self, get_args

from thinwire.errors import InputError

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # a new flag that began alike would break them

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def option(default: Any, help: str, *, least: float = 0, positive: bool = False, **argument: Any) -> Any:
    """A field with a flag. `least` or `positive` bounds a number, and `argument` is for `add_argument`."""
    if "default" not in help and type(default) in (int, float, str, tuple):
        help += f" (default: {default})"
    metadata = {"argument": {"help": help, **argument}, "least": least, "positive": positive}
    return field(default=default, metadata=metadata)


def options_of(kind: Any) -> list[Field[Any]]:
    """The fields that `option` made."""
    return [entry for entry in fields(kind) if entry.metadata]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flag(parser: argparse._ActionsContainer, entry: Field[Any], spell: Callable[[str], str]) -> None:
    """The field's annotation gives the type. A flag that is not given is left out of the parser's result."""
    kind = (*get_args(entry.type), entry.type)[0]
    switch = {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"} if kind is bool else {}
    names = dict.fromkeys((spell(entry.name), flag(entry.name)))
    arguments: dict[str, Any] = {"type": kind, **switch, **entry.metadata["argument"]}
    parser.add_argument(*names, default=argparse.SUPPRESS, **arguments)


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(text)  # argparse names the flag
    return _BOOLEANS[text.lower()]


@dataclass(frozen=True)
class Options:
    """The base of each program's options.

    Attributes:
        of_one_start: those that suit one machine or one start, and that a resume therefore does not inherit.
        limit: every number is below it.
    """

    of_one_start: ClassVar[Collection[str]] = ()
    limit: ClassVar[float] = math.inf

    @staticmethod
    def spell(name: str) -> str:
        """The flag of an option."""
        return f"--{name}"

    @classmethod
    def read_flags(cls, argv: Sequence[str], parser: Parser) -> dict[str, Any]:
        """Adds the flags to `parser`, and returns the values of those that were given."""
        for entry in options_of(cls):
            add_flag(parser, entry, cls.spell)
        return vars(parser.parse_args(argv))

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        """They come from flags and from a record."""
        if missing := [e.name for e in fields(cls) if e.default is MISSING and e.name not in values]:
            raise InputError(f"for a new run, these are required: {', '.join(map(cls.spell, missing))}")
        return cls(**{name: tuple(v) if isinstance(v, list) else v for name, v in values.items()})

    def __post_init__(self) -> None:
        for entry in options_of(self):
            value, name, bounds = getattr(self, entry.name), self.spell(entry.name), entry.metadata
            if not isinstance(value, int | float):
                continue
            if not bounds["least"] <= value < math.inf or (bounds["positive"] and not value):
                bound = "above 0" if bounds["positive"] else f"at least {bounds['least']}"
                finite = "finite and " * isinstance(value, float)
                raise InputError(f"{name} must be {finite}{bound}, not {value}")
            if value >= self.limit:
                raise InputError(f"{name} must be below {self.limit}, not {value}")

    @property
    def recorded(self) -> dict[str, Any]:
        """The options that a resume inherits."""
        return {name: value for name, value in vars(self).items() if name not in self.of_one_start}
