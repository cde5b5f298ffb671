"""An MkDocs hook: a line `<!-- help: thinwire train -->` becomes what that command's `--help` prints."""

import contextlib
import importlib
import io
import os
import re
from typing import Any
from unittest import mock

MARK = re.compile(r"^<!-- help: (.+) -->$", re.M)


def help_of(command: str) -> str:
    """`command` is `thinwire ...` or `python -m MODULE`."""
    match command.split():
        case ["thinwire", *words]:
            module = "thinwire.cli.main"
        case ["python", "-m", module, *words]:
            pass
        case _:
            raise ValueError(f"{command!r} is not a command of thinwire")
    text = io.StringIO()
    with (
        mock.patch.dict(os.environ, COLUMNS="88"),
        contextlib.redirect_stdout(text),
        contextlib.suppress(SystemExit),
    ):
        importlib.import_module(module).main([*words, "--help"])
    if not text.getvalue().startswith("usage:"):
        raise ValueError(f"`{command} --help` printed no help")
    return text.getvalue()


def on_page_markdown(markdown: str, **_: Any) -> str:
    return MARK.sub(lambda mark: f"```text\n{help_of(mark[1])}```", markdown)
