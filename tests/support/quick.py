"""`pytest --quick` runs the first test of each file. Files mirror the source, so that reaches every part."""

import sys

import pytest


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the first test of each file")


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        firsts = {}
        for item in items:
            if not (item.get_closest_marker("gpu") or item.get_closest_marker("triton")):
                firsts.setdefault(item.path, item)
        config.hook.pytest_deselected(items=[item for item in items if item is not firsts.get(item.path)])
        items[:] = firsts.values()


@pytest.fixture(autouse=True, scope="session")
def _skip_new_interpreters(pytestconfig):
    """Each takes seconds to import torch, and a handful of such tests would double the time."""

    def skip_python(event, arguments):
        if event == "subprocess.Popen" and sys.executable in map(str, arguments[1]):
            pytest.skip("--quick starts no new interpreter")

    if pytestconfig.getoption("--quick"):
        sys.addaudithook(skip_python)
