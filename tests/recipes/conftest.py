"""Small data files."""

import pytest

from tests.support import tiny
from tests.support.recipes import TEXT


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def questions(tmp_path):
    return tiny.save_jsonl(tiny.QUESTIONS, tmp_path / "questions.jsonl")
