"""The flags of `finetune_neox`, and those of them that a resume inherits."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass

import torch

from thinwire.recipes.help_screen import HelpScreen
from thinwire.train.flags import Options, option
from thinwire.train.folder import Program, RunFolder
from thinwire.train.run_record import NEOX_MODEL

PATHS = ("model_name_or_path", "train_file")  # their content is compared, so they may move
_DATA = ("train_file", "text_column", "prompt_column", "completion_column", "messages_column")
PROGRAM = Program("finetune_neox", ["block_size"], results=[NEOX_MODEL], data_options=_DATA, required=PATHS)
_SCREEN = HelpScreen(
    "finetune_neox",
    "Fine-tunes three biases in each block of a GPT-NeoX or Pythia model, sharded over the GPUs with ZeRO-3.",
    {
        "Model and data": [*PATHS, "block_size", "output_dir", "overwrite_output_dir"],
        "Training": [
            *("learning_rate", "num_train_epochs", "max_steps", "per_device_train_batch_size"),
            *("gradient_accumulation_steps", "eval_steps", "save_steps"),
        ],
        "Devices and memory": ["workers", "use_cpu", "dtype", "activation_checkpointing", "offload"],
    },
    "decay, clipping, the seed, logging, the timeout and the names of columns",
)


@dataclass(frozen=True)
class NeoxOptions(Options):
    """They are spelled as in the other recipes, and the defaults are labml's."""

    of_one_start = ("output_dir", "overwrite_output_dir", "workers", "offload", "use_cpu", "ddp_timeout")

    model_name_or_path: str = option(MISSING, "a GPT-NeoX, by its name on the hub or its folder")
    train_file: Sequence[str] = option(MISSING, "files, folders or globs; the end is held out", nargs="+")
    output_dir: str = option(MISSING, "for the checkpoint, the losses and the tuned model", required=True)
    overwrite_output_dir: bool = option(False, "start again, in place of resuming")

    learning_rate: float = option(3e-4, "the rate, which stays constant", positive=True)
    weight_decay: float = option(0.0, "decoupled weight decay")
    max_grad_norm: float = option(1.0, "clip to this norm over all shards; 0 turns clipping off")
    block_size: int = option(128, "tokens in a sequence", least=1)
    per_device_train_batch_size: int = option(16, "sequences in a worker's pass, also in evaluation", least=1)
    gradient_accumulation_steps: int = option(1, "passes in a step", least=1)
    num_train_epochs: float = option(16.0, "train on this many times the text's tokens", positive=True)
    max_steps: int | None = option(None, "train until this step, whatever --num_train_epochs says", least=1)
    seed: int = option(0, "for the order of the data, and for dropout")

    dtype: str | None = option(
        None,
        "of the arithmetic (default: float32 on a CPU; on a GPU float16, or a checkpoint's bfloat16)",
        choices=["float16", "bfloat16", "float32"],
    )
    activation_checkpointing: bool = option(False, "recompute each block's activations in backward")
    offload: bool = option(
        False, "keep the weights in host memory, and send each block to the GPU as it runs"
    )
    workers: int | None = option(None, "processes to start (default: one a GPU, or one on a CPU)", least=1)
    use_cpu: bool = option(False, "even if there are GPUs")
    ddp_timeout: int = option(1800, "seconds to wait for another worker", least=1)

    logging_steps: int = option(10, "steps between lines of progress", least=1)
    eval_steps: int = option(100, "steps between measurements of the held-out loss", least=1)
    save_steps: int = option(100, "steps between checkpoints", least=1)
    max_eval_samples: int | None = option(None, "evaluate on no more than this many sequences", least=1)

    text_column: str | None = option(None, "the column to read, where it has an unusual name")
    prompt_column: str | None = option(None, "the column of prompts")
    completion_column: str | None = option(None, "the column of answers")
    messages_column: str | None = option(None, "the column of chats")

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.output_dir, PROGRAM, overwrite=self.overwrite_output_dir)

    @property
    def uses_cuda(self) -> bool:
        return not self.use_cpu and torch.cuda.is_available()

    def compute_dtype(self, *, is_from_bf16: bool) -> torch.dtype:
        """Most CPUs only emulate fp16, and a model that was trained in bf16 may overflow it."""
        if self.dtype is not None:
            chosen: torch.dtype = getattr(torch, self.dtype)
            return chosen
        if not self.uses_cuda:
            return torch.float32
        return torch.bfloat16 if is_from_bf16 else torch.float16


def parse(argv: Sequence[str]) -> NeoxOptions:
    """A flag that is not given comes from the run that resumes, or else is the default."""
    given = NeoxOptions.read_flags(argv, _SCREEN.parser())
    if "num_train_epochs" in given:  # or a recorded --max_steps would win over it
        given.setdefault("max_steps", None)
    folder = RunFolder(given["output_dir"], PROGRAM, overwrite=given.get("overwrite_output_dir", False))
    # --block_size is compared later, once it has been cut to the model's positions.
    others = {name: value for name, value in given.items() if name != "block_size"}
    return NeoxOptions.from_values(folder.resume_options(others) | given)
