"""A corpus as one file of tokens, mapped and not loaded, and the batches cut from it."""

import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire._utils.hashing import hash_file
from thinwire.data.files import find_files
from thinwire.data.formats import plain
from thinwire.data.reader import RowReader, batches
from thinwire.data.source import Columns
from thinwire.data.tables.shapes import Shapes
from thinwire.data.tables.templates import Row
from thinwire.errors import InputError

MAX_HELD_OUT = 2**16
_WIDE = np.dtype("<u4")
_BATCH_CHARACTERS = 2**18


def write_tokens(
    target: Path,
    patterns: Sequence[str],
    context: int,
    exclude: Path | None = None,
    *,
    columns: Columns = Columns(),  # noqa: B008 (it is frozen)
    tokenizer: Any = None,
) -> None:
    """Writes the tokens of the files' documents. With no files, it is Python's own help topics.

    With no `tokenizer` they are UTF-8 bytes, and each document ends with a line break. With a Hugging
    Face tokenizer they are uint32, and each document ends with its end-of-text token.
    """
    name = ", ".join(patterns) or "the built-in text"
    if patterns:
        reader = RowReader(Shapes("text", columns), plain.blocks, plain_scan=None)
        rows = reader.read_files(find_files(patterns, exclude), name)
    else:
        rows = iter([{"text": "".join(_python_topics()), "ends_document": True}])
    with target.open("wb") as tokens:
        tokens.writelines(_utf8(rows) if tokenizer is None else _token_ids(rows, tokenizer))
    width, unit = (1, "bytes") if tokenizer is None else (_WIDE.itemsize, "tokens")
    size, needed = target.stat().st_size // width, 10 * (context + 1)
    if size < needed:
        raise InputError(
            f"{name} is too short: {size} {unit} of text, and a context of {context} needs {needed}"
        )


def _utf8(rows: Iterable[Row]) -> Iterator[bytes]:
    for row in rows:
        yield row["text"].encode()
        if row["ends_document"] and not row["text"].endswith("\n"):
            yield b"\n"


def _token_ids(rows: Iterable[Row], tokenizer: Any) -> Iterator[bytes]:
    if tokenizer.eos_token_id is None:
        raise InputError("the tokenizer has no end-of-text token to put between documents")
    for batch in batches(_pieces(rows), _BATCH_CHARACTERS):
        texts = [row["text"] for row in batch]
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        for row, ids in zip(batch, encoded["input_ids"], strict=True):
            yield np.array([*ids, tokenizer.eos_token_id] if row["ends_document"] else ids, _WIDE).tobytes()


def _pieces(rows: Iterable[Row]) -> Iterator[Row]:
    """Long records are cut, since a tokenizer needs over a hundred bytes for each token."""
    for row in rows:
        for piece in plain.blocks(Path(), io.StringIO(row["text"])):
            yield piece | {"ends_document": piece["ends_document"] and row["ends_document"]}


def _python_topics() -> Iterator[str]:
    from pydoc_data.topics import topics

    # Topics repeat one another's paragraphs, which would leak into the held-out part.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return (paragraph.strip("\n") + "\n\n" for paragraph in dict.fromkeys(paragraphs))


class Corpus:
    """The last tenth, up to `MAX_HELD_OUT` tokens, is held out. Windows hold `context + 1` tokens.

    `wide` is for a file that `write_tokens` wrote with a tokenizer.
    """

    def __init__(self, path: Path, context: int, *, wide: bool = False) -> None:
        tokens = np.memmap(path, dtype=_WIDE if wide else np.uint8, mode="r")
        held_out = max(context + 1, min(len(tokens) // 10, MAX_HELD_OUT))
        if len(tokens) - held_out <= context:
            raise InputError(f"the text is too short: {len(tokens)} tokens, for a context of {context}")
        self.size, self.fingerprint = len(tokens), hash_file(path)
        self._context = context
        self._training, self._held_out = tokens[:-held_out], tokens[-held_out:]

    @property
    def training_size(self) -> int:
        return len(self._training)

    def training_windows(self, seed: int, step: int, rank: int, count: int) -> Tensor:
        """This worker's `count` windows. They follow from the arguments, so resuming needs no state.

        A step's windows are one sequence dealt out by rank: 4 workers of 8 see what 1 of 32 does.
        """
        return self._windows(self._training, self._starts([seed, step], (rank + 1) * count)[-count:])

    def random_windows(self, key: Sequence[int], count: int) -> Tensor:
        """Those of two keys are independent."""
        return self._windows(self._training, self._starts(key, count))

    @property
    def held_out(self) -> Tensor:
        """As int32. It may be set to another corpus's."""
        return torch.from_numpy(self._held_out.astype(np.int32))

    @held_out.setter
    def held_out(self, tokens: Tensor) -> None:
        self._held_out = tokens.cpu().numpy()

    def held_out_windows(self, tokens: int = MAX_HELD_OUT) -> Tensor:
        """Those that `tokens` fill, of which there is at least one."""
        starts = np.arange(0, len(self._held_out) - self._context, self._context)
        return self._windows(self._held_out, starts[: max(1, tokens // self._context)])

    def _starts(self, key: Sequence[int], count: int) -> np.ndarray:
        return np.random.default_rng(key).integers(len(self._training) - self._context, size=count)

    def _windows(self, tokens: np.ndarray, starts: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(tokens[starts[:, None] + np.arange(self._context + 1)], np.int64))
