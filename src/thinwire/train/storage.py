"""Resumes a job from its run folder, and writes its checkpoints, metrics and results there."""

import contextlib
from collections.abc import Iterator
from typing import Any

from thinwire._utils.hashing import hash_json
from thinwire.checkpoint import DiskError, load, save
from thinwire.errors import CheckpointError, InputError, NoCheckpointError, warn
from thinwire.train.coordinator import Coordinator
from thinwire.train.folder import RunFolder
from thinwire.train.job import Job
from thinwire.train.launcher.mesh import naming_lost_workers
from thinwire.train.metrics import MetricsLog
from thinwire.train.rescue import rescue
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
        """Saves without the other replicas, and says how that went."""
        return rescue(self.folder, self._job, {**self._extra(), "rows": list(self._metrics.recent)})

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
