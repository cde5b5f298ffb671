"""The exit statuses of the commands, and a worker's place on its machine."""

import os
from collections.abc import Callable

from thinwire._utils.console import complain
from thinwire.errors import InputError, ThinwireError

FAILED, REFUSED, INTERRUPTED = 1, 2, 130  # exit statuses
RESTARTS_VARIABLE = "THINWIRE_RESTARTS"  # how often a launcher has started this machine's workers again


def is_first_on_host() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def under_thinwire_run() -> bool:
    """Whether this is one of a machine's workers, which are one voter and start again after a crash."""
    return RESTARTS_VARIABLE in os.environ


def exit_status(work: Callable[[], int], show: Callable[[str], None] = complain) -> int:
    """Runs a program's `work`, and turns each expected failure into one line and a status."""
    try:
        return work()
    except (InputError, ThinwireError, OSError) as error:
        show(f"error: {error}")
        return REFUSED if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
