"""Where a worker listens, whom it calls, and how long it waits."""

import ipaddress
import logging
import os
import socket
from dataclasses import dataclass, field, fields
from typing import Any

from thinwire.errors import InputError

logger = logging.getLogger(__name__)

MAX_SECONDS = 10**7
SECRET_VARIABLE = "THINWIRE_SECRET"


@dataclass
class Limits:
    """See `ElasticGroup`. Those in `common` are rank 0's, or one worker could drop or stall the rest."""

    min_workers: int = 1
    heartbeat_timeout: float = 5.0
    straggler_timeout: float = 1800.0
    timeout: float = 300.0

    def __post_init__(self) -> None:
        if not isinstance(self.min_workers, int) or self.min_workers < 1:
            raise InputError(f"min_workers must be a whole number from 1 up, not {self.min_workers!r}")
        for name in (limit.name for limit in fields(self) if limit.type is float):
            seconds = getattr(self, name)
            if not isinstance(seconds, int | float) or not 0 < seconds <= MAX_SECONDS:
                raise InputError(f"{name} must be above 0 and at most {MAX_SECONDS} seconds, not {seconds!r}")

    @property
    def common(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if name != "timeout"}

    def adopt(self, common: dict[str, float]) -> None:
        for name, ours in self.common.items():
            if ours not in (common[name], getattr(Limits, name)):
                logger.warning(
                    "this worker was given %s=%g, and takes the run's %g", name, ours, common[name]
                )
            setattr(self, name, common[name])

    @property
    def heartbeat_interval(self) -> float:
        return min(self.heartbeat_timeout / 5, 1.0)

    @property
    def joiner_timeout(self) -> float:
        """How long a joiner that is alive may hold the members up without getting any further."""
        return max(self.straggler_timeout, self.timeout)

    @property
    def longest_wait(self) -> float:
        """The last resort, for a collective that hangs although every member seems to be in it."""
        return max(self.straggler_timeout, Limits.straggler_timeout) + self.timeout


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


def arguments_from_environment() -> dict[str, Any]:
    """See `ElasticGroup.from_env`."""
    arguments: dict[str, Any] = {"listen": os.environ.get("THINWIRE_LISTEN") or None}
    if address := os.environ.get("THINWIRE_JOIN"):
        return {**arguments, "address": address}
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise InputError(
                f"{name} is not set. Launch with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and "
                "MASTER_PORT, or set THINWIRE_JOIN to the HOST:PORT of a member"
            )
    host, world_size = os.environ["MASTER_ADDR"].strip("[]"), _number("WORLD_SIZE")
    on_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)
    if on_one_machine and not os.environ.get(SECRET_VARIABLE):
        host = "127.0.0.1"  # torchrun gives the machine's public name even then
    # MASTER_PORT itself belongs to torch's store.
    port = _number("THINWIRE_PORT") if os.environ.get("THINWIRE_PORT") else _number("MASTER_PORT") + 1
    return {
        **arguments,
        "address": format_address(host, port),
        "rank": _number("RANK"),
        "world_size": world_size,
    }


def _number(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except ValueError:
        raise InputError(f"{variable} must be a whole number, not {os.environ[variable]!r}") from None
