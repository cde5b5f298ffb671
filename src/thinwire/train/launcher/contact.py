"""Asks a run about itself before any slow work, so that a join that cannot work says why at once."""

import time
from typing import Any

from thinwire._utils.console import complain
from thinwire.elastic import inquire
from thinwire.errors import ExchangeError

_SECONDS_TO_FIRST_NOTICE = 3.0
_SECONDS_FOR_A_SLOW_ANSWER = 15.0
_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_FOR_A_DESCRIPTION = 3.0  # a run gives it just after it has begun


def reach(address: str, timeout: float) -> dict[str, Any]:
    """The report of the process there, once it is in a run or is a hub. Raises what waiting cannot mend.

    It keeps trying for `timeout` seconds, since a joiner may start before the run, and says why meanwhile.
    """
    deadline, patience, told = time.monotonic() + timeout, _SECONDS_TO_FIRST_NOTICE, set()
    while True:
        try:
            report = inquire(address, timeout=max(1.0, min(patience, deadline - time.monotonic())))
        except ExchangeError as error:
            obstacle = str(error).rstrip(".")
        else:
            if not (obstacle := _obstacle(address, report)):
                return report
        if time.monotonic() >= deadline:
            raise ExchangeError(f"gave up after --timeout {timeout:g} s: {obstacle}")
        if (kind := "".join(filter(str.isalpha, obstacle))) not in told:  # the seconds in it may differ
            told.add(kind)
            complain(f"{obstacle}. This command keeps trying for up to {timeout:g} s")
        patience = _SECONDS_FOR_A_SLOW_ANSWER
        time.sleep(_SECONDS_BETWEEN_TRIES)


def find_run(address: str, timeout: float) -> dict[str, Any] | None:
    """The report of the run there, whose description is {} if it gives none. None at an idle hub."""
    report, began = reach(address, timeout), time.monotonic()
    while report["run"] is not None and report["description"] is None:
        if time.monotonic() - began > _SECONDS_FOR_A_DESCRIPTION:
            return {**report, "description": {}}
        time.sleep(0.2)
        report = reach(address, timeout)
    return None if report["run"] is None else report


def _obstacle(address: str, report: dict[str, Any]) -> str:
    if report["run"] is None and not report["is_hub"]:
        return f"the run at {address} has not begun, as the workers that begin it are still starting"
    workers = [member for member in report["members"] if member["number"] >= 0]
    # Nobody could send a joiner the state. After a crash a hub gives that run up by itself, in seconds.
    if report["run"] is not None and report["is_hub"] and all(member["is_lost"] for member in workers):
        return (
            f"the hub at {address} has lost touch with all its run's workers. If this lasts and they are "
            "gone for good, as after a power cut, start the hub again and do what it says"
        )
    return ""
