import re

from tests.support import ROOT


def test_the_messages_and_flags_that_it_quotes_are_real():
    source = "".join(path.read_text() for path in ROOT.glob("src/thinwire/**/*.py"))
    page = re.sub(r"```.*?```", "", (ROOT / "docs/how-to/troubleshooting.md").read_text(), flags=re.S)
    quoted = re.findall(r"`([^`]+)`", page)
    messages = [text for text in quoted if " " in text and not text.startswith(("thinwire ", "--"))]
    assert len(messages) > 5 and [text for text in messages if text not in source] == []
    flags = {flag.replace("-", "_") for text in quoted for flag in re.findall(r"^--([\w-]+)", text)}
    assert flags and [name for name in flags if f"\n    {name}: " not in source] == []
