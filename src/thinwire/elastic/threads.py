"""The short-lived threads of recoveries and transfers."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        work()
        # glibc gives each thread an arena that keeps what was freed, so each copy of the state would stay.
        if _trim is not None:
            _trim(0)

    thread = threading.Thread(target=run, name=name, daemon=True)
    with contextlib.suppress(RuntimeError):  # some versions of Python start none while they exit
        thread.start()
    return thread
