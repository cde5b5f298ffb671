"""Fixtures that any test may ask for. Each imports what it needs, since transformers takes seconds."""

import pytest


@pytest.fixture
def fleet(monkeypatch):
    from tests.support.fleet import Fleet
    from thinwire.elastic.membership import protocol

    monkeypatch.delenv("THINWIRE_SECRET", raising=False)
    monkeypatch.setattr(protocol, "_LISTEN_SECONDS", 0.0)
    fleet = Fleet()
    yield fleet
    fleet.shut_down()


@pytest.fixture(scope="session")
def pair():
    from tests.support.pair import Pair

    workers = Pair()
    yield workers
    workers.stop()


@pytest.fixture(scope="session")
def fork_server():
    """Started ahead of any test's own fixtures, whose folder and variables every worker would inherit."""
    from tests.support.forked_workers import SERVER

    SERVER.ensure_running()


@pytest.fixture
def crowd(fork_server):
    from tests.support.forked_workers import Crowd

    workers = Crowd()
    yield workers
    workers.stop()


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    from tests.support import tiny

    return tiny.save_model("gpt2", tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support import tiny

    return tiny.save_model("llama", tmp_path_factory.mktemp("llama"))
