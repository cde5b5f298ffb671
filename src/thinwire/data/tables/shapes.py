"""Which of a table's columns play which part."""

import dataclasses
import itertools
from collections.abc import Collection

from thinwire.data.files import NoTextError
from thinwire.data.source import Columns, Task
from thinwire.data.tables.records import column_key
from thinwire.errors import InputError

Shape = dict[str, str]  # from a field of `Columns` to the table's column

INSTRUCTION_INPUTS = ("input", "context")
_PROMPTS = ("prompt", "question", "instruction", "input")
_COMPLETIONS = ("completion", "answer", "output", "response", "response_j", "chosen")
_USUAL_PAIRS = (("prompt", "completion"), ("question", "answer"), ("instruction", "output"))

_TEXTS = [{"text": "text"}]
_CHATS = [{"messages": name} for name in ("messages", "conversations", "conversation")]
_PAIRS = [
    {"prompt": prompt, "completion": completion}
    for prompt, completion in (*_USUAL_PAIRS, *itertools.product(_PROMPTS, _COMPLETIONS))
]
_ANSWERS = [{"chosen": "chosen", "rejected": "rejected"}, {"chosen": "response_j", "rejected": "response_k"}]
_PREFERENCES = [{"prompt": prompt, **answers} for prompt in _PROMPTS for answers in _ANSWERS] + _ANSWERS

# The first shape that fits is taken.
_SHAPES: dict[Task, list[Shape]] = {
    "text": _TEXTS + _CHATS + _PAIRS + _PREFERENCES,
    "sft": _CHATS + _PAIRS + _TEXTS + _PREFERENCES,
    "preference": _PREFERENCES,
}
_USUAL = "text, messages, prompt/completion, question/answer or instruction/output"
_ADVICE: dict[Task, str] = {
    "text": f"expected {_USUAL}; name another with --text_column (--text-column in thinwire train)",
    "sft": f"expected {_USUAL}; name others with --prompt_column and --completion_column, or --text_column",
    "preference": "expected prompt/chosen/rejected or question/response_j/response_k; name others with "
    "--prompt_column, --chosen_column and --rejected_column",
}


class Shapes:
    """The shapes that serve a task, given the columns that the user named."""

    def __init__(self, task: Task, columns: Columns) -> None:
        if task not in _SHAPES:
            raise ValueError(f"task must be one of {', '.join(_SHAPES)}, not {task!r}")
        self.task = task
        self.named = {part: column_key(name) for part, name in dataclasses.asdict(columns).items() if name}
        shapes = [shape | self.named for shape in _SHAPES[task] if self.named.keys() <= shape.keys()]
        self._shapes = [shape for shape in shapes if len(set(shape.values())) == len(shape)]
        if not self._shapes:
            raise InputError(
                f"the column options ({self._options()}) do not make a {task} row: name different columns "
                "for one of text, messages, prompt/completion and prompt/chosen/rejected"
                + (", of which only the last holds a preference" if task == "preference" else "")
            )
        self.columns = {name for shape in self._shapes for name in shape.values()} | {*INSTRUCTION_INPUTS}

    def find(self, names: Collection[str]) -> Shape | None:
        return next((shape for shape in self._shapes if all(name in names for name in shape.values())), None)

    def follow(self, current: Shape | None, names: Collection[str]) -> Shape | None:
        """The shape of the next record. One that lacks a key is incomplete, not of a lesser shape."""
        found = self.find(names)
        if found and current and any(name in names for name in current.values()):
            return min(found, current, key=self._shapes.index)
        return found or current

    def select(self, place: str, names: list[str]) -> list[str]:
        """Those of a typed table's columns that are worth decoding."""
        if not self.find([column_key(name) for name in names]):
            raise self.mismatch(place, names)
        return [name for name in names if column_key(name) in self.columns]

    def mismatch(self, place: str, names: Collection[str]) -> NoTextError:
        found = ", ".join(repr(name[:30]) for name in itertools.islice(names, 12)) or "none"
        more = ", ..." if len(names) > 12 else ""
        asked = f" for {self._options()}" if self.named else ""
        return NoTextError(f"{place}: no usable columns{asked} (found {found}{more}): {_ADVICE[self.task]}")

    def _options(self) -> str:
        return ", ".join(f"{part} column {name!r}" for part, name in self.named.items())
