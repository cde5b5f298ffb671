"""The strategy for Lightning's Trainer."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal

from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from thinwire.checkpoint import capture_random, restore_random
from thinwire.comm import sync_model
from thinwire.errors import InputError
from thinwire.exchange import Activity
from thinwire.lightning.checkpoints import WorkerCheckpoints, require_local
from thinwire.lightning.checks import check_launcher, check_optimizer
from thinwire.lightning.precision import allow_clipping, allowing_clipping
from thinwire.optim import LocalSGD, ReplicatedOptimizer


class ThinwireStrategy(DDPStrategy):
    """Starts workers as Lightning's `DDPStrategy` does, but sends no gradients: only the optimizer talks.

    Return `Lion`, `Muon`, `StreamingMuon`, `LocalSGD` or a `VotingOptimizer` from `configure_optimizers`.
    Any other optimizer is refused, unless it trains only what `keep_local` has marked. When `fit` returns,
    all workers hold the same model. Each checkpoint `NAME.ckpt` has a folder `NAME.ckpt.workers` beside it,
    with every worker's own state.

    Args:
        process_group_backend: "gloo" or "nccl". None chooses by the device.
        timeout: how long a worker waits for the others.
        start_method: how Lightning starts the workers, if torchrun or Slurm has not.

    Examples:
        >>> import lightning
        >>> trainer = lightning.Trainer(strategy=ThinwireStrategy(), accelerator="cpu", devices=2)
    """

    def __init__(
        self,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta = default_pg_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        check_launcher()
        super().__init__(
            process_group_backend=process_group_backend, timeout=timeout, start_method=start_method
        )
        self._checkpoints = WorkerCheckpoints()
        self._resumed_random: dict[str, Any] | None = None
        self._must_finish = False

    def setup(self, trainer: Trainer) -> None:
        if self._layer_sync is not None:
            raise InputError(
                "sync_batchnorm=True waits for all workers in every norm layer, in both passes. Leave it "
                "out: all workers take the first one's statistics before each validation"
            )
        for callback in trainer.checkpoint_callbacks:
            require_local(getattr(callback, "dirpath", None) or "")
        Strategy.setup(self, trainer)  # DDPStrategy's would broadcast the whole model, even if it is equal
        for optimizer in self.optimizers if self._is_fitting else ():
            check_optimizer(optimizer, [self.lightning_module])
            if self.precision_plugin.precision == "bf16-mixed":  # which has no GradScaler
                allow_clipping(optimizer)
        if not (self._is_fitting and trainer.ckpt_path):  # a resumed worker has its own buffers back
            sync_model(self.lightning_module)
        self._must_finish = self._is_fitting

    def _setup_model(self, model: nn.Module) -> Any:
        return model

    def process_dataloader(self, dataloader: object) -> object:
        # A resumed run starts the loader's processes before it sets the epoch, so they would take epoch 0.
        _set_sampler_epoch(dataloader, self._trainer.fit_loop.epoch_progress.current.processed)
        return dataloader

    def on_train_start(self) -> None:
        # Starting the loader has drawn a seed, which an unbroken run draws only between two epochs.
        loop, random, self._resumed_random = self._trainer.fit_loop, self._resumed_random, None
        if random and loop.restarted_mid_epoch and not loop.epoch_loop.batch_progress.is_last_batch:
            restore_random(random, self.root_device)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        scaler = getattr(self.precision_plugin, "scaler", None)
        if scaler is None or not isinstance(optimizer, ReplicatedOptimizer):
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        if closure() is None and self.lightning_module.automatic_optimization:
            return None  # the step was skipped on purpose
        scaler.unscale_(optimizer)
        with allowing_clipping(optimizer):
            self.precision_plugin._after_closure(self.lightning_module, optimizer)  # hooks and clipping
        result = scaler.step(optimizer, **kwargs)
        scaler.update()
        return result

    def on_validation_start(self) -> None:
        if not self._is_fitting or self._trainer.sanity_checking:
            return
        for optimizer in self._streaming():
            optimizer.meet(Activity.SAVE)  # under bits="auto", a worker may be one exchange behind
            optimizer.show_common_weights(True)  # eval() may have gone past torch.compile's wrapper
        sync_model(self.lightning_module, buffers_only=True)

    def on_validation_end(self) -> None:
        for optimizer in self._streaming():
            optimizer.show_common_weights(False)  # Lightning restores the modes without calling train()

    def on_exception(self, exception: BaseException) -> None:
        self._must_finish = False  # the others may be gone

    def teardown(self) -> None:
        # Not in on_train_end, which a resumed run with no steps left never reaches.
        if self._must_finish:
            self._must_finish = False
            self._finish()
        super().teardown()

    def _finish(self) -> None:
        for optimizer in self.optimizers:
            if isinstance(optimizer, ReplicatedOptimizer):
                optimizer.meet(Activity.FINISH)
                optimizer.sync()
        sync_model(self.lightning_module, buffers_only=True)
        self._checkpoints.finish_removals(self.checkpoint_io)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}  # `save_checkpoint` notes in it where the state is

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any = None
    ) -> None:
        self._checkpoints.write(
            self.checkpoint_io,
            filepath,
            checkpoint,
            {"state_dict": self.lightning_module},
            list(zip(self.optimizers, checkpoint.get("optimizer_states", ()), strict=False)),
            storage_options=storage_options,
            keep=2 if isinstance(self.checkpoint_io, AsyncCheckpointIO) else 1,  # the old file is still there
        )

    def remove_checkpoint(self, filepath: _PATH) -> None:
        if self.is_global_zero:
            self._checkpoints.remove(self.checkpoint_io, filepath)

    def load_checkpoint(self, checkpoint_path: _PATH, weights_only: bool | None = None) -> Any:
        io, resumes = self.checkpoint_io, self._is_fitting
        return self._checkpoints.read(io, checkpoint_path, weights_only=weights_only, resumes=resumes)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self._checkpoints.restore(optimizer, saved)
        self._resumed_random = capture_random(self.root_device)

    @property
    def _trainer(self) -> Any:
        return self.lightning_module.trainer

    @property
    def _is_fitting(self) -> bool:
        return bool(self._trainer.state.fn == TrainerFn.FITTING)

    def _streaming(self) -> list[LocalSGD]:
        return [each for each in self.optimizers if isinstance(each, LocalSGD) and each.bits is not None]
