"""The rows that each shape gives for each task."""

import json

import pytest

from thinwire.errors import InputError, ThinwireWarning

ASK = {"role": "user", "content": "Hi"}
GOOD = {"role": "assistant", "content": "Hello"}
BAD = {"role": "assistant", "content": "Go"}
QUESTION = {"prompt": "Question: Q\n\nAnswer:", "completion": " A"}
PAIR = {"question": "Q", "response_j": "A", "response_k": "B"}
CHAT_PAIR = {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant:"


@pytest.mark.parametrize(
    ("record", "row", "text"),
    [
        ({"text": " a ", "id": 1}, {"text": " a "}, " a "),
        ({"question": "Q", "answer": "A"}, QUESTION, "Question: Q\n\nAnswer: A"),
        (PAIR, QUESTION, "Question: Q\n\nAnswer: A"),
        ({"prompt": "a ", "completion": "b"}, {"prompt": "a ", "completion": "b"}, "a b"),
        (
            {"instruction": "Add", "input": "", "output": "3", "text": "ready"},
            {"prompt": "### Instruction:\nAdd\n\n### Response:\n", "completion": "3"},
            "ready",
        ),
        (
            {"instruction": "Add", "input": "1 2", "output": "3"},
            {"prompt": "### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n", "completion": "3"},
            "### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n3",
        ),
    ],
)
def test_string_shapes(rows_of, record, row, text):
    assert rows_of("a.jsonl", json.dumps(record)) == [row]
    assert rows_of("a.jsonl", json.dumps(record), "text") == [{"text": text, "ends_document": True}]


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"prompt": "Hi", "messages": [ASK, GOOD]}, {"messages": [ASK, GOOD]}),
        ({"messages": json.dumps([ASK, GOOD])}, {"messages": [ASK, GOOD]}),
        (
            {"messages": [{"Role": "User", "content": [{"type": "text", "text": "Hi"}]}, GOOD]},
            {"messages": [ASK, GOOD]},
        ),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            {"messages": [ASK, GOOD]},
        ),
        ({"prompt": [ASK], "completion": [GOOD]}, {"prompt": [ASK], "completion": [GOOD]}),
        ({"prompt": [ASK], "completion": "Hello"}, {"prompt": [ASK], "completion": [GOOD]}),
        ({"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, {"prompt": [ASK], "completion": [GOOD]}),
    ],
)
def test_chat_shapes(rows_of, record, row):
    assert rows_of("a.jsonl", json.dumps(record)) == [row]
    assert rows_of("a.jsonl", json.dumps(record), "text")[0]["text"] == "user: Hi\nassistant: Hello\n"


@pytest.mark.parametrize(
    ("record", "row"),
    [
        (PAIR, {"prompt": "Question: Q\n\nAnswer:", "chosen": " A", "rejected": " B"}),
        ({"prompt": "p", "chosen": "a", "rejected": "b"}, {"prompt": "p", "chosen": "a", "rejected": "b"}),
        (
            {"chosen": "Sky is blue", "rejected": "Sky is black"},
            {"prompt": "Sky is", "chosen": " blue", "rejected": " black"},
        ),
        (
            {"chosen": f"{TRANSCRIPT} I can", "rejected": f"{TRANSCRIPT} I won't"},
            {"prompt": TRANSCRIPT, "chosen": " I can", "rejected": " I won't"},
        ),
        (CHAT_PAIR, CHAT_PAIR),
        ({"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, CHAT_PAIR),
        ({"prompt": "Hi", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, CHAT_PAIR),
        ({"prompt": [ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, CHAT_PAIR),
        ({"prompt": "Hi", "chosen": [GOOD], "rejected": [BAD]}, CHAT_PAIR),
    ],
)
def test_preference_shapes(rows_of, record, row):
    assert rows_of("a.jsonl", json.dumps(record), "preference") == [row]


def test_options_name_other_columns(rows_of):
    table = "text,In Put,Good,Bad,question\nt,p,g,b,Q\n"
    assert rows_of("a.csv", table, text="GOOD") == [{"text": "g"}]
    assert rows_of("a.txt", table, prompt="in_put", completion="good") == [{"prompt": "p", "completion": "g"}]
    assert rows_of("a.csv", table, "preference", chosen="Good", rejected="Bad") == [
        {"prompt": "Question: Q\n\nAnswer:", "chosen": " g", "rejected": " b"}
    ]
    assert rows_of("a.jsonl", json.dumps({"log": [ASK]}), messages="log") == [{"messages": [ASK]}]


def test_a_record_that_lacks_a_key_does_not_take_a_lesser_shape(rows_of):
    records = [{"question": "Q", "answer": "A", "text": "passage"}, {"question": "Q", "text": "passage"}]
    with pytest.warns(ThinwireWarning, match="'answer' is empty"):
        assert rows_of("a.json", json.dumps(records)) == [QUESTION]


@pytest.mark.parametrize(
    ("record", "task", "columns", "match"),
    [
        ({"text": "a"}, "text", {"text": "body"}, r"for text column 'body' \(found 'text'\).*--text-column"),
        ({"text": "a"}, "sft", {"text": "text", "prompt": "p"}, "column options.*do not make"),
        ({"text": "a"}, "sft", {"prompt": "text", "completion": "text"}, "name different columns"),
        ({"question": "Q", "answer": "A"}, "preference", {}, "line 1: no usable columns.*--chosen_column"),
        (
            {"query": "Q", "chosen": "a", "rejected": "b"},
            "preference",
            {},
            "line 1: there is no prompt column",
        ),
        ({"messages": "Hi"}, "sft", {}, "line 1: 'messages' is not a JSON list"),
        ({"messages": [{"role": "user"}]}, "sft", {}, "line 1: .*role and content"),
        ({"messages": [ASK, GOOD | {"tool_calls": [{}]}]}, "sft", {}, "line 1: .*tool calls"),
    ],
)
def test_an_unusable_shape_is_explained(rows_of, record, task, columns, match):
    with pytest.raises(InputError, match=match):
        rows_of("a.jsonl", json.dumps(record), task, **columns)
