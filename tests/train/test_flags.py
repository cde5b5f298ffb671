"""Flags, bounds and records from one dataclass."""

from dataclasses import MISSING, dataclass

import pytest

from thinwire.errors import InputError
from thinwire.train.flags import Options, Parser, option


@dataclass(frozen=True)
class Example(Options):
    of_one_start, limit = ("on_cpu",), 100

    files: tuple[str, ...] = option(MISSING, "to read", nargs="+")
    max_steps: int | None = option(None, "the length", least=1)
    rate: float = option(0.5, "the rate", positive=True)
    on_cpu: bool = option(False, "a switch")


def parse(words):
    return Example.from_values(Example.read_flags(words.split(), Parser(prog="example")))


def test_only_the_flags_that_are_given_are_read_with_the_types_of_their_fields():
    assert Example.read_flags(["--max_steps", "3", "--on_cpu"], Parser()) == {"max_steps": 3, "on_cpu": True}
    assert parse("--files 1 b --max-steps 3 --on_cpu False") == Example(("1", "b"), 3, 0.5, False)


def test_the_record_has_the_defaults_and_not_what_belongs_to_one_start():
    assert parse("--files a --on_cpu").recorded == {"files": ("a",), "max_steps": None, "rate": 0.5}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "required: --files"),
        ("--files a --max_steps 0", "--max_steps must be at least 1, not 0"),
        ("--files a --max_steps 100", "--max_steps must be below 100"),
        ("--files a --max_steps 1.5", "invalid int value"),
        ("--files a --rate 0", "--rate must be finite and above 0"),
        ("--files a --rate inf", "--rate must be finite"),
        ("--files a --rate nan", "--rate must be finite"),
        ("--files a --on_cpu maybe", "invalid boolean value: 'maybe'"),
        ("--files a --max 3", "unrecognized arguments: --max"),
    ],
)
def test_a_bad_flag_is_named(words, cause):
    with pytest.raises(InputError, match=cause):
        parse(words)
