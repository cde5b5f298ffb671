"""Where a process listens, and whom it calls."""

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from thinwire.errors import InputError

SECRET_VARIABLE = "THINWIRE_SECRET"


@dataclass(frozen=True)
class Endpoint:
    """One process's place on the network. All addresses in it are numeric."""

    contacts: list[str]
    host: str
    port: int  # 0 for any that is free
    secret: bytes = field(repr=False)

    @classmethod
    def choose(
        cls, address: str, listen: str | None, secret: str | None, *, is_first: bool, takes_port: bool = True
    ) -> "Endpoint":
        """The first worker listens at `address`, and the others on the interface that leads there."""
        if not isinstance(address, str):
            raise InputError(f'an address is a string such as "10.0.0.1:29501", not {address!r}')
        contacts = [resolve(part.strip()) for part in address.split(",")]
        host, port = contacts[0] if is_first else (_interface_towards(*contacts[0]), 0)
        if listen is not None:
            host, own_port = resolve(listen, needs_port=False)
            port = (own_port if takes_port else 0) or port
        secret = os.environ.get(SECRET_VARIABLE, "") if secret is None else secret
        if not isinstance(secret, str):
            raise InputError(f"secret must be a string, not {type(secret).__name__}")
        if not secret.strip() and not is_loopback(host):
            raise InputError(
                f"listening on {host}, which other machines can reach, needs a shared secret: set "
                f"{SECRET_VARIABLE} to the same long random string on every worker"
            )
        # Secrets come from files, which end with a line break on one host and not on another.
        return cls(
            [format_address(*contact) for contact in contacts], host, port, os.fsencode(secret.strip())
        )


def split_address(address: str, *, needs_port: bool = True) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not needs_port and (not colon or address.endswith("]")):
        host, port = address, "0"
    is_port = port.isascii() and port.isdigit() and len(port) < 6 and needs_port <= int(port) < 2**16
    if not host or not is_port or "/" in host or (":" in host and not host.startswith("[")):
        raise InputError(f"{address!r} is not HOST:PORT, such as 10.0.0.1:29501 or [fd00::1]:29501")
    return host.strip("[]"), int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(address: str, *, needs_port: bool = True) -> tuple[str, int]:
    name, port = split_address(address, needs_port=needs_port)
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot find the host {name!r}: {error}") from None
    # IPv4 first, so that every worker picks the same one of a name's addresses.
    host = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    if ipaddress.ip_address(host).is_unspecified:
        raise InputError(f"{name} names no interface: give the address at which the others reach the host")
    return host, port


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _interface_towards(host: str, port: int) -> str:
    with socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, port))  # looks up the route, and sends nothing
        except OSError as error:
            raise InputError(f"there is no route to {host}: {error.strerror}") from None
        return str(probe.getsockname()[0])


@contextlib.contextmanager
def reserve_address(host: str, port: int) -> Iterator[str]:
    """Holds a port, or any free one for 0, for another process that is yet to listen there.

    Linux gives a bound port to no socket that asks for any, such as Gloo's, but lets a server take it by its
    number. Other systems refuse that too, so there the port is only checked.
    """
    with socket.socket(family_of(host)) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, port))
        except OSError as error:
            where = format_address(host, port) if port else host
            raise InputError(f"cannot listen on {where}: {error.strerror}") from None
        address = format_address(host, holder.getsockname()[1])
        if sys.platform != "linux":
            holder.close()
        yield address
