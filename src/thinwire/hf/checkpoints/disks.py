"""Writing files once on each disk, whichever disk fails and whichever member dies meanwhile."""

import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from thinwire.checkpoint import DiskError
from thinwire.comm import Group
from thinwire.errors import first_line, warn

T = TypeVar("T")

TOPIC = "the writing of files"
_MARK = ".thinwire-"


def until_none_is_lost(group: Group, action: Callable[[], T]) -> T | None:
    """Repeats `action` until the members at its end are those at its start. A non-member gets None.

    Unlike under `group.together`, `action` may call the group itself.
    """
    if not group.is_elastic:
        return action()
    while group.is_member:
        members = group.numbers
        result = action()
        group.share(TOPIC, None)
        if group.numbers == members and group.is_member:
            return result
    return None


def problem_of(path: Path, write: Callable[[], object]) -> str | None:
    """Runs `write`. A failure is returned, so that this worker stays in step with the others."""
    try:
        write()
    except Exception as error:  # torch, safetensors and tokenizers each have their own for a full disk
        return f"{path.absolute()} could not be written: {first_line(error) or type(error).__name__}"
    return None


def write_on_each_disk(group: Group, folder: Path, write: Callable[[], object]) -> None:
    """Every member calls it, and the first of those that see one `folder` runs `write`."""

    def attempt() -> list[list[str | None]]:
        is_writer = is_first_on_its_disk(group, folder)
        return group.share(TOPIC, [problem_of(folder, write)] if is_writer else [])

    if (outcomes := until_none_is_lost(group, attempt)) is not None:
        report_problems(group, [problem for outcome in outcomes for problem in outcome])


def report_problems(group: Group, problems: list[str | None]) -> None:
    """Takes one entry for each disk. An elastic group needs one disk to work, and a fixed one needs all."""
    found = list(dict.fromkeys(filter(None, problems)))
    if found and (all(problems) or not group.is_elastic):
        raise DiskError(found[0])
    for problem in found:
        warn(f"on one machine, {problem}. The others have saved, and the run goes on")


def is_first_on_its_disk(group: Group, folder: Path) -> bool:
    """Also if it cannot write there at all, which it then finds out as a writer."""
    return group.together(TOPIC, lambda members: _sees_no_earlier_mark(members, folder)) and group.is_member


def _sees_no_earlier_mark(members: Group, folder: Path) -> bool:
    """Every member leaves an empty file in `folder`. Those that see each other's share a disk."""
    own = folder / f"{_MARK}{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        own.touch()
    try:
        names = members.share(TOPIC, own.name)
        marks = {path.name for path in folder.glob(f"{_MARK}*")}
        is_first = marks.isdisjoint(names[: members.rank])
        # Alone, it may be a dropped worker that sees the members' marks.
        for name in marks.difference(names) if is_first and members.size > 1 else ():
            _remove(folder / name)  # of a worker that was killed here
        members.share(TOPIC, None)  # all have looked
        return is_first
    finally:
        _remove(own)


def _remove(mark: Path) -> None:
    with contextlib.suppress(OSError):
        mark.unlink()
