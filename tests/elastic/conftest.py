import pytest

from tests.elastic.fleet import Fleet
from thinwire.elastic.membership import protocol as membership


@pytest.fixture
def fleet(monkeypatch):
    monkeypatch.delenv("THINWIRE_SECRET", raising=False)
    monkeypatch.setattr(membership, "_LISTEN_SECONDS", 0.0)
    fleet = Fleet()
    yield fleet
    fleet.shut_down()
