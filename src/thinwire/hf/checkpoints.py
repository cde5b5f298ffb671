"""Checkpoints and models that are whole at every instant, and verified before a resume reads them."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.trainer import TRAINING_ARGS_NAME

from thinwire._utils.optimizers import parameters_of, unwrap_optimizer
from thinwire.checkpoint import (
    DiskError,
    capture_random,
    durable,
    load,
    replacing_model,
    restore_random,
    save,
)
from thinwire.comm import Group, resolve_group, run_on_all
from thinwire.comm.agreement import kept_local
from thinwire.errors import CheckpointError, NoCheckpointError, warn
from thinwire.hf import folders
from thinwire.hf.arguments import copy_of_state
from thinwire.hf.private_api import overriding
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

_NO_MOMENTUM = (
    "{} holds no checkpoint of thinwire's, so there is no momentum to resume with. "
    "To start from the weights alone, load them with from_pretrained into a new run."
)


def local_weights(model: nn.Module) -> dict[str, Tensor]:
    """What `keep_local` has marked. The Trainer's files hold only one worker's values."""
    marked = kept_local(model)
    return {name: t.detach() for name, t in model.state_dict(keep_vars=True).items() if id(t) in marked}


class Checkpoints(TrainerCallback):
    """The first worker on each disk writes a hidden draft, which becomes `checkpoint-N` once it is whole.

    The weights stay in the Trainer's own files, so a checkpoint opens with `from_pretrained`. If the trainer
    votes, a subfolder holds every worker's own momentum, schedule and random state, in place of the
    Trainer's pickles. If an elastic group loses a member meanwhile, the writing starts again.

    Attributes:
        draft: stands in for the output folder while a checkpoint is being written.
        resumed_from: the checkpoint that the run in progress began with.
        resumed_state: its trainer_state.json, or nothing.
        resumed_extra: what this worker had saved there beside its optimizer, or nothing.
    """

    draft: Path | None = None
    resumed_from: Path | None = None

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def begin_run(self, wanted: str | bool | None) -> str | None:
        """Takes the argument of `Trainer.train`. Returns the verified checkpoint to resume from, if any."""
        args, group = self._trainer.args, resolve_group(self._trainer.group)
        if wanted and not group.is_member:
            logger.warning("this worker joins a run and takes its state, so it reads no checkpoint")
            wanted = None
        if wanted is True and (wanted := folders.newest_checkpoint(args.output_dir, group)) is None:
            raise NoCheckpointError(f"there is no complete checkpoint in {args.output_dir}")
        path = self.resumed_from = Path(wanted) if wanted else None
        if path is not None:
            durable.restore_folders(path.parent)
            run_on_all(group, "Trainer's resume", lambda: self._verify(path), CheckpointError)
        self.resumed_state: dict[str, Any] = (path and folders.read_state(path)) or {}
        self.resumed_extra: dict[str, Any] = {}
        has_one_writer = self._trainer.group is None and not args.save_on_each_node
        if has_one_writer and sum(group.share(TOPIC, is_first_on_its_disk(group, Path(args.output_dir)))) > 1:
            warn("the hosts share no disk, so save_on_each_node=True is set: each can then resume")
            args.save_on_each_node = True
        return path and str(path)

    def _verify(self, checkpoint: Path) -> None:
        folders.verify(checkpoint)
        # The Trainer would unpickle this file into an optimizer of another kind.
        if self._trainer.votes and (checkpoint / "optimizer.pt").exists():
            raise ValueError(_NO_MOMENTUM.format(checkpoint / folders.SUBFOLDER))

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if self.resumed_from is None or not trainer.votes:
            return
        path = self.resumed_from / folders.SUBFOLDER
        try:
            extra = self.resumed_extra = load(path, self._own_weights(), trainer.optimizer)
        except NoCheckpointError as error:
            raise CheckpointError(_NO_MOMENTUM.format(path)) from error
        trainer.lr_scheduler.load_state_dict(extra["scheduler"])
        for name, tensor in local_weights(trainer.model).items():
            tensor.copy_(extra.get("local", {}).get(name, tensor))
        if trainer.accelerator.scaler and extra["scaler"]:
            trainer.accelerator.scaler.load_state_dict(extra["scaler"])
        self._random_state = capture_random(trainer.args.device)

    def restore_random_state(self) -> None:
        """For when the Trainer has skipped the batches already seen."""
        restore_random(self._random_state, self._trainer.args.device)

    def save(
        self, root: Path, write: Callable[[], None], record: Callable[[], Any], push: Callable[[str], None]
    ) -> None:
        """Every worker calls it.

        Args:
            root: the folder of the run.
            write: the Trainer's own save.
            record: gives what trainer_state.json holds for thinwire.
            push: uploads a checkpoint to the hub.
        """
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        group, checkpoint = resolve_group(trainer.group), root / f"checkpoint-{state.global_step}"
        earlier_best = state.best_model_checkpoint
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(checkpoint)
        outcome = until_none_is_lost(group, lambda: self._write(group, checkpoint, write, record))
        if outcome is None:
            return
        has_written, problems = outcome
        try:
            report_problems(group, problems)
        except DiskError as error:
            state.best_model_checkpoint = earlier_best
            if trainer.group is None or trainer.control.should_training_stop:
                raise
            warn(f"{error}. No worker has saved this step, and the run goes on")
        if has_written and args.push_to_hub:
            push(str(checkpoint))
        if has_written:
            folders.rotate(root, args.save_total_limit, state.global_step, state.best_model_checkpoint)
        group.share(TOPIC, None)  # so that callbacks on any worker find the folders as they stay

    def _write(
        self, group: Group, checkpoint: Path, write: Callable[[], None], record: Callable[[], Any]
    ) -> tuple[bool, list[str | None]]:
        """Returns whether this worker has completed the checkpoint, and what went wrong on each disk."""
        trainer, root, drafts = self._trainer, checkpoint.parent, []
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
            with self._writing_draft(draft, is_writer=is_writer and not problem):
                problem = problem_of(checkpoint, write) or problem
            if trainer.votes and not trainer.args.save_only_model:
                problem = self._write_worker_state(folder, checkpoint) or problem
            reports = group.share(TOPIC, [draft.name, problem])
            matters = (theirs for name, theirs in reports if trainer.group is None or name == draft.name)
            problem = problem or next(filter(None, matters), None)

            def finish() -> None:
                # Both were written with the values that `_writing_draft` gives.
                callbacks = {**trainer.state.stateful_callbacks, folders.RECORD: record()}
                with overriding(trainer.state, stateful_callbacks=callbacks):
                    trainer.state.save_to_json(str(folder / folders.STATE))
                torch.save(trainer.args, folder / TRAINING_ARGS_NAME)
                folders.seal(folder)
                durable.replace_folder(folder, checkpoint)

            is_writer = is_writer and group.is_member
            if is_writer and not problem:
                problem = problem_of(checkpoint, finish)
        outcomes = group.share(TOPIC, [problem] if is_writer else [])
        return is_writer and not problem, [theirs for outcome in outcomes for theirs in outcome]

    @contextlib.contextmanager
    def _writing_draft(self, draft: Path, *, is_writer: bool) -> Iterator[None]:
        """Within it, the Trainer's own save only writes files."""
        trainer, args = self._trainer, self._trainer.args
        only_model = args.save_only_model or trainer.votes
        with (
            overriding(self, draft=draft),
            self._as_writer(is_writer),
            overriding(args, save_total_limit=None, push_to_hub=False, save_only_model=only_model),
            overriding(trainer.state, best_global_step=None),  # spares a barrier that a failed writer misses
        ):
            yield

    def _as_writer(self, is_writer: bool) -> contextlib.AbstractContextManager[None]:
        """Sets `args.should_save`, which the Trainer derives from the worker's place on its host."""
        args = self._trainer.args
        place = copy_of_state(args.distributed_state, local_process_index=int(not is_writer))
        return overriding(args, distributed_state=place, save_on_each_node=True)

    def _write_worker_state(self, draft: Path, checkpoint: Path) -> str | None:
        """All workers write it together. Returns this worker's problem, if it had one."""
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        extra = {"scheduler": trainer.lr_scheduler.state_dict(), "scaler": scaler and scaler.state_dict()}
        extra["local"] = local_weights(trainer.model)
        try:
            if save(draft / folders.SUBFOLDER, self._own_weights(), trainer.optimizer, extra=extra):
                return None
        except DiskError as error:
            return f"{checkpoint.absolute()} could not be written: {error}"
        return f"{checkpoint.absolute() / folders.SUBFOLDER} could not be written"

    def _own_weights(self) -> nn.Module:
        """Within a round of local SGD each worker has its own, and the Trainer saves only one's."""
        optimizer: Any = unwrap_optimizer(self._trainer.optimizer)
        trained = [param for param in parameters_of(optimizer) if param.requires_grad]
        return nn.ParameterList(trained if optimizer.has_own_weights else [])

    def save_model(self, folder: Path, write: Callable[[], None]) -> None:
        """In an elastic group, the first member on each disk runs `write`, the Trainer's own save."""
        if (group := self._trainer.group) is None or self.draft is not None:
            write()
            return

        def write_here() -> None:
            with self._as_writer(True):
                write()

        write_on_each_disk(group, folder, write_here)
        if not group.is_member:
            logger.warning("the model was not saved here, since this worker is not a member")

    @contextlib.contextmanager
    def model_draft(self, folder: Path) -> Iterator[Path]:
        """Gives the folder to write a model in. Once whole, that model replaces the one in `folder`."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(saving_on_any_rank(self._trainer.model))
            if self._trainer.args.should_save and self.draft is None:
                card, folder = folder / "README.md", stack.enter_context(replacing_model(folder))
                if card.is_file():  # PEFT adds to the model card that it finds
                    shutil.copyfile(card, folder / card.name)
            yield folder
