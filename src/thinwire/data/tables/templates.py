"""A record's cells, in whatever shape, to the row that a task trains on."""

import json
import os
from typing import Any

from thinwire.data.source import Task
from thinwire.data.tables.records import REPEATED, Cells, cells_of
from thinwire.data.tables.shapes import INSTRUCTION_INPUTS, Shape

Chat = list[dict[str, str]]
Row = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_REPLY_MARK = "\n\nAssistant:"  # in transcripts such as Anthropic's HH-RLHF


class CellError(Exception):
    """The record cannot be used. The caller knows its place."""


class EmptyCellError(CellError):
    """The record lacks something, so it is passed over."""


def make_row(cells: Cells, shape: Shape, task: Task) -> Row:
    parts: Row = {part: _required(cells, name, part) for part, name in shape.items()}
    if "text" not in parts and "messages" not in parts:
        prompt, answers = _exchange(parts.pop("prompt", None), list(parts.values()), cells, shape)
        if task == "preference":
            return {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}
        parts = {"prompt": prompt, "completion": answers[0]}
    if task == "text":
        return {"text": "".join(map(_as_text, parts.values())), "ends_document": True}
    return parts


def _as_text(part: str | Chat) -> str:
    return part if isinstance(part, str) else "".join(f"{turn['role']}: {turn['content']}\n" for turn in part)


def _exchange(prompt: Any, answers: list[Any], cells: Cells, shape: Shape) -> tuple[Any, list[Any]]:
    """The prompt and its answers, either all as strings or all as chats."""
    if all(isinstance(part, str) for part in (prompt or "", *answers)):
        return _split_texts(answers) if prompt is None else _fill_template(prompt, answers, cells, shape)
    answers = [_as_chat(answer, "assistant") for answer in answers]
    shared = _shared_turns(answers)
    repeats_prompt = shared and (isinstance(prompt, str) or shared[: len(prompt or [])] == prompt)
    if prompt is None or (repeats_prompt and shared[0]["role"] != "assistant"):
        return _require_prompt(shared), [answer[len(shared) :] for answer in answers]
    return _as_chat(prompt, "user"), answers


def _as_chat(part: str | Chat, role: str) -> Chat:
    return [{"role": role, "content": part}] if isinstance(part, str) else part


def _fill_template(prompt: str, answers: list[str], cells: Cells, shape: Shape) -> tuple[str, list[str]]:
    if shape["prompt"] == "question":
        return f"Question: {prompt}\n\nAnswer:", [f" {answer}" for answer in answers]
    if shape["prompt"] == "instruction":
        inputs = (_text(cells.get(name), name) for name in INSTRUCTION_INPUTS if name not in shape.values())
        given = "".join(f"### Input:\n{text}\n\n" for text in inputs if text.strip())
        return f"### Instruction:\n{prompt}\n\n{given}### Response:\n", answers
    return prompt, answers


def _shared_turns(chats: list[Chat]) -> Chat:
    """The turns with which all the chats begin, leaving each at least one."""
    first, longest = chats[0], min(map(len, chats)) - 1
    return first[: next((i for i in range(longest) if any(chat[i] != first[i] for chat in chats)), longest)]


def _split_texts(texts: list[str]) -> tuple[str, list[str]]:
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)
    if _REPLY_MARK in shared:
        end = shared.rindex(_REPLY_MARK) + len(_REPLY_MARK)
    else:  # before a space, since a cut inside a word would change its tokens
        end = max(shared.rfind(" "), shared.rfind("\n"), 0)
    _require_prompt(shared[:end].strip())
    if not all(text[end:].strip() for text in texts):
        raise EmptyCellError("an answer is empty")
    return shared[:end], [text[end:] for text in texts]


def _require_prompt(shared: str | Chat) -> str | Chat:
    if not shared:
        raise CellError(
            "there is no prompt column, and the two answers do not begin alike: name it with --prompt_column"
        )
    return shared


def _required(cells: Cells, name: str, part: str) -> str | Chat:
    value = cells.get(name)
    if part == "messages" and isinstance(value, str) and value.strip():  # a chat in a CSV cell
        try:
            value = json.loads(value, parse_int=str, parse_float=str)
        except (json.JSONDecodeError, RecursionError):
            value = None
        if not isinstance(value, list):
            raise CellError(f"{name!r} is not a JSON list of messages")
    if isinstance(value, list) and part != "text":
        chat = [_turn(turn, name) for turn in value]
        if any(turn["content"].strip() for turn in chat):
            return chat
    elif (text := _text(value, name)).strip():
        if part == "messages":
            raise CellError(f"{name!r} is not a list of messages")
        return text
    raise EmptyCellError(f"{name!r} is empty")


def _turn(turn: Any, name: str) -> dict[str, str]:
    fields = cells_of(turn.items()) if isinstance(turn, dict) else {}
    if fields.get("tool_calls") or fields.get("function_call"):
        raise CellError(f"{name!r} has tool calls, which are not supported: write them into the content")
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if not isinstance(role, str) or not role.strip() or not fields.keys() & {"content", "value"}:
        raise CellError(f"{name!r} holds a list, but not of messages that each have a role and content")
    if isinstance(content, list) and all(isinstance(c, dict) and c.get("type") == "text" for c in content):
        content = "".join(_text(piece.get("text"), name) for piece in content)
    if content is None:
        raise EmptyCellError(f"a message in {name!r} is empty")
    role = _text(role, name).strip().lower()
    return {"role": _ROLES.get(role, role), "content": _text(content, name)}


def _text(value: Any, name: str) -> str:
    if value is REPEATED:
        raise CellError(f"two columns are called {name!r}: rename one")
    if isinstance(value, list | dict):
        raise CellError(f"{name!r} holds {'a list' if isinstance(value, list) else 'an object'}, not text")
    if value is None or value != value:  # NaN is how pandas leaves a cell empty
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    try:
        text = value.decode() if isinstance(value, bytes) else str(value)
        text.encode()  # a JSON escape can spell half of a surrogate pair
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise CellError(f"{name!r} is not valid Unicode text ({error.reason})") from error
    return text
