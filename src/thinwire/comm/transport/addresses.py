"""Where a process listens, and whom it calls."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field

from thinwire._utils import system
from thinwire.errors import InputError

SECRET_VARIABLE = "THINWIRE_SECRET"


class CannotListenError(InputError):
    """The address is another machine's, or its port is taken."""


@dataclass(frozen=True)
class Endpoint:
    """One process's place on the network.

    Attributes:
        contacts: whom it calls first. Names stay names, since the address behind one may change.
        host, port: where it listens. The host is numeric, and the port is 0 for any that is free.
        announced: the host and the port that others are told to call. Port 0 is the one that it listens on.
    """

    contacts: list[str]
    host: str
    port: int
    secret: bytes = field(repr=False)
    announced: tuple[str, int] = ("", 0)

    @classmethod
    def choose(
        cls,
        address: str | None,
        listen: str | None,
        secret: str | None,
        *,
        is_first: bool,
        takes_port: bool = True,
        announce: str | None = None,
    ) -> "Endpoint":
        """The first worker listens at `address`, and the others on the interface that leads there.

        A hub has no `address`. Of several workers with the same `listen`, only one `takes_port`.
        """
        if address is None and listen is None:
            raise InputError("give the address of a run, or one to listen on so that a run can begin there")
        contacts = [] if address is None else _split_contacts(address)
        hosts = [resolve(contact)[0] for contact in contacts]
        if is_first and hosts and is_wildcard(hosts[0]):
            listen, contacts, hosts = listen or contacts[0], contacts[1:], hosts[1:]
        _refuse_wildcards(hosts)
        host, port = "", split_address(_split_contacts(address)[0])[1] if is_first and address else 0
        if listen is not None:
            host, own_port = resolve(listen, needs_port=False)
            port = (own_port if takes_port else 0) or port
        host = host or (hosts[0] if is_first else interface_towards(hosts[0]))
        if announce is not None:
            name, announced_port = split_address(announce, needs_port=False)
            _refuse_wildcards([name])
            announced = name, announced_port if takes_port else 0
        elif not is_wildcard(host):
            announced = host, 0
        elif is_first and contacts:
            announced = split_address(contacts[0])
        else:
            announced = interface_towards(hosts[0]) if hosts else own_host(), 0
        return cls(contacts, host, port, _checked_secret(secret, [host, *hosts]), announced)

    @classmethod
    def for_calling(cls, address: str, secret: str | None) -> "Endpoint":
        """For a process that does not listen."""
        hosts = [resolve(contact)[0] for contact in _split_contacts(address)]
        _refuse_wildcards(hosts)
        return cls(_split_contacts(address), "", 0, _checked_secret(secret, hosts, "calling"))

    def address_with(self, port: int) -> str:
        """The address to announce, once it listens on this port."""
        return format_address(self.announced[0] or self.host, self.announced[1] or port)


def _split_contacts(address: str) -> list[str]:
    if not isinstance(address, str):
        raise InputError(f'an address is a string such as "10.0.0.1:29501", not {address!r}')
    return list(dict.fromkeys(format_address(*split_address(part.strip())) for part in address.split(",")))


def _refuse_wildcards(hosts: list[str]) -> None:
    if wildcard := next(filter(is_wildcard, hosts), None):
        raise InputError(
            f"{wildcard} names no interface: give the address at which the others reach the host"
        )


def _checked_secret(secret: str | None, hosts: list[str], first_use: str = "listening on") -> bytes:
    secret = os.environ.get(SECRET_VARIABLE, "") if secret is None else secret
    if not isinstance(secret, str):
        raise InputError(f"secret must be a string, not {type(secret).__name__}")
    for index, host in enumerate(hosts):
        if not secret.strip() and not is_loopback(host):
            raise InputError(
                f"{'calling' if index else first_use} {host}, which other machines can reach, needs a shared "
                f"secret: set {SECRET_VARIABLE} to that of the run, which its first machine printed, or "
                "for a new run to the same long random string on every worker"
            )
    # Secrets come from files, which end with a line break on one host and not on another.
    return os.fsencode(secret.strip())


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
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), port


def is_wildcard(host: str) -> bool:
    """Whether it stands for all interfaces, as 0.0.0.0 and :: do."""
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:  # a name
        return False


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def own_host() -> str:
    """This machine's address on its default route."""
    for example in ("192.0.2.1", "2001:db8::1"):  # reserved for documentation, so no other route leads there
        with contextlib.suppress(InputError, OSError):
            return interface_towards(example)
    raise InputError("this machine has no default route, so its address is not known: give one to announce")


def listen_on(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=family_of(host), backlog=512, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        reason = system.describe_error(error.errno) if error.errno else error
        raise CannotListenError(f"cannot listen on {format_address(host, port)}: {reason}") from None
    listener.setblocking(False)
    return listener


def interface_towards(host: str) -> str:
    with socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))  # looks up the route, and sends nothing
        except OSError as error:
            raise InputError(f"there is no route to {host}: {error.strerror}") from None
        return str(probe.getsockname()[0])


@contextlib.contextmanager
def reserve_address(host: str, port: int) -> Iterator[str]:
    """Holds a port, or any free one for 0, for a process that is yet to listen there, where a system can."""
    with socket.socket(family_of(host)) as holder:
        try:
            port = system.reserve_port(holder, host, port)
        except OSError as error:
            where = format_address(host, port) if port else host
            raise CannotListenError(f"cannot listen on {where}: {error.strerror}") from None
        yield format_address(host, port)
