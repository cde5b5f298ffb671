"""The pages agree with the package and with each other, and none has an example that no test runs."""

import doctest
import importlib
import inspect
import re
from operator import attrgetter

import pytest
import torch

import thinwire
from tests.docs.blocks import BLOCKS, PAGES, ROOT, TAKEN
from tests.support.fleet import free_address


def test_every_example_has_a_test():
    for path in ROOT.glob("tests/**/test_*.py"):
        if "tests.docs.blocks" in path.read_text():
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    assert {block.language for block in BLOCKS} <= {"python", "diff", "sh", ""}
    examples = [b for b in BLOCKS if b.language in ("python", "diff") and not b.is_signature]
    untested = [str(block) for block in examples if block not in TAKEN]
    assert examples and not untested, "give each a test, with @example(page, heading)"


def outline(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.is_signature], ids=str)
def test_signatures_are_the_real_ones(block):
    for signature in re.split(r"\n(?=\w)", block.text.strip()):
        name, parameters = re.fullmatch(r"([\w.]+)(\(.*\))(?: -> \w+)?", signature, re.S).groups()
        exec(f"def documented{parameters}: ...", names := {})
        assert outline(names["documented"]) == outline(attrgetter(name)(thinwire)), name


@pytest.mark.parametrize("name", [n for n in thinwire.__all__ if ">>>" in getattr(thinwire, n).__doc__])
def test_docstring_examples(name, tmp_path):
    names = {"torch": torch, "thinwire": thinwire, "folder": tmp_path, name: getattr(thinwire, name)}
    names["address"] = free_address()
    example = doctest.DocTestParser().get_doctest(names[name].__doc__, names, name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted and not results.failed


def test_the_api_page_names_all_that_is_public():
    index = (ROOT / "docs/api.md").read_text().partition("\n## ")[0]
    assert set(thinwire.__all__) <= set(re.findall(r"`(\w+)`", index))


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.is_file(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
