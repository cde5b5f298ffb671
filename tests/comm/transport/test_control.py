"""The control channel keeps strangers out of a run. Everything here stays on loopback."""

import logging
import random
import socket
import struct

import pytest

from tests.support.fleet import assert_each_step_once, in_thread, train, wait_until
from thinwire import ElasticGroup
from thinwire.comm.transport import control, handshake
from thinwire.comm.transport.addresses import split_address
from thinwire.errors import MismatchError

SECRET = "correct horse battery staple"


def connect(address):
    return socket.create_connection(split_address(address), timeout=10)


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
    monkeypatch.setattr(control, "_MAX_STRANGERS", 4)
    members = fleet.found(2, heartbeat_timeout=60.0)
    idle = [connect(members[0].group.address) for _ in range(12)]
    read_to_end(idle[0])  # it would time out if the connection stayed open
    assert len(fleet.add(members[0]).group.members) == 2
    assert_undisturbed(members)


def test_a_malformed_message_from_a_peer_costs_only_its_connection(fleet):
    members = fleet.found(2)
    sender = fleet.add(members[0]).group._membership.channel
    for message in ({}, {"status": {"no such field": 1}}, {"name": "n", "key": "k", "value": "not hex"}):
        link = sender.links[members[0].group.address]
        wait_until(lambda link=link: link.writer)
        writer = link.writer
        sender.call(lambda message=message: sender.send(members[0].group.address, message))
        wait_until(lambda link=link, writer=writer: link.writer is not writer)
    assert_undisturbed(members)
