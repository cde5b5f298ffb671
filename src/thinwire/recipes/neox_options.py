"""The flags of `finetune_neox`, and those of them that a resume inherits."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any

import torch

from thinwire.data import Columns
from thinwire.errors import InputError
from thinwire.recipes.flags import Parser, flag
from thinwire.train.folder import Program, RunFolder

PROGRAM = Program("finetune_neox", fixed=["block_size"], results=["model"])
_MAY_BE_ZERO = ("weight_decay", "max_grad_norm", "seed")
_OF_ONE_START = (
    *("model_name_or_path", "train_file", "output_dir", "overwrite_output_dir"),
    *("workers", "use_cpu", "ddp_timeout"),
)


@dataclass(frozen=True)
class NeoxOptions:
    """They are spelled as in the other recipes, and the defaults are labml's."""

    model_name_or_path: str = flag(MISSING, "A GPT-NeoX, by its name on the hub or its folder.")
    train_file: list[str] = flag(MISSING, "Files, folders or globs. The end of the text is held out.")
    output_dir: str = flag(MISSING, "For the checkpoint, the held-out losses and the tuned model.")
    overwrite_output_dir: bool = flag(False, "Start again, in place of resuming.")

    learning_rate: float = flag(3e-4, "It stays constant.")
    weight_decay: float = flag(0.0, "Decoupled.")
    max_grad_norm: float = flag(1.0, "Clip to this norm over all shards. 0 turns clipping off.")
    block_size: int = flag(128, "Tokens in a sequence.")
    per_device_train_batch_size: int = flag(16, "Sequences in each worker's pass, also in evaluation.")
    gradient_accumulation_steps: int = flag(1, "Passes in a step.")
    num_train_epochs: float = flag(16.0, "Train on this many times the text's tokens.")
    max_steps: int | None = flag(None, "Train until this step, whatever --num_train_epochs says.")
    seed: int = flag(0, "For the order of the data, and for dropout.")

    dtype: str | None = flag(
        None,
        "Of the arithmetic. By default float32 on a CPU, and on a GPU float16, or a checkpoint's bfloat16.",
        choices=["float16", "bfloat16", "float32"],
    )
    activation_checkpointing: bool = flag(False, "Recompute each block's activations in backward.")
    workers: int | None = flag(None, "Processes to start. By default one for each GPU, or one on a CPU.")
    use_cpu: bool = flag(False, "Even if there are GPUs.")
    ddp_timeout: int = flag(1800, "Seconds to wait for another worker.")

    logging_steps: int = flag(10, "Steps between lines of progress.")
    eval_steps: int = flag(100, "Steps between measurements of the held-out loss.")
    save_steps: int = flag(100, "Steps between checkpoints.")
    max_eval_samples: int | None = flag(None, "Evaluate on no more than this many sequences.")

    text_column: str | None = flag(None, "The column to read, where it has an unusual name.")
    prompt_column: str | None = flag(None, "Likewise.")
    completion_column: str | None = flag(None, "Likewise.")
    messages_column: str | None = flag(None, "Likewise.")

    def __post_init__(self) -> None:
        for field in fields(self):
            value, may_be_zero = getattr(self, field.name), field.name in _MAY_BE_ZERO
            if type(value) in (int, float) and not (0 < value < math.inf or (may_be_zero and value == 0)):
                bound = "at least" if may_be_zero else "above"
                raise InputError(f"--{field.name} must be finite and {bound} 0, not {value}")

    @property
    def recorded(self) -> dict[str, Any]:
        """The options that a resume inherits."""
        return {name: value for name, value in vars(self).items() if name not in _OF_ONE_START}

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.output_dir, PROGRAM, overwrite=self.overwrite_output_dir)

    @property
    def uses_cuda(self) -> bool:
        return not self.use_cpu and torch.cuda.is_available()

    @property
    def columns(self) -> Columns:
        return Columns.named_by(self)

    def compute_dtype(self, *, is_from_bf16: bool) -> torch.dtype:
        """Most CPUs only emulate fp16, and a model that was trained in bf16 may overflow it."""
        if self.dtype is not None:
            chosen: torch.dtype = getattr(torch, self.dtype)
            return chosen
        if not self.uses_cuda:
            return torch.float32
        return torch.bfloat16 if is_from_bf16 else torch.float16


class _Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    pass


def parse(argv: Sequence[str], description: str | None = None) -> NeoxOptions:
    """A flag that is not given comes from the run that resumes, or else is the default."""
    program = "python -m thinwire.recipes.finetune_neox"
    parser = Parser(
        NeoxOptions, prog=program, description=description, formatter_class=_Help, allow_abbrev=False
    )
    unset = argparse.Namespace(**{field.name: MISSING for field in fields(NeoxOptions)})
    given = {
        name: value for name, value in vars(parser.parse_args(argv, unset)).items() if value is not MISSING
    }
    if "num_train_epochs" in given:  # or a recorded --max_steps would win over it
        given.setdefault("max_steps", None)
    # --block_size is compared later, once it has been cut to the model's positions.
    return NeoxOptions(**NeoxOptions(**given).folder.resume_options({}) | given)
