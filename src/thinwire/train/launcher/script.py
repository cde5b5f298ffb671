"""Runs a user's script, or a recipe, on this machine as one voter of an elastic run."""

import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from thinwire._utils.console import complain, say
from thinwire._utils.processes import FAILED, INTERRUPTED, REFUSED
from thinwire.elastic.settings import MIN_WORKERS_VARIABLE
from thinwire.errors import InputError
from thinwire.train.launcher import script_worker
from thinwire.train.launcher.contact import reach
from thinwire.train.launcher.machine import STORE_PREFIX, run_machine
from thinwire.train.launcher.meeting import invite, open_meeting
from thinwire.train.launcher.options import LaunchOptions
from thinwire.train.launcher.supervisor import Supervisor

_STOPPED = {INTERRUPTED, 128 + signal.SIGTERM, -signal.SIGINT, -signal.SIGTERM}
_SECONDS_TO_MAKE_A_GROUP = 120.0
_PRIVATE_FLAGS = ("--hub_token", "--hub-token")  # of the recipes and of Hugging Face's trainers


def run_script(options: LaunchOptions, words: Sequence[str]) -> int:
    """Returns the exit status. `words` are as for Python: a script or `-m` and a module, then arguments."""
    if words[0] != "-m" and not Path(words[0]).exists():
        raise InputError(f"{words[0]}: there is no such script. For a module, put -m before its name")
    options.check_machine()
    least = str(options.min_workers or "")
    variables = {MIN_WORKERS_VARIABLE: least} if least else None
    with (
        tempfile.TemporaryDirectory(prefix="thinwire-", ignore_cleanup_errors=True) as scratch,
        Supervisor(options, [script_worker.__file__, str(options.timeout), *words]) as supervisor,
        open_meeting(options.join, options.listen, options.announce) as meeting,
    ):
        if meeting.join and reach(meeting.join, options.timeout)["run"] is not None:
            say(f"joining {meeting.join}")
        else:
            if meeting.join:
                say(f"the hub {meeting.join} has no run yet, so the first machine that is ready begins one")
            # At a hub, the machine that pastes the line may be the one that begins the run.
            limit = ["--min-workers", least] if least and meeting.join else []
            line = ["run", "--join", meeting.address, *limit, *_without_tokens(words)]
            invite([line], shows_secret=meeting.made_secret)
            if options.limits.min_workers > 1:
                say(f"the first step waits for {least} machines")
        reminder = threading.Timer(_SECONDS_TO_MAKE_A_GROUP, _say_if_alone, [Path(scratch)])
        reminder.start()
        try:
            statuses = run_machine(supervisor, meeting, Path(scratch), _is_crash, variables)
        finally:
            reminder.cancel()
        if not any(statuses):
            _say_if_alone(Path(scratch))
    if statuses and not any(statuses):
        return 0
    if supervisor.is_stopping or _STOPPED.intersection(statuses):
        return INTERRUPTED
    first = REFUSED if REFUSED in statuses else next(filter(None, statuses), FAILED)
    return first if first > 0 else FAILED


def _say_if_alone(scratch: Path) -> None:
    if not any(scratch.glob(f"{STORE_PREFIX}*")):
        complain(
            "the script has not called thinwire.ElasticGroup.from_env() or thinwire.init_process_group(). "
            "Until it does, each worker runs alone, and no other machine takes part"
        )


def _is_crash(statuses: Sequence[int]) -> bool:
    """Not if any worker has finished, was refused or was asked to stop."""
    return not {0, REFUSED, *_STOPPED}.intersection(statuses)


def _without_tokens(words: Sequence[str]) -> Iterator[str]:
    """The line is for other people."""
    for before, word in zip(["", *words], words, strict=False):
        if word.partition("=")[0] not in _PRIVATE_FLAGS and before not in _PRIVATE_FLAGS:
            yield word
