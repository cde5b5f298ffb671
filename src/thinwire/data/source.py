"""Where data comes from, and which of its columns to read."""

from dataclasses import dataclass, fields
from typing import Literal, Self

Task = Literal["text", "sft", "preference"]


@dataclass(frozen=True)
class Columns:
    """The columns to read in place of the usual ones. Case and padding do not matter."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    chosen: str | None = None
    rejected: str | None = None

    @classmethod
    def named_by(cls, options: object) -> Self:
        """From whichever of `text_column`, `prompt_column` and so on a command's options have."""
        return cls(**{part.name: getattr(options, f"{part.name}_column", None) for part in fields(cls)})


@dataclass(frozen=True)
class Source:
    """Where the rows come from. Give either `files` or `hub`.

    Attributes:
        files: files, folders and globs.
        hub: a Hugging Face data set's name or folder.
        config: the configuration of `hub`, as in `datasets.load_dataset`.
        data_dir: a folder inside `hub`.
        split: the split of `hub`.
        cache_dir: for downloads and converted rows.
        columns: those to read, if they have unusual names.
        exclude: a folder of results to pass over, which may lie inside a folder of `files`.
    """

    files: tuple[str, ...] = ()
    hub: str | None = None
    config: str | None = None
    data_dir: str | None = None
    split: str = "train"
    cache_dir: str | None = None
    columns: Columns = Columns()
    exclude: str | None = None
