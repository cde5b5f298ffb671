"""Finding the run, and keeping strangers out of it. Everything here stays on loopback."""

import logging
import random
import socket
import struct
import threading

import pytest

from tests.support.fleet import assert_each_step_once, free_address, in_thread, train, wait_until
from thinwire import ElasticGroup
from thinwire.comm.transport import control as channel
from thinwire.comm.transport import handshake
from thinwire.elastic import settings
from thinwire.errors import ExchangeError, InputError, MismatchError

SECRET = "correct horse battery staple"
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}


def connect(address):
    return socket.create_connection(settings.split_address(address), timeout=10)


def read_to_end(connection):
    try:
        return b"".join(iter(lambda: connection.recv(4096), b""))
    except ConnectionResetError:
        return b""


def assert_undisturbed(members):
    assert_each_step_once(train(members, 3), 3)
    assert members[0].group.lineage["epoch"] == 0


@pytest.mark.parametrize(("ours", "theirs"), [(SECRET, "another"), (SECRET, None), (None, SECRET)])
def test_a_wrong_secret_is_refused(fleet, caplog, ours, theirs):
    caplog.set_level(logging.DEBUG)
    members = fleet.found(2, secret=ours)
    with pytest.raises(MismatchError, match="has another secret") as refusal:
        fleet.add(members[1], secret=theirs)
    assert_undisturbed(members)
    assert "refused a connection" in caplog.text
    assert SECRET not in caplog.text + str(refusal.value) + repr(members[0].group._membership.endpoint)


def test_the_secret_comes_from_the_environment_and_never_crosses_the_wire(fleet, monkeypatch):
    [first] = fleet.found(1, secret=SECRET)
    monkeypatch.setenv("THINWIRE_SECRET", SECRET + "\n")
    from_caller, from_listener = bytearray(), bytearray()

    def pump(source, target, record):
        while data := source.recv(4096):
            record += data
            target.sendall(data)

    def relay(listener):
        caller, upstream = listener.accept()[0], connect(first.group.address)
        in_thread(lambda: pump(upstream, caller, from_listener))
        pump(caller, upstream, from_caller)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_thread(lambda: relay(listener))
        ElasticGroup(f"127.0.0.1:{listener.getsockname()[1]}").close()
    assert b"status" in from_caller and from_listener
    for spelling in (SECRET.encode(), SECRET.encode().hex().encode()):
        assert spelling not in from_caller + from_listener
    with connect(first.group.address) as replay:
        replay.sendall(from_caller)
        assert b'"id"' not in read_to_end(replay)


def test_another_protocol_version_is_refused_on_both_sides(fleet, caplog):
    greeting = struct.pack("<8sH16s", b"thinwire", 99, bytes(16))
    members = fleet.found(2)
    with connect(members[0].group.address) as caller:
        caller.sendall(greeting)
        assert len(read_to_end(caller)) == len(greeting)
    assert "speaks version 99" in caplog.text
    assert_undisturbed(members)

    with socket.create_server(("127.0.0.1", 0)) as newer:
        kept = []
        in_thread(lambda: (kept.append(newer.accept()[0]), kept[0].sendall(greeting)))
        with pytest.raises(
            MismatchError, match=f"version 99 .* this worker version {handshake.PROTOCOL_VERSION}"
        ):
            ElasticGroup(f"127.0.0.1:{newer.getsockname()[1]}", timeout=10)


@pytest.mark.parametrize(
    "garbage",
    [b"", b"thin", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", b"thinwire\x01\x00" + bytes(500), None],
)
def test_garbage_on_the_port(fleet, garbage):
    members = fleet.found(2)
    with connect(members[0].group.address) as stranger:
        stranger.sendall(random.Random(0).randbytes(50_000) if garbage is None else garbage)
    assert_undisturbed(members)


def test_idle_connections_neither_pile_up_nor_keep_a_worker_out(fleet, monkeypatch):
    monkeypatch.setattr(channel, "_MAX_STRANGERS", 4)
    members = fleet.found(2, heartbeat_timeout=60.0)
    idle = [connect(members[0].group.address) for _ in range(12)]
    read_to_end(idle[0])  # it would time out if the connection stayed open
    assert len(fleet.add(members[0]).group.members) == 2
    assert_undisturbed(members)


def test_a_malformed_message_from_a_peer_costs_only_its_connection(fleet):
    members = fleet.found(2)
    sender = fleet.add(members[0]).group._membership.channel
    for message in ({}, {"status": {"no such field": 1}}, {"key": "k", "value": "not hex"}):
        link = sender.links[members[0].group.address]
        wait_until(lambda link=link: link.writer)
        writer = link.writer
        sender.call(lambda message=message: sender.send(members[0].group.address, message))
        wait_until(lambda link=link, writer=writer: link.writer is not writer)
    assert_undisturbed(members)


def test_off_loopback_a_secret_is_needed(fleet):
    for secret in (None, " \n"):
        with pytest.raises(InputError, match="needs a shared secret: set THINWIRE_SECRET"):
            settings.Endpoint.choose("192.0.2.1:29501", None, secret, is_first=True)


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


def test_a_port_that_is_taken(fleet):
    fleet.found(1)
    with pytest.raises(InputError, match=f"cannot listen on {fleet.address}: Address already in use"):
        ElasticGroup(fleet.address, rank=0, world_size=1)


def test_a_run_that_never_begins_names_who_is_missing_and_leaves_no_thread(fleet):
    threads = set(threading.enumerate())
    starting = [
        in_thread(
            lambda rank=rank: ElasticGroup(fleet.address, rank=rank, world_size=3, timeout=1.2 - rank / 10)
        )
        for rank in (0, 2)
    ]
    assert "worker 1 of 3 never came" in str(starting[0].exception(10))
    assert "some of its ranks never came" in str(starting[1].exception(10))
    with pytest.raises(ExchangeError, match=f"nobody answered at {fleet.address} within 0.2 s"):
        ElasticGroup(fleet.address, timeout=0.2)
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_another_world_size_is_refused(fleet):
    first = in_thread(lambda: ElasticGroup(fleet.address, rank=0, world_size=2, timeout=10))
    with pytest.raises(InputError, match="world_size is 3 here, and 2 on rank 0"):
        ElasticGroup(fleet.address, rank=1, world_size=3, timeout=10)
    with ElasticGroup(fleet.address, rank=1, world_size=2), first.result(10) as group:
        assert group.size == 2


def test_any_one_of_several_addresses_will_do(fleet):
    members = fleet.found(2)
    with ElasticGroup(f"{free_address()}, {members[1].group.address}", timeout=10) as group:
        assert group.members == members[0].group.members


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
    }


def test_from_env_says_what_is_missing(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(InputError, match="RANK is not set. Launch with torchrun.* THINWIRE_JOIN"):
        ElasticGroup.from_env()
