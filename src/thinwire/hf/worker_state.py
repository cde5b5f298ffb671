"""Every worker's own momentum, schedule and random state, in a Trainer's checkpoint."""

from pathlib import Path
from typing import Any

from torch import nn

from thinwire._utils.optimizers import unwrap_optimizer
from thinwire.checkpoint import DiskError, folder, load, save_if_possible, state
from thinwire.errors import CheckpointError, NoCheckpointError
from thinwire.hf.checkpoints import CheckpointMixin
from thinwire.hf.folders import SUBFOLDER
from thinwire.hf.weights import local_weights
from thinwire.optim import LocalSGD


class WorkerStateMixin(CheckpointMixin):
    """Replaces optimizer.pt, which holds the first worker's momentum alone, and the other pickles.

    The weights stay in the Trainer's own files, so a checkpoint still opens with `from_pretrained`.
    """

    def _write_worker_state(self, draft: Path, checkpoint: Path) -> str | None:
        if self.args.save_only_model:
            return None
        scaler = self.accelerator.scaler
        extra = {"scheduler": self.lr_scheduler.state_dict(), "scaler": scaler and scaler.state_dict()}
        extra["local"] = local_weights(self.model)
        try:
            if save_if_possible(draft / SUBFOLDER, self._own_weights(), self.optimizer, extra=extra):
                return None
        except DiskError as error:
            return f"{checkpoint.absolute()} could not be written: {error}"
        return f"{checkpoint.absolute() / SUBFOLDER} could not be written"

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        try:
            extra: dict[str, Any] = load(Path(checkpoint, SUBFOLDER), self._own_weights(), self.optimizer)
        except NoCheckpointError as error:
            raise CheckpointError(
                f"{Path(checkpoint, SUBFOLDER)} has no {folder.MANIFEST}, so there is no momentum to resume "
                "with. To start from the weights alone, load them with from_pretrained into a new run."
            ) from error
        self.lr_scheduler.load_state_dict(extra["scheduler"])
        for name, tensor in local_weights(self.model).items():
            tensor.copy_(extra.get("local", {}).get(name, tensor))
        self._saved_dealer = extra.get("data")
        if self.accelerator.scaler and extra["scaler"]:
            self.accelerator.scaler.load_state_dict(extra["scaler"])
        # The Trainer wants random state back later, once it has skipped the batches already seen.
        self._resumed_random_state = state.capture_random(self.args.device)

    def _own_weights(self) -> nn.Module:
        """Within a round of local SGD each worker has its own, and the Trainer saves only one's."""
        if not isinstance(optimizer := unwrap_optimizer(self.optimizer), LocalSGD):
            return nn.Module()
        return nn.ParameterList(
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        state.restore_random(self._resumed_random_state, self.args.device)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Saved by `_write_worker_state`."""

    def _save_rng_state(self, output_dir: str) -> None:
        """Saved with the optimizer."""

    def _save_scaler(self, output_dir: str) -> None:
        """Saved with the optimizer."""

    def _load_scaler(self, checkpoint: str | None) -> None:
        """Loaded with the optimizer."""
