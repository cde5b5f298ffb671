"""The recipes' flags: TrainingArguments, their old spellings, and what all three recipes add."""

import argparse
import difflib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from thinwire._utils.processes import under_thinwire_run
from thinwire.data import Columns, Source
from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError, warn
from thinwire.optim.methods import voting_methods
from thinwire.recipes.help_screen import HelpScreen
from thinwire.train.flags import Parser

_DTYPES = ["auto", "float32", "bfloat16", "float16"]
_METHOD_FLAGS = ("streaming_muon", "bits", "muon", "lion", "async_grad", "local_sgd", "elastic")
# The flags of TrainingArguments that nearly every run sets.
_TRAINING_HELP = {
    "output_dir": "For results. The same command resumes from it.",
    "learning_rate": "The schedule's peak.",
    "max_steps": "Train for this many steps, in place of epochs.",
    "num_train_epochs": "Passes over the data.",
    "per_device_train_batch_size": "Rows in each worker's forward pass.",
    "gradient_accumulation_steps": "Forward passes in a step.",
    "save_steps": "Steps between checkpoints.",
}


def flag(default: Any, help: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


def trainer_screen(recipe: str, summary: str, own: Sequence[str], config: str, **wording: str) -> HelpScreen:
    """`own` names the recipe's main flags, and `wording` words those of them that belong to `config`."""
    sections = {
        "Model and data": own,
        "Method (without any of these, AdamW under DDP)": _METHOD_FLAGS,
        "Training": list(_TRAINING_HELP),
    }
    rest = f"the recipe's other flags, and all those of {config}"
    return HelpScreen(recipe, summary, sections, rest, _TRAINING_HELP | wording)


@dataclass
class RecipeFlags:
    screen: ClassVar[HelpScreen] = trainer_screen("NAME", "Trains a model.", ["train_file"], "its config")

    streaming_muon: bool = flag(False, "For slow links: run Muon, and sync in the background.")
    bits: str | None = flag(None, "Bits to stream per parameter and step. (default: auto)", metavar="X")
    lion: bool = flag(False, "Use Lion in place of AdamW.")
    async_grad: bool = flag(False, "With --lion: vote on signs, and send no gradients.")
    local_sgd: int | None = flag(None, "Run --optim on each worker, and sync every N steps.")
    elastic: bool = flag(False, "Go on when workers die, and let others join. Not with DDP.")
    own_data: bool = flag(False, "With --elastic: let each machine train on other data.")
    balance: bool = flag(False, "Under a vote: move forward passes from slow workers to fast ones.")
    overwrite_output_dir: bool = flag(False, "Start again, and remove the checkpoints in --output_dir.")
    dtype: str | None = flag(None, "The weights' dtype.", choices=_DTYPES)
    cache_dir: str | None = flag(None, "For downloaded models and converted data.")
    model_revision: str | None = flag(None, "A branch, tag or commit of the model on the hub.")

    train_file: list[str] | None = flag(None, "Your data: files, folders or globs.")
    validation_file: list[str] | None = flag(None, "Without it, some training data is held out.")
    dataset_name: str | None = flag(None, "A hub data set, in place of files.")
    dataset_config_name: str | None = flag(None, "The hub data set's configuration.")
    max_train_samples: int | None = flag(None, "Train on no more than this many examples.")
    max_eval_samples: int | None = flag(None, "Evaluate on no more than this many.")
    overwrite_cache: bool = flag(False, "Convert the data again.")
    text_column: str | None = flag(None, "The column of text, if it has an unusual name.")
    prompt_column: str | None = flag(None, "The column of prompts.")
    completion_column: str | None = flag(None, "The column of answers.")
    messages_column: str | None = flag(None, "The column of chats.")
    chosen_column: str | None = flag(None, "The column of preferred answers.")
    rejected_column: str | None = flag(None, "The column of rejected answers.")

    given: dict[str, Any] = field(default_factory=dict, init=False)  # what the user typed
    inherited: dict[str, Any] = field(default_factory=dict, init=False)  # from the run's record
    options: dict[str, Any] = field(default_factory=dict, init=False)  # all that the record keeps
    output_dir: str = field(default="trainer_output", init=False)  # the config's, which is never data
    group: ElasticGroup | None = field(default=None, init=False)  # with --elastic, once the config is built

    @staticmethod
    def trains(given: dict[str, Any]) -> bool:
        """Whether a command with these flags trains, and so may resume a run."""
        return True

    def source(self, files: list[str] | None, *, split: str = "train", data_dir: str | None = None) -> Source:
        columns = Columns.named_by(self)
        if files:
            return Source(tuple(files), cache_dir=self.cache_dir, columns=columns, exclude=self.output_dir)
        return Source(
            (), self.dataset_name, self.dataset_config_name, data_dir, split, self.cache_dir, columns
        )

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"cache_dir": self.cache_dir, "revision": self.model_revision}

    def no_effect(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if name in self.given:
                warn(f"--{name} has no effect: {reason}")


@dataclass
class _OldFlags:
    torch_dtype: str | None = flag(None, "The old name of --dtype.", choices=_DTYPES)
    group_by_length: bool = flag(False, "Short for --train_sampling_strategy group_by_length.")
    evaluation_strategy: str | None = flag(None, "The old name of --eval_strategy.")
    warmup_ratio: float | None = flag(None, "The old name of --warmup_steps, as a fraction.")
    no_cuda: bool = flag(False, "The old name of --use_cpu.")
    optimizer_type: str | None = flag(None, "The old name of --optim.")
    logging_dir: str | None = flag(None, "For TensorBoard.")
    log_freq: int | None = flag(None, "No effect.")
    use_fast_tokenizer: bool = flag(False, "No effect.")
    save_safetensors: bool = flag(False, "No effect.")
    low_cpu_mem_usage: bool = flag(False, "No effect.")


_RENAMED = {
    "torch_dtype": "dtype",
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps",
    "no_cuda": "use_cpu",
    "optimizer_type": "optim",
    "dataset_text_field": "text_column",
    "max_length": "seq_length",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
}
_WITHOUT_EFFECT = {
    "log_freq": "use --logging_steps",
    "use_fast_tokenizer": "transformers has only one kind of tokenizer",
    "save_safetensors": "weights are always saved as safetensors",
    "low_cpu_mem_usage": "models always load that way",
    "do_predict": "there is no test split",
}
DATA_FLAGS = ("train_file", "dataset_name", "dataset_config_name", "subset", "split")
# These belong to one machine or one start, so a resume does not inherit them. hub_token is a secret too.
_NOT_RECORDED = (
    *("output_dir", "overwrite_", "resume_from_checkpoint", "cache_dir", "elastic", "use_cpu", "local_rank"),
    *("ddp_", "hub_", "push_to_hub", "num_workers", "preprocessing_num_workers", "dataset_num_proc"),
)
_MAY_CHANGE = (*DATA_FLAGS, "validation_file", "max_eval_samples", "ignore_bias_buffers", "bits", "balance")
# In an elastic run, each machine may have its own.
OF_A_MACHINE = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("bf16", "fp16"),
)
_SAMPLING = "train_sampling_strategy"
_UNSET = object()
Flags = TypeVar("Flags", bound=RecipeFlags)


class _RecipeParser(Parser, HfArgumentParser):
    """transformers' parser, with thinwire's errors."""


def parse(
    flag_class: type[Flags],
    config_class: type,
    defaults: dict[str, Any],
    argv: Sequence[str],
    recorded: Callable[[str, dict[str, Any]], dict[str, Any]] = lambda *_: {},
) -> tuple[Flags, dict[str, Any]]:
    """Returns the recipe's own flags, and the keywords for `config_class`, with `defaults` filled in.

    The config is not built here, since that joins the other workers.

    Args:
        recorded: takes --output_dir and the flags that were given. Returns the options that the run inherits.
    """
    typed, known = _read_words(flag_class, config_class, defaults, argv)
    given = _in_current_spelling(typed, known)
    if under_thinwire_run() and not given.setdefault("elastic", True):
        raise InputError("`thinwire run` makes a run elastic: leave out --elastic False, or use torchrun")
    if "num_train_epochs" in given:
        given.setdefault("max_steps", -1)  # or a default or recorded one would win
    if "dataset_name" in given:
        given.setdefault("train_file", None)
    usual = {**_defaults_of(config_class), **_defaults_of(flag_class), **dict.fromkeys(_switches(), False)}
    usual |= defaults
    output_dir = given.get("output_dir") or usual["output_dir"] or flag_class.output_dir
    stored = recorded(output_dir, given)
    if typed.get("group_by_length") is False and stored.get(_SAMPLING) == "group_by_length":
        given.setdefault(_SAMPLING, "random")
    inherited = {
        name: value
        for name, value in stored.items()
        if name in known and name not in given and value != usual.get(name)
    }
    values = {**defaults, **inherited, **given}

    own_names = {option.name for option in fields(flag_class) if option.init}
    flags = flag_class(**{name: value for name, value in values.items() if name in own_names})
    flags.given, flags.inherited, flags.output_dir = typed, inherited, output_dir
    flags.options = {name: v for name, v in (usual | values).items() if not name.startswith(_NOT_RECORDED)}
    if folder := values.pop("logging_dir", None):
        os.environ["TENSORBOARD_LOGGING_DIR"] = folder
    switches = [name for name in (*_switches(), "streaming_muon") if values.get(name)]
    values["optim_args"] = _choose_optimizer(flags, switches, values.get("optim_args"))
    _check(flags, own_names)
    config_names = {option.name for option in fields(config_class)} - own_names
    return flags, {name: value for name, value in values.items() if name in config_names}


def fixed_flags(flag_class: type[RecipeFlags]) -> list[str]:
    """Those that define a run, and so cannot change when it resumes."""
    return [*(name for name in _defaults_of(flag_class) if name not in _MAY_CHANGE), *_switches(), "optim"]


def _switches() -> dict[str, str]:
    """The help of --muon, and of the switch of any other voting method."""
    methods = {name: method for name, method in voting_methods().items() if name != "lion"}
    return {name: f"{m.help[0].upper()}{m.help[1:]}." for name, m in methods.items()}


def _defaults_of(options: type) -> dict[str, Any]:
    return {each.name: each.default for each in fields(options) if each.init and each.default is not MISSING}


def _read_words(
    flag_class: type[RecipeFlags], config_class: type, defaults: dict[str, Any], argv: Sequence[str]
) -> tuple[dict[str, Any], set[str]]:
    """Returns the flags that were typed, and the names of all."""
    classes = [flag_class, config_class, _OldFlags]
    parser = flag_class.screen.parser(_RecipeParser, dataclass_types=classes, conflict_handler="resolve")
    for name, help in _switches().items():
        parser.add_argument(f"--{name}", type=string_to_bool, default=False, help=help)
    known = {action.dest for action in parser._actions} - {argparse.SUPPRESS}
    for action in parser._actions:
        if action.type is string_to_bool:  # it wants a value after some switches, such as TRL's --bf16
            action.nargs, action.const = "?", True
    parser.set_defaults(**defaults)  # for --help
    words = _words_of_json(Path(argv[0]), known) if len(argv) == 1 and argv[0].endswith(".json") else argv
    parsed = parser.parse_args(words, argparse.Namespace(**dict.fromkeys(known, _UNSET)))
    return {name: v for name, v in vars(parsed).items() if name in known and v is not _UNSET}, known


def _words_of_json(path: Path, known: set[str]) -> list[str]:
    """As a command line, so that a file's values meet the same checks."""
    try:
        values = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object of flags: {error}") from error
    words = []
    for name, value in values.items():
        if name not in known:
            hint = "".join(f". Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
            raise InputError(f"{path}: there is no flag {name}{hint}")
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)] if value else []
        elif value is not None:
            words.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    return words


def _in_current_spelling(given: dict[str, Any], known: set[str]) -> dict[str, Any]:
    values = dict(given)
    if values.get("warmup_ratio") == 1:  # as --warmup_steps it would be one step
        values["warmup_ratio"] = 1 - 1e-12
    for old, new in _RENAMED.items():
        if old in values and new in known and values.setdefault(new, values[old]) != values.pop(old):
            raise InputError(f"--{old} and --{new} are the same flag, and disagree")
    if values.pop("group_by_length", False):
        values[_SAMPLING] = "group_by_length"
    return values


def _choose_optimizer(flags: RecipeFlags, switches: list[str], optim_args: str | None) -> str | None:
    """--local_sgd, and switches such as --muon, are short for the Async trainers with these `optim_args`."""
    if flags.local_sgd is not None and (flags.lion or switches):
        other = [*switches, "lion"][0]
        raise InputError(f"--local_sgd runs --optim on each worker, so it cannot go with --{other}")
    chosen = [*switches, "lion"] if flags.streaming_muon and flags.given.get("lion") else switches
    if len(chosen) > 1:
        raise InputError(f"--{chosen[0]} and --{chosen[1]} each choose the optimizer: give one")
    if flags.bits is not None and not flags.streaming_muon:
        raise InputError("--bits is the budget of --streaming_muon: add that flag")
    if flags.local_sgd is not None:
        flags.async_grad = True
        return f"optimizer=local_sgd,sync_interval={flags.local_sgd},{optim_args or ''}"
    if switches:
        flags.lion = flags.async_grad = True
        name = f"streaming,bits={flags.bits or 'auto'}" if flags.streaming_muon else switches[0]
        return f"optimizer={name},{optim_args or ''}"
    return optim_args


def _check(flags: RecipeFlags, names: set[str]) -> None:
    for name in names:
        value = getattr(flags, name)
        if type(value) is int and value < 1:
            raise InputError(f"--{name} must be at least 1, not {value}")
    if flags.async_grad and not (flags.lion or flags.local_sgd):
        raise InputError("--async_grad needs --lion: with any other optimizer the workers would never meet")
    if flags.elastic and not flags.async_grad:
        what = "`thinwire run`" if under_thinwire_run() else "--elastic"
        raise InputError(
            f"{what} needs --lion --async_grad, --muon, --streaming_muon or --local_sgd: DDP cannot lose a "
            "worker"
        )
    if flags.balance and (not flags.async_grad or flags.local_sgd or flags.streaming_muon):
        raise InputError("--balance is for a vote: it needs --lion --async_grad, or --muon")
    if flags.own_data and not flags.elastic:
        raise InputError("--own_data is for an elastic run: add --elastic")
    if flags.train_file and "dataset_name" in flags.given:
        raise InputError("give --train_file or --dataset_name, not both")
    if not (flags.train_file or flags.dataset_name or flags.validation_file):
        raise InputError("there is no data: give --train_file or --dataset_name")
    if flags.train_file:
        flags.no_effect(("dataset_config_name", "subset", "split"), "the data comes from --train_file")
    for name, reason in _WITHOUT_EFFECT.items():
        flags.no_effect([name], reason)
