"""The pages agree with the package and with each other, and none has an example that no test runs."""

import doctest
import importlib
import re

import pytest
import torch

import thinwire
from tests.docs.blocks import BLOCKS, PAGES, ROOT, TAKEN
from tests.support.fleet import free_address


def test_every_example_has_a_test():
    for path in ROOT.glob("tests/**/test_*.py"):
        if "tests.docs.blocks" in path.read_text():
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    assert {block.language for block in BLOCKS} <= {"python", "diff", "sh", "text", "json", "ini"}
    examples = [b for b in BLOCKS if b.language in ("python", "diff")]
    untested = [str(block) for block in examples if block not in TAKEN]
    assert examples and not untested, "give each a test, with @example(page, heading)"


@pytest.mark.parametrize("name", [n for n in thinwire.__all__ if ">>>" in getattr(thinwire, n).__doc__])
def test_docstring_examples(name, tmp_path):
    names = {"torch": torch, "thinwire": thinwire, "folder": tmp_path, name: getattr(thinwire, name)}
    names["address"] = free_address()
    example = doctest.DocTestParser().get_doctest(names[name].__doc__, names, name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted and not results.failed


def test_the_api_pages_show_all_that_is_public():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/api/*.md"))
    assert set(thinwire.__all__) <= set(re.findall(r"^::: thinwire\.(\w+)$", pages, re.M))


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    pages = [page.relative_to(ROOT) for page in ROOT.glob("docs/*/*.md")]
    assert pages and [str(page) for page in pages if f"({page})" not in table] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor and linked.parent.name != "api":  # the site's build checks those, which it generates
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
