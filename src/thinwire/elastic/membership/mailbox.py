"""Holds the addresses that processes send each other over the control channel, to open a connection."""

import threading
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from thinwire.comm.transport.control import ControlChannel


class Mailbox:
    """Values by the name of their connection and a key. They may come before that connection is made here."""

    def __init__(self, channel: ControlChannel, lock: threading.Condition) -> None:
        self._channel, self._lock = channel, lock
        self._entries: dict[tuple[str, str], tuple[float, bytes]] = {}  # with the time at which each came

    def post(self, name: str, key: str, value: bytes, addresses: Iterable[str]) -> None:
        """Puts it in this mailbox, and in those of the processes at `addresses`."""
        self.receive(message := {"name": name, "key": key, "value": value.hex()})
        for address in addresses:
            self._channel.call(partial(self._channel.send, address, message))

    def receive(self, message: dict[str, Any]) -> None:
        with self._lock:
            self._entries[message["name"], message["key"]] = time.monotonic(), bytes.fromhex(message["value"])

    def read(self, name: str) -> dict[str, bytes]:
        with self._lock:
            return {key: value for (of, key), (_, value) in self._entries.items() if of == name}

    def discard(self, name: str | None = None, *, before: float = -float("inf")) -> None:
        """Drops the values of the connection `name`, and any that came `before` that time."""
        with self._lock:
            self._entries = {k: v for k, v in self._entries.items() if k[0] != name and v[0] >= before}
