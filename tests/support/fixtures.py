"""Fixtures that any test may ask for. Those of models import transformers late, since it takes seconds."""

import pytest

from tests.support.fleet import Fleet
from tests.support.forked_workers import Crowd
from tests.support.pool import Pool
from thinwire.elastic.membership import founding
from thinwire.optim.local_sgd.streaming import pace


@pytest.fixture
def fleet(monkeypatch):
    monkeypatch.delenv("THINWIRE_SECRET", raising=False)
    monkeypatch.setattr(founding, "_LISTEN_SECONDS", 0.0)
    fleet = Fleet()
    yield fleet
    fleet.shut_down()


@pytest.fixture
def near_bound(monkeypatch):
    """Under "auto", workers with steps as short as a test's would run hundreds of steps apart."""
    monkeypatch.setattr(pace, "LONGEST_LEAD", 12)


@pytest.fixture
def pair():
    """`pair(work, *arguments)` is `work(rank, *arguments)` from two workers, as under torchrun."""
    pool = Pool(2, as_torchrun=True)
    yield lambda *call: tuple(pool(*call))
    pool.close()


@pytest.fixture(scope="session")
def lightning_pair():
    """As `pair`, but the workers last, since each takes seconds to import Lightning."""
    pool = Pool(2, as_torchrun=True)
    yield pool
    pool.close()


@pytest.fixture
def crowd():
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
