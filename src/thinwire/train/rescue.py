"""A last checkpoint from a replica that has lost its quorum, or too many of the others."""

import contextlib
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from thinwire.checkpoint import folder, save
from thinwire.comm import run_on_all
from thinwire.comm.shards import local
from thinwire.errors import CheckpointError, ExchangeError
from thinwire.train.folder import RESCUE_PREFIX, RunFolder
from thinwire.train.job import Job


def rescue(run: RunFolder, job: Job, extra: dict[str, Any]) -> str:
    """Adds a snapshot and removes none, since others may be saving to the same folder. Says how it went."""

    def on_shards(action: Callable[[], Any]) -> list[Any]:
        return run_on_all(job.replica, "the last checkpoint", action, CheckpointError)

    try:
        if not all(on_shards(lambda: all(local(p).isfinite().all() for p in job.model.parameters()))):
            return "The model has diverged, so the last checkpoint stands"
        if any(on_shards(lambda: _is_news(run, job))):
            staging = run.checkpoint / on_shards(lambda: RESCUE_PREFIX + uuid.uuid4().hex[:8])[0]
            try:
                save(staging, job.model, job.optimizer, extra=extra, group=job.replica)
                if any(on_shards(lambda: _is_news(run, job))):  # still
                    name = max(
                        on_shards(lambda: folder.new_snapshot_name(folder.next_serial(run.checkpoint)))
                    )
                    on_shards(lambda: _publish(run, staging, name))
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except (CheckpointError, ExchangeError) as error:
        return f"It could not be saved ({error}), so the last checkpoint stands"
    return f"{run.checkpoint} holds that state or a later one"


def _is_news(run: RunFolder, job: Job) -> bool:
    """Not if another survivor has saved this step, or a majority has gone further without us."""
    saved = 0
    for snapshot in folder.snapshots(run.checkpoint):
        with contextlib.suppress(OSError, ValueError):  # it is being written, or removed
            saved = max(saved, folder.Manifest.read(snapshot).step or 0)
    return (job.applied_steps or 0) > saved


def _publish(run: RunFolder, staging: Path, name: str) -> None:
    run.outdate_results()
    for snapshot in folder.snapshots(staging):
        with contextlib.suppress(FileNotFoundError):  # another shard on this disk was first
            snapshot.rename(run.checkpoint / name)
