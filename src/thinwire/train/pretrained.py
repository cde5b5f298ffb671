"""Causal language models and tokenizers by hub name or folder, with one-line errors."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, model_info, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from thinwire.data.files import expand_user
from thinwire.errors import InputError, first_line, warn
from thinwire.train.paths import looks_like_a_path

_HUB_SECONDS = 10
# transformers goes on without these, also when it is the hub that has failed.
_OPTIONAL_FILES = {
    "configuration of": ("config.json",),
    "tokenizer of": (
        *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
        "chat_template.jinja",
    ),
    "model": ("generation_config.json", "model.safetensors.index.json", "model.safetensors"),
}
_LENGTH_NAMES = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")


def locate(name: str) -> str:
    """A folder becomes absolute, because an adapter records its base model by this name."""
    path = expand_user(name)
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or looks_like_a_path(name) or name.count("/") > 1:
        raise InputError(f"{name} is neither a model's folder nor a name on the hub")
    return name


def readable(name: str, *, revision: str | None = None, cache_dir: str | None = None, **_: Any) -> str:
    """`locate`, but the model's folder in the cache if the hub cannot be reached, or fails.

    transformers retries for half a minute on each file that the model may have, even with `local_files_only`.
    """
    place = locate(name)
    return place if Path(place).is_absolute() else _name_or_cached_folder(place, revision, cache_dir)


@functools.cache
def _name_or_cached_folder(name: str, revision: str | None, cache_dir: str | None) -> str:
    config = try_to_load_from_cache(name, "config.json", cache_dir, revision)
    # Without weights, as in the middle of a first run, the hub is the only hope.
    if isinstance(config, str) and any(
        p.suffix in (".safetensors", ".bin") for p in Path(config).parent.iterdir()
    ):
        try:
            model_info(name, timeout=_HUB_SECONDS, expand=["sha"])
        except Exception as error:  # of whichever HTTP library the hub's client uses
            if not isinstance(error, OfflineModeIsEnabled) and not _is_an_answer(error):
                warn(f"the hub cannot be reached ({first_line(error)}), so {name} is read from the cache")
                if try_to_load_from_cache(name, "generation_config.json", cache_dir, revision) is None:
                    warn(f"{name} may have a generation_config.json, which is not in the cache")
                return str(Path(config).parent)
    return name


def _is_an_answer(error: BaseException) -> bool:
    """Whether the hub has said something about the model, and not only about itself."""
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else 500
    return status < 500 and status not in (408, 429)


def _fetched(what: str, name: str, options: dict[str, Any]) -> str:
    """`readable`, once each optional file is in the cache or known not to exist."""
    place, revision, cache_dir = readable(name, **options), options.get("revision"), options.get("cache_dir")
    for file in () if Path(place).is_absolute() or is_offline_mode() else _OPTIONAL_FILES[what]:
        if try_to_load_from_cache(name, file, cache_dir, revision) is None:
            try:
                hf_hub_download(name, file, revision=revision, cache_dir=cache_dir)
            except (HfHubHTTPError, LocalEntryNotFoundError) as error:
                cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
                if not _is_an_answer(cause):
                    raise InputError(
                        f"cannot load the {what} {name}: the hub failed to give {file} "
                        f"({first_line(cause)}), and it is not in the cache. Try again later"
                    ) from error
    return place


@contextlib.contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"cannot load the {what} {name}: {str(error).strip().splitlines()[0][:300]}"
        ) from error


def load_config(name: str, **options: Any) -> Any:
    if (expand_user(name) / "adapter_config.json").is_file() and not (
        expand_user(name) / "config.json"
    ).exists():
        raise InputError(f"{name} is only an adapter: give a whole model, such as final_merged_checkpoint")
    with loading("configuration of", name):
        return AutoConfig.from_pretrained(_fetched("configuration of", name, options), **options)


def load_tokenizer(name: str, **options: Any) -> Any:
    with loading("tokenizer of", name):
        tokenizer = AutoTokenizer.from_pretrained(_fetched("tokenizer of", name, options), **options)
    tokenizer.name_or_path = locate(name)
    # For a folder without tokenizer files, transformers builds an empty one and says nothing.
    if not tokenizer("a", add_special_tokens=False)["input_ids"] or len(tokenizer) <= len(
        tokenizer.all_special_ids
    ):
        raise InputError(f"{name} has no tokenizer files")
    if tokenizer.eos_token_id is None:
        raise InputError(f"the tokenizer of {name} has no end-of-text token")
    return tokenizer


def load_model(name: str, **options: Any) -> Any:
    with loading("model", name):
        model = AutoModelForCausalLM.from_pretrained(_fetched("model", name, options), **options)
    model.name_or_path = model.config.name_or_path = locate(name)
    return model


@contextlib.contextmanager
def saving_on_any_rank(model: Any) -> Iterator[None]:
    """`save_pretrained` silently writes nothing on ranks above 0, even under save_on_each_node."""
    model.should_save_on_this_rank = lambda is_main_process: is_main_process
    try:
        yield
    finally:
        del model.should_save_on_this_rank


def require_vocabulary(tokenizer: Any, config: Any) -> None:
    if len(tokenizer) > (rows := getattr(config.get_text_config(), "vocab_size", len(tokenizer))):
        raise InputError(
            f"the tokenizer has {len(tokenizer)} tokens, and the model has embeddings for {rows}"
        )


def max_positions(config: Any) -> int | None:
    lengths = (getattr(config.get_text_config(), name, None) for name in _LENGTH_NAMES)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def fit_length(flag: str, wanted: int | None, config: Any, *, default: int) -> int:
    """A sequence length that the model has positions for."""
    length = wanted or default
    positions = max_positions(config) or length
    if length < 2:
        raise InputError(f"{flag} must be at least 2, not {length}")
    if wanted and wanted > positions:
        warn(f"{flag} {wanted} is above the model's {positions} positions, so that is used")
    return min(length, positions)
