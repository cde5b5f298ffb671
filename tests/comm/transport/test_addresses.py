"""Ports that are held for a process that is still starting."""

import contextlib
import socket
import sys

import pytest

from thinwire.comm.transport.addresses import reserve_address


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot hold a port for another process")
def test_a_reserved_port_goes_only_to_a_server_that_names_it():
    def listen(port):
        with socket.create_server(("127.0.0.1", port)) as server:
            return server.getsockname()[1]

    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(reserve_address("127.0.0.1", 0)) for _ in range(100)]
        ports = [int(address.split(":")[1]) for address in addresses]
        assert {listen(0) for _ in range(3000)}.isdisjoint(ports)  # by chance, some 20 would be taken
        assert list(map(listen, ports)) == ports
