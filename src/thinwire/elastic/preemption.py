"""Turns SIGTERM, whose default is a sudden death, into an exit during which open groups leave cleanly."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from thinwire._utils import system

_EXIT_STATUS = 128 + signal.SIGTERM
_users: set[object] = set()
_holds = 0
_is_pending = False
was_signalled = False
has_failed = False  # `thinwire run` sets it when a script ends with an error, before its groups close


def reason_to_leave() -> str:
    """For a group that is closed without one. Empty at a program's proper end, which also ends a hub."""
    if was_signalled:
        return "it was asked to stop"  # a launcher passes Ctrl-C on as SIGTERM
    return "it met an error" if has_failed or isinstance(sys.exception(), Exception) else ""


def exit_on_sigterm(user: object) -> None:
    """A program that handles SIGTERM itself keeps its handler, and its groups leave when it exits."""
    _users.add(user)
    if _on_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _handle)


def release_sigterm(user: object) -> None:
    _users.discard(user)
    if not _users:
        _restore_default()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts the exit off, so that a `finally` that saves never sees half a step."""
    global _holds, _is_pending
    if not _on_main_thread():
        yield
        return
    _holds += 1
    try:
        yield
    finally:
        _holds -= 1
    if _is_pending and not _holds:
        _is_pending = False
        raise SystemExit(_EXIT_STATUS)


def _handle(*_: Any) -> None:
    global _is_pending, was_signalled
    was_signalled = True
    if not _holds:
        raise SystemExit(_EXIT_STATUS)
    _is_pending = True


def _restore_default() -> None:
    if _on_main_thread() and signal.getsignal(signal.SIGTERM) is _handle:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


system.after_fork(_restore_default)  # a pool ends its workers with SIGTERM
