"""Options that choose which tests run, and the order in which their files are handed to pytest's workers."""

import sys
from collections import Counter

import pytest

from tests.support import interpreters


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the first test of each file")
    parser.addoption(
        "--new-interpreters", action="store_true", help="start every program anew, not from the fork server"
    )


def pytest_configure(config):
    if config.getoption("--new-interpreters"):
        interpreters.is_enabled = False


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        _keep_first_of_each_file(config, items)
    if hasattr(config, "workerinput"):
        _start_long_files_early(items)


def _keep_first_of_each_file(config, items):
    """Files mirror the source, so that reaches every part."""
    firsts = {}
    for item in items:
        if not (item.get_closest_marker("gpu") or item.get_closest_marker("triton")):
            firsts.setdefault(item.path, item)
    config.hook.pytest_deselected(items=[item for item in items if item is not firsts.get(item.path)])
    items[:] = firsts.values()


def _start_long_files_early(items):
    """Files with slow tests often wait, so they are spread among the others. The shortest come last."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    others = Counter(item.path for item in items if item.path not in slow)
    places = {}
    for files, last_place in ((slow, 0.5), (others, 1.0)):
        places |= {path: last_place * n / len(files) for n, (path, _) in enumerate(files.most_common())}
    items.sort(key=lambda item: (places[item.path], item.path))


@pytest.fixture(autouse=True, scope="session")
def _skip_new_interpreters(pytestconfig):
    """Each takes seconds to import torch, and a handful of such tests would double the time."""

    def skip_python(event, arguments):
        if event == "subprocess.Popen" and sys.executable in map(str, arguments[1]):
            pytest.skip("--quick starts no new interpreter")

    if pytestconfig.getoption("--quick"):
        sys.addaudithook(skip_python)
