"""Checkpoints and models that are whole at every instant, and verified before a resume reads them."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from thinwire.checkpoint import DiskError, durable, replacing_model
from thinwire.comm import Group, resolve_group, run_on_all
from thinwire.errors import CheckpointError, NoCheckpointError, warn
from thinwire.hf import folders
from thinwire.hf.elastic.seat import Seat
from thinwire.hf.mixin_base import TrainerMixin, overriding
from thinwire.hf.writing import (
    TOPIC,
    is_first_on_its_disk,
    problem_of,
    report_problems,
    until_none_is_lost,
    write_on_each_disk,
)
from thinwire.train.pretrained import saving_on_any_rank

logger = logging.getLogger(__name__)


class CheckpointMixin(TrainerMixin):
    """The first worker on each disk writes a hidden draft, which becomes `checkpoint-N` once it is whole.

    It works with any optimizer. If an elastic group loses a member meanwhile, the writing starts again.
    """

    _draft: Path | None = None  # while a checkpoint is being written: what stands in for the output folder

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        group, root, checkpoint = resolve_group(self.group), self.args.output_dir, resume_from_checkpoint
        if checkpoint and not group.is_member:
            logger.warning("this worker joins a run and takes its state, so it reads no checkpoint")
            checkpoint = None
        if checkpoint is True and (checkpoint := folders.newest_checkpoint(root, group)) is None:
            raise NoCheckpointError(f"there is no complete checkpoint in {root}")
        path = self._resumed_from = Path(checkpoint) if checkpoint else None
        if path is not None:
            durable.restore_folders(path.parent)
            run_on_all(group, "Trainer's resume", lambda: folders.verify(path), CheckpointError)
        has_one_writer = self.group is None and not self.args.save_on_each_node
        if has_one_writer and sum(group.share(TOPIC, is_first_on_its_disk(group, Path(root)))) > 1:
            warn("the hosts share no disk, so save_on_each_node=True is set: each can then resume")
            self.args.save_on_each_node = True
        return super().train(checkpoint or None, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        save = functools.partial(super().save_model, output_dir, _internal_call)
        if self.group is None or self._draft is not None:
            save()
            return

        def write() -> None:
            with self._writing(is_writer=True):
                save()

        write_on_each_disk(self.group, Path(output_dir or self.args.output_dir), write)
        if not self.group.is_member:
            logger.warning("the model was not saved here, since this worker is not a member")

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        folder = Path(output_dir or self.args.output_dir)
        with contextlib.ExitStack() as stack:
            stack.enter_context(saving_on_any_rank(self.model))
            if self.args.should_save and self._draft is None:
                card, folder = folder / "README.md", stack.enter_context(replacing_model(folder))
                if card.is_file():  # PEFT adds to the model card that it finds
                    shutil.copyfile(card, folder / card.name)
            super()._save(str(folder), *args, **kwargs)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._draft or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._draft is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        group, root, state = resolve_group(self.group), Path(self._get_output_dir(trial)), self.state
        checkpoint, earlier_best = root / f"checkpoint-{state.global_step}", state.best_model_checkpoint
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(checkpoint)
        outcome = until_none_is_lost(group, lambda: self._write_checkpoint(group, checkpoint, model, trial))
        if outcome is None:
            return
        has_written, problems = outcome
        try:
            report_problems(group, problems)
        except DiskError as error:
            state.best_model_checkpoint = earlier_best
            if self.group is None or self.control.should_training_stop:
                raise
            warn(f"{error}. No worker has saved this step, and the run goes on")
        if has_written and self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))
        if has_written:
            folders.rotate(root, self.args.save_total_limit, state.global_step, state.best_model_checkpoint)
        group.share(TOPIC, None)  # so that callbacks on any worker find the folders as they stay

    def _write_checkpoint(
        self, group: Group, checkpoint: Path, model: nn.Module, trial: Any
    ) -> tuple[bool, list[str | None]]:
        """Returns whether this worker has completed it, and what went wrong on each disk."""
        root, drafts = checkpoint.parent, []
        is_writer = is_first_on_its_disk(group, root)
        with contextlib.ExitStack() as stack:

            def begin() -> None:
                drafts.append(stack.enter_context(durable.draft_in(root)).name)

            problem = problem_of(checkpoint, begin) if is_writer else None
            names = [name for theirs in group.share(TOPIC, drafts) for name in theirs]
            draft = next((root / name for name in names if (root / name).is_dir()), None)
            if draft is None:  # it still takes part in the collectives
                problem = problem or f"{checkpoint.absolute()} could not be written"
                draft = root / ".unsaved"
                stack.callback(shutil.rmtree, draft, ignore_errors=True)
            folder = draft / checkpoint.name
            with overriding(self, _draft=draft), self._writing(is_writer=is_writer and not problem):
                problem = problem_of(checkpoint, lambda: self._write_files(model, trial)) or problem
                problem = self._write_worker_state(folder, checkpoint) or problem
            reports = group.share(TOPIC, [draft.name, problem])
            matters = (theirs for name, theirs in reports if self.group is None or name == draft.name)
            problem = problem or next(filter(None, matters), None)

            def finish() -> None:
                self._write_trainer_state(folder)
                folders.seal(folder)
                durable.replace_folder(folder, checkpoint)

            is_writer = is_writer and group.is_member
            if is_writer and not problem:
                problem = problem_of(checkpoint, finish)
        outcomes = group.share(TOPIC, [problem] if is_writer else [])
        return is_writer and not problem, [theirs for outcome in outcomes for theirs in outcome]

    def _write_files(self, model: nn.Module, trial: Any) -> None:
        """The Trainer's own save. Without a best step it has no barrier, which a failed writer would miss."""
        with overriding(self.args, save_total_limit=None), overriding(self.state, best_global_step=None):
            super()._save_checkpoint(model, trial)

    def _write_worker_state(self, draft: Path, checkpoint: Path) -> str | None:
        """For what all workers write together. Returns this worker's problem, if it had one."""
        return None

    def _write_trainer_state(self, folder: Path) -> None:
        callbacks = {**self.state.stateful_callbacks, folders.RECORD: self._record()}
        with overriding(self.state, stateful_callbacks=callbacks):
            self.state.save_to_json(str(folder / folders.STATE))

    def _record(self) -> dict[str, Any]:
        """What trainer_state.json holds for thinwire."""
        return {}

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(folders.RECORD, None)
        super()._load_callback_state()

    @contextlib.contextmanager
    def _writing(self, *, is_writer: bool) -> Iterator[None]:
        """Sets `args.should_save`, which the Trainer derives from the worker's place on its host."""
        seat = self.args.distributed_state
        place = (
            {"writes": is_writer} if isinstance(seat, Seat) else {"local_process_index": int(not is_writer)}
        )
        with overriding(seat, **place), overriding(self.args, save_on_each_node=True):
            yield
