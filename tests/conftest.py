import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.fixtures", "tests.support.isolation"]

# The suite needs no network, and leaves the user's caches alone. TRL would also send telemetry.
_cache = tempfile.TemporaryDirectory(prefix="thinwire-tests-")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=_cache.name)
os.environ.update(XDG_STATE_HOME=_cache.name)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: the first test of each file; `make test-quick` runs it")


@pytest.hookimpl(tryfirst=True)  # so that -m sees the marks
def pytest_collection_modifyitems(items):
    firsts = {}
    for item in items:
        if not any(map(item.get_closest_marker, ["slow", "install", "gpu", "triton"])):
            firsts.setdefault(item.path, item)
    for item in firsts.values():
        item.add_marker("quick")
