"""What a socket is told, by what the machine allows."""

import socket
import sys

import pytest

from thinwire._utils import system


def algorithm_of(connection):
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a socket choose")
@pytest.mark.parametrize(
    ("restarts", "wanted", "keeps", "changes"),
    [("1", b"reno", True, True), ("1", b"unknown", False, False), ("0", b"reno", True, False)],
)
def test_a_socket_changes_its_algorithm_if_it_must_and_may(
    tmp_path, monkeypatch, restarts, wanted, keeps, changes
):
    (sysctl := tmp_path / "sysctl").write_text(restarts + "\n")
    monkeypatch.setattr(system, "_RESTARTS", sysctl)
    monkeypatch.setattr(system, "_ALGORITHM", wanted)  # all kernels allow Reno
    with socket.create_server(("127.0.0.1", 0)) as server:
        default = algorithm_of(server)
        assert system.keep_window(server) is keeps
        with socket.create_connection(server.getsockname()), server.accept()[0] as accepted:
            assert algorithm_of(accepted) == (wanted if changes else default)
