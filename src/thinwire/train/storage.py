"""Resumes a job from its run folder, and writes its checkpoints, metrics and results there."""

import contextlib
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from thinwire._utils.hashing import hash_json
from thinwire._utils.shards import local
from thinwire.checkpoint import DiskError, load, save
from thinwire.checkpoint import folder as checkpoints
from thinwire.comm import run_on_all
from thinwire.errors import CheckpointError, ExchangeError, InputError, NoCheckpointError, warn
from thinwire.train.coordinator import Coordinator
from thinwire.train.folder import RESCUE_PREFIX, RunFolder
from thinwire.train.job import Job
from thinwire.train.launcher.mesh import naming_lost_workers
from thinwire.train.metrics import MetricsLog
from thinwire.train.run_record import RunRecord


class Storage:
    """Every worker makes each call. A fixed run ends when its disk fails, and an elastic one goes on."""

    def __init__(self, job: Job, folder: RunFolder, coordinator: Coordinator) -> None:
        self._job, self.folder, self._coordinator = job, folder, coordinator
        self._is_elastic = job.group.is_elastic
        self._metrics = MetricsLog(folder, job.record)
        self._has_stepped = False

    def resume(self) -> bool:
        """Takes the folder, and loads its checkpoint into the job. Returns whether there was one."""
        job, folder, coordinator = self._job, self.folder, self._coordinator
        coordinator.on_leader(lambda: folder.claim(job.record()), InputError)
        if self._is_elastic and coordinator.leads:
            folder.share()
        if folder.overwrite or not job.group.is_member:  # a joiner gets its state from a member
            return False
        try:
            extra = load(folder.checkpoint, job.model, job.optimizer)
        except NoCheckpointError:
            coordinator.on_leader(lambda: folder.check_restart(job.save_every), InputError)
            return False
        except CheckpointError as error:
            problem = f"cannot resume from {folder.checkpoint}: {error}. To start again"
            raise CheckpointError(str(folder.refusal(problem))) from error
        if (saved := RunRecord.from_extra(extra)) is None or saved.program != folder.program.name:
            raise folder.refusal(f"{folder.checkpoint} is from another program, or from a later thinwire")
        job.resume(extra, saved)
        folder.require_same_run(saved, job.record())
        for name, value in job.record().options.items():
            before = saved.options.get(name, value)
            if name not in folder.program.data_options and hash_json(before) != hash_json(value):
                warn(f"the run goes on with {folder.program.spell(name)} {value}, where it had {before}")
        if job.scaler is not None and extra["scaler"]:
            job.scaler.load_state_dict(extra["scaler"])
        self._metrics.recent.extend(extra.get("rows", ()))
        return True

    def has_results(self) -> bool:
        """Whether the leader's folder has the results of the newest checkpoint."""
        group = self._job.group
        return group.share("the results", self.folder.has_current_results())[0] and group.is_member

    def begin(self) -> None:
        """Writes run.json and the metrics so far. A fixed run whose disk fails had better end at once."""
        write = self._metrics.try_writing_up_to if self._is_elastic else self._metrics.write_up_to
        self._coordinator.on_leader(lambda: write(self._job.totals.step, self._coordinator.number))

    def add_row(self, row: dict[str, Any]) -> None:
        """Keeps a step's row, which may still change until `write_metrics`."""
        self._metrics.recent.append(row)
        if self._is_elastic and not self._has_stepped:  # only now, so that a refused joiner leaves no trace
            with self._outliving_the_disk():
                self.folder.share()
                self.folder.outdate_results()  # which no leader would do on this host
        self._has_stepped = True

    def write_metrics(self) -> None:
        if self._coordinator.leads:
            self._metrics.try_writing_up_to(self._job.totals.step, self._coordinator.number)

    def save(self, *, is_last: bool) -> None:
        job = self._job
        self._coordinator.on_leader(self._outliving_the_disk()(self.folder.outdate_results))
        if not job.group.is_member:
            return
        try:
            save(self.folder.checkpoint, job.model, job.optimizer, extra=self._extra())
        except DiskError as error:
            if is_last or not self._is_elastic:
                raise
            warn(f"step {job.totals.step} was not saved, and the run goes on: {error}")
        job.after_save()

    def rescue(self) -> str:
        """Saves a replica that has lost its quorum or too many of the others, and says how that went.

        It adds a snapshot and removes none, since others may be saving to the same folder.
        """
        job, checkpoint = self._job, self.folder.checkpoint

        def on_shards(action: Callable[[], Any]) -> list[Any]:
            return run_on_all(job.replica, "the last checkpoint", action, CheckpointError)

        def publish(staging: Path, name: str) -> None:
            self.folder.outdate_results()
            for snapshot in checkpoints.snapshots(staging):
                with contextlib.suppress(FileNotFoundError):  # another shard on this disk was first
                    snapshot.rename(checkpoint / name)

        try:
            if not all(on_shards(lambda: all(local(p).isfinite().all() for p in job.model.parameters()))):
                return "The model has diverged, so the last checkpoint stands"
            if any(on_shards(self._is_ahead_of_the_folder)):
                staging = checkpoint / on_shards(lambda: RESCUE_PREFIX + uuid.uuid4().hex[:8])[0]
                extra = {**self._extra(), "rows": list(self._metrics.recent)}
                try:
                    save(staging, job.model, job.optimizer, extra=extra, group=job.replica)
                    if any(on_shards(self._is_ahead_of_the_folder)):  # still
                        names = on_shards(
                            lambda: checkpoints.new_snapshot_name(checkpoints.next_serial(checkpoint))
                        )
                        on_shards(lambda: publish(staging, max(names)))
                finally:
                    shutil.rmtree(staging, ignore_errors=True)
        except (CheckpointError, ExchangeError) as error:
            return f"It could not be saved ({error}), so the last checkpoint stands"
        return f"{checkpoint} holds that state or a later one"

    def _is_ahead_of_the_folder(self) -> bool:
        """Not if another survivor has saved this step, or a majority has gone further without us."""
        saved = 0
        for snapshot in checkpoints.snapshots(self.folder.checkpoint):
            with contextlib.suppress(OSError, ValueError):  # it is being written, or removed
                saved = max(saved, checkpoints.Manifest.read(snapshot).step or 0)
        return (self._job.applied_steps or 0) > saved

    def write_results(self, summary: dict[str, Any]) -> None:
        job = self._job

        @naming_lost_workers()
        def write() -> None:
            job.export(self.folder.path)
            if job.group.rank % job.exporters == 0:
                self._metrics.write_up_to(job.totals.step, self._coordinator.number)
                self.folder.finish(summary)

        self._coordinator.write_results(write, job.exporters)

    def close(self) -> None:
        self._metrics.close()
        self.folder.release()

    def _extra(self) -> dict[str, Any]:
        scaler = self._job.scaler
        return {**self._job.extra(), "scaler": {} if scaler is None else scaler.state_dict()}

    @contextlib.contextmanager
    def _outliving_the_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._is_elastic:
                raise
            warn(f"{error}. The run goes on")
