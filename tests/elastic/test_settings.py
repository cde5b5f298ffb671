"""An ElasticGroup's arguments, as given and as read from the environment."""

import pytest

from tests.support.fleet import free_address
from thinwire import ElasticGroup
from thinwire.comm.transport.addresses import Endpoint
from thinwire.elastic import settings
from thinwire.errors import InputError

SECRET = "correct horse battery staple"
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}


def test_off_loopback_a_secret_is_needed(fleet):
    for secret in (None, " \n"):
        with pytest.raises(InputError, match="needs a shared secret: set THINWIRE_SECRET"):
            Endpoint.choose("192.0.2.1:29501", None, secret, is_first=True)


@pytest.mark.parametrize(
    ("address", "options", "message"),
    [
        ("127.0.0.1", {}, "is not HOST:PORT"),
        ("127.0.0.1:0", {}, "is not HOST:PORT"),
        ("127.0.0.1:65536", {}, "is not HOST:PORT"),
        ("tcp://127.0.0.1:5", {}, "is not HOST:PORT"),
        ("::1:5", {}, "is not HOST:PORT"),
        (("127.0.0.1", 5), {}, "an address is a string"),
        ("0.0.0.0:29501", {}, "names no interface"),
        (None, {"rank": 2, "world_size": 2}, "rank must be from 0"),
        (None, {"rank": 0}, "rank must be from 0"),
        (None, {"min_workers": 0}, "min_workers must be"),
        (None, {"heartbeat_timeout": 0}, "heartbeat_timeout must be above 0"),
        (None, {"timeout": float("inf")}, "timeout must be above 0"),
        (None, {"straggler_timeout": float("nan")}, "straggler_timeout must be above 0"),
        (None, {"secret": b"bytes"}, "secret must be a string"),
    ],
)
def test_bad_arguments(address, options, message):
    with pytest.raises(InputError, match=message):
        ElasticGroup(address or free_address(), **options)


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({}, "192.0.2.1:29501"),
        ({"THINWIRE_PORT": "7000", "MASTER_ADDR": "fd00::1"}, "[fd00::1]:7000"),
        ({"LOCAL_WORLD_SIZE": "4"}, "127.0.0.1:29501"),
        ({"LOCAL_WORLD_SIZE": "4", "THINWIRE_SECRET": SECRET}, "192.0.2.1:29501"),
        ({"LOCAL_WORLD_SIZE": "2"}, "192.0.2.1:29501"),
    ],
)
def test_torchruns_variables(fleet, monkeypatch, variables, address):
    for name, value in {**TORCHRUN, **variables}.items():
        monkeypatch.setenv(name, value)
    assert settings.arguments_from_environment() == {
        "address": address,
        "rank": 1,
        "world_size": 4,
        "listen": None,
        "announce": None,
    }


def test_from_env_says_what_is_missing(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(InputError, match="RANK is not set. Launch with torchrun.* THINWIRE_JOIN"):
        ElasticGroup.from_env()


def test_the_launchers_min_workers_is_never_overruled_in_silence(monkeypatch):
    monkeypatch.setenv("THINWIRE_JOIN", "127.0.0.1:1")
    monkeypatch.setenv("THINWIRE_MIN_WORKERS", "2")
    assert settings.arguments_from_environment()["min_workers"] == 2
    with pytest.raises(InputError, match="sets min_workers=3, and --min-workers"):
        settings.arguments_from_environment(min_workers=3)
