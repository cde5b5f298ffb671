"""Dataclass fields that are the source of a command's flags."""

from dataclasses import Field, field, fields
from typing import Any


def option(default: Any, help: str, *, least: float = 0, **argument: Any) -> Any:
    """`least` bounds a number, and `argument` is for argparse's `add_argument`."""
    kind = {"action": "store_true"} if default is False else {"type": type(default)}
    if "default" not in help and default is not None and default is not False:
        help += f" (default: {default})"
    return field(default=default, metadata={"argument": {**kind, "help": help, **argument}, "least": least})


def options_of(kind: Any) -> list[Field[Any]]:
    """The fields that `option` made."""
    return [entry for entry in fields(kind) if entry.metadata]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
