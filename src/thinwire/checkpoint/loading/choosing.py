"""Which snapshot a load takes, when the workers' folders may differ."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from thinwire.checkpoint.format import folder
from thinwire.checkpoint.participants import Participants
from thinwire.comm import describe_workers
from thinwire.errors import CheckpointError, NoCheckpointError, warn


class ChosenSnapshot(NamedTuple):
    snapshot: Path
    donors: dict[int, int]  # for each rank that lacks it, one that has it and holds the same shards


class _Listing(NamedTuple):
    """One worker's folder."""

    ages: dict[str, list[int]]  # the serial and the step of each complete snapshot, oldest first
    is_elastic: bool  # the group is, or the one that saved the newest was
    shard_id: int  # equal on workers that hold the same shards
    problem: str | None  # why a folder with no complete snapshot is not simply empty


def choose_snapshot(
    path: Path, participants: Participants, find_shard_id: Callable[[], int], *, is_elastic: bool
) -> ChosenSnapshot:
    """The newest that all have. An elastic run goes on past a failed disk, so there it is the newest."""
    found: dict[str, Path] = {}
    incomplete: list[Path] = []

    def look() -> _Listing:
        if path.is_file() and not is_elastic:
            raise ValueError(f"{path} is a file: pass the folder that thinwire.save() wrote")
        shard_id = find_shard_id()
        try:
            for snapshot in [path] if folder.is_snapshot(path) else folder.snapshots(path):
                if folder.is_complete(snapshot):
                    found[snapshot.name] = snapshot
                    incomplete.clear()
                else:
                    incomplete.append(snapshot)
            copies = [] if found else folder.unfinished_copies(path)
        except OSError as error:
            return _Listing({}, is_elastic, shard_id, f"{path} could not be read: {error}")
        ages, has_lineage = {}, False
        for name, snapshot in found.items():
            ages[name] = [folder.serial_of(snapshot), 0]
            with contextlib.suppress(OSError, ValueError):  # it is reported if it is chosen
                manifest = folder.Manifest.read(snapshot)
                ages[name][1], has_lineage = manifest.step or 0, manifest.lineage is not None
        return _Listing(
            ages, is_elastic or has_lineage, shard_id, _describe_copy(copies[-1]) if copies else None
        )

    listings = [_Listing(*fields) for fields in participants.run(look)]
    name, donors = _agree(path, listings, incomplete)

    def give_notice() -> None:
        if (donor := donors.get(participants.group.rank)) is not None:
            warn(
                f"{path} lacks {name}, the newest snapshot, so this worker takes the state of worker "
                f"{donor}: its momentum, buffers and extra too. Random state is not restored"
            )
        elif (own_newest := list(found)[-1]) != name:
            warn(f"{found[own_newest]} is not complete on all workers, so {name} is loaded instead")
        elif copies := [snapshot for snapshot in incomplete if not folder.was_killed(snapshot)]:
            warn(
                f"{copies[-1]} is not complete on all workers: it has no {folder.MANIFEST} here, so {name} "
                "is loaded instead. If it is a copy, finish it and start again before the next save"
            )

    participants.run(give_notice)  # a filter may turn the warning into an error
    return ChosenSnapshot(found.get(name, path / name), donors)


def _agree(path: Path, listings: list[_Listing], incomplete: list[Path]) -> tuple[str, dict[int, int]]:
    ages = {name: age for listing in listings for name, age in listing.ages.items()}
    names = sorted(ages, key=lambda name: (ages[name], name), reverse=True)
    for name in names:
        if (donors := _donors(name, ages[name][1], listings)) is not None:
            return name, donors
    for rank, listing in enumerate(listings):
        if listing.problem is not None:
            raise CheckpointError(f"on worker {rank}: " * (len(listings) > 1) + listing.problem)
    if not names:
        if incomplete:
            warn(f"{incomplete[-1]} is what a killed save left, and no save before it had finished")
        raise NoCheckpointError(f"there is no complete checkpoint in {path}")
    lacking = [rank for rank, listing in enumerate(listings) if names[0] not in listing.ages]
    raise CheckpointError(
        f"{path / names[0] / folder.MANIFEST} is missing on {describe_workers(lacking)}, and no older "
        "snapshot is on all workers. A new host needs a copy of another host's folder."
    )


def _donors(name: str, step: int, listings: list[_Listing]) -> dict[int, int] | None:
    """None if some worker cannot have that snapshot."""
    holders = {each.shard_id: rank for rank, each in reversed(list(enumerate(listings))) if name in each.ages}
    may_send = any(listings[rank].is_elastic for rank in holders.values())
    donors = {}
    for rank, listing in enumerate(listings):
        if name not in listing.ages:
            # One that has come further is from another run, and the next save would remove it.
            is_ahead = any(theirs > step for _, theirs in list(listing.ages.values())[-1:])
            if not may_send or is_ahead or listing.shard_id not in holders:
                return None
            donors[rank] = holders[listing.shard_id]
    return donors


def _describe_copy(snapshot: Path) -> str:
    return (
        f"{snapshot / folder.MANIFEST} is missing, as after an unfinished copy, and there is no other "
        f"snapshot. Finish the copy, or to start afresh move {snapshot.name} away"
    )
