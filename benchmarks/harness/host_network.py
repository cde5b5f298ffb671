"""Test hosts: network namespaces on a private bridge, which stands for the internet. Needs root.

    host -- [a router of its own] -- [a delay line] -- the bridge

A host's public address is on the eth0 of its *edge*: its router, or itself if it has none. All homes use the
same private address. A packet for an address that nobody has is dropped without an answer.
"""

import contextlib
import itertools
import json
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

PORT = 29501  # on which a host's worker listens
GATEWAY = 254
_network_numbers = itertools.count()


@dataclass(frozen=True)
class Place:
    """Where a host stands, and its link.

    Attributes:
        wall: a "firewall" drops what the host did not ask for. A "router" does too, and masquerades.
        open_port: the one port that the wall lets in. It leads to the host's PORT.
        up, down: rates as tc writes them, such as "20mbit".
        delay_ms: of what the host sends. A round trip takes the sum of both hosts' delays.
        loss: the share of packets lost, in each direction. See delay_line.py for what that costs.
    """

    wall: Literal["firewall", "router"] | None = None
    open_port: int | None = None
    up: str = "none"
    down: str = "none"
    delay_ms: float = 0
    loss: float = 0


def run(line: str) -> str:
    return subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout


def nft(space: str, rules: str) -> None:
    command = ["ip", "netns", "exec", space, "nft", "-f", "-"]
    subprocess.run(command, input=rules, text=True, check=True)


def address(rank: int, ipv6: bool = False) -> str:
    """A host's public address, until it is given another."""
    return f"fd77::{rank + 1}" if ipv6 else f"10.77.0.{rank + 1}"


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def limit(space: str, device: str, rate: str) -> None:
    if rate != "none":
        run(f"tc -n {space} qdisc replace dev {device} root tbf rate {rate} burst 128kb latency 200ms")


def sent_bytes(host: str) -> int:
    return json.loads(run(f"ip -n {host} -s -j link show eth0"))[0]["stats64"]["tx"]["bytes"]


def wall_rules(place: Place, inside: str) -> str:
    """For the host's edge. `inside` is the host's own address."""
    family = "ip6" if ":" in inside else "ip"
    forward = f"iifname eth0 tcp dport {place.open_port} dnat {family} to {with_port(inside, PORT)};"
    opened = "ct status dnat accept;"
    if place.wall == "firewall" and place.open_port == PORT:
        forward, opened = "", f"tcp dport {PORT} accept;"
    asked_for = f"policy drop; iifname != eth0 accept; ct state established,related accept; {opened}"
    neighbours = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept;"
    masquerade = "oifname eth0 masquerade;" if place.wall == "router" else ""
    return f"""table inet wall {{
        chain arriving {{ type nat hook prerouting priority -100; {forward if place.open_port else ""} }}
        chain input {{ type filter hook input priority 0; {asked_for} {neighbours} }}
        chain forward {{ type filter hook forward priority 0; {asked_for} }}
        chain leaving {{ type nat hook postrouting priority 100; {masquerade} }}
    }}\n"""


class Network:
    """Test hosts, which exist inside a `with` block. They can reach nothing but each other.

    Attributes:
        hosts, bridge: the names of the namespaces.
        public, private: each host's address on the bridge, and that of its own interface.
    """

    def __init__(self, places: Sequence[Place], *, ipv6: bool = False) -> None:
        self.places, self._ipv6 = places, ipv6
        self.bridge = f"slowlink{os.getpid()}-{next(_network_numbers)}"
        self.hosts = [f"{self.bridge}-{rank}" for rank in range(len(places))]
        self._edges = [
            f"{host}-router" if place.wall == "router" else host
            for host, place in zip(self.hosts, places, strict=True)
        ]
        self.public = [address(rank, ipv6) for rank in range(len(places))]
        self.private = list(self.public)
        self.secret = secrets.token_hex(16)
        self._spare_numbers = itertools.count(100)
        self._delay_line: subprocess.Popen[bytes] | None = None
        self._created: list[str] = []
        self._cuts: set[tuple[int, int]] = set()  # of a sender and a receiver

    def __enter__(self) -> Self:
        try:
            for space in dict.fromkeys((self.bridge, *self.hosts, *self._edges)):
                run(f"ip netns add {space}")
                self._created.append(space)
                run(f"ip -n {space} link set lo up")
            run(f"ip -n {self.bridge} link add bridge0 type bridge mcast_snooping 0")
            self._assign(self.bridge, "bridge0", address(GATEWAY - 1, self._ipv6))
            self._lay_cables()
            for rank in range(len(self.places)):
                self._connect(rank)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._delay_line is not None:
            self._delay_line.kill()
            self._delay_line.communicate()
        while self._created:
            subprocess.run(["ip", "netns", "del", self._created.pop()], capture_output=True)

    def door(self, rank: int) -> str | None:
        """The HOST:PORT at which the others can call a host's worker, if there is one."""
        place = self.places[rank]
        port = place.open_port if place.wall else PORT
        return with_port(self.public[rank], port) if port else None

    def cut(self, side: Collection[int], other: Collection[int] | None = None) -> None:
        """Drops every TCP packet between `side` and `other`, which by default is all the rest."""
        if other is None:
            other = [rank for rank in range(len(self.hosts)) if rank not in side]
        self._set_cuts({*self._cuts, *itertools.product(side, other), *itertools.product(other, side)})

    def cut_all(self) -> None:
        """As when the router that they share restarts."""
        self._set_cuts(set(itertools.permutations(range(len(self.hosts)), 2)))

    def mend(self, pause: float = 0.0) -> None:
        """Undoes all cuts, with `pause` seconds from one host to the next."""
        while pause and len(receivers := {receiver for _, receiver in self._cuts}) > 1:
            self._set_cuts({cut for cut in self._cuts if cut[1] != min(receivers)})
            time.sleep(pause)
        self._set_cuts(set())

    def change_address(self, rank: int, *, private_too: bool = False) -> None:
        """As when a provider gives a home a new address. `private_too` is a laptop that has moved."""
        number = next(self._spare_numbers)
        self._connect_edge(rank, address(number, self._ipv6))
        if private_too:
            self._connect_home(rank, number)

    def kill_all_on(self, rank: int) -> None:
        """Ends every process on that host, whichever of them started it."""
        while processes := run(f"ip netns pids {self.hosts[rank]}").split():
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(process), signal.SIGKILL)

    def _lay_cables(self) -> None:
        lines = []
        for rank, (edge, place) in enumerate(zip(self._edges, self.places, strict=True)):
            if place.delay_ms or place.loss:
                lines.append(f"{edge},port{rank},{place.delay_ms / 1000},{place.loss}")
            else:
                run(f"ip -n {self.bridge} link add port{rank} type veth peer name eth0 netns {edge}")
        if lines:
            command = [sys.executable, Path(__file__).with_name("delay_line.py"), self.bridge, *lines]
            self._delay_line = line = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            if not (line.stdout and line.stdout.readline()):
                raise OSError("cannot make links with delay or loss: that needs /dev/net/tun")

    def _connect(self, rank: int) -> None:
        place, edge = self.places[rank], self._edges[rank]
        run(f"ip -n {self.bridge} link set port{rank} master bridge0 up")
        self._connect_edge(rank, self.public[rank])
        # There is no name server, and torch would wait 10 s for one to name its peers.
        run(f"ip -n {self.hosts[rank]} {'-6' if self._ipv6 else '-4'} rule add dport 53 unreachable")
        limit(edge, "eth0", place.up)
        limit(self.bridge, f"port{rank}", place.down)
        if place.wall == "router":
            run(f"ip -n {edge} link add home0 type veth peer name eth0 netns {self.hosts[rank]}")
            switch = "net.ipv6.conf.all.forwarding" if self._ipv6 else "net.ipv4.ip_forward"
            run(f"ip netns exec {edge} sysctl -w {switch}=1")
            self._connect_home(rank, 1)
        if place.wall:
            nft(edge, wall_rules(place, self.private[rank]))

    def _connect_edge(self, rank: int, public: str) -> None:
        self._assign(self._edges[rank], "eth0", public, address(GATEWAY - 1, self._ipv6))
        self.public[rank] = public
        if self.places[rank].wall != "router":
            self.private[rank] = public

    def _connect_home(self, rank: int, subnet: int) -> None:
        prefix = f"fd00:{subnet}::" if self._ipv6 else f"192.168.{subnet}."
        self._assign(self._edges[rank], "home0", f"{prefix}1")
        self._assign(self.hosts[rank], "eth0", f"{prefix}2", f"{prefix}1")
        self.private[rank] = f"{prefix}2"

    def _assign(self, space: str, device: str, own: str, gateway: str | None = None) -> None:
        """In place of the address that it had."""
        lines = [
            # A link-local address is of no use until it has been checked for duplicates, which takes seconds.
            f"link set {device} addrgenmode none",
            f"addr flush dev {device}",
            f"addr add {own}/64 dev {device} nodad" if self._ipv6 else f"addr add {own}/24 dev {device}",
            *[f"addr add fe80::{own.rpartition(':')[2]}/64 dev {device} nodad"] * self._ipv6,
            f"link set {device} up",
            *[f"route replace default via {gateway}"] * bool(gateway),
        ]
        subprocess.run(["ip", "-n", space, "-batch", "-"], input="\n".join(lines), text=True, check=True)

    def _set_cuts(self, cuts: set[tuple[int, int]]) -> None:
        """On the bridge, so that neither end gets an error, and no address matters."""
        rules = "".join(f"iifname port{a} oifname port{b} meta l4proto tcp drop; " for a, b in cuts)
        chain = f"chain forward {{ type filter hook forward priority 0; {rules} }}"
        nft(self.bridge, f"flush ruleset\ntable bridge cuts {{ {chain}; }}\n")
        self._cuts = cuts


def open_places(count: int, rate: str = "none", delay_ms: float = 0) -> list[Place]:
    return [Place(up=rate, down=rate, delay_ms=delay_ms)] * count


def homes_and_hub(count: int, rate: str = "none", hub_rate: str = "none") -> list[Place]:
    """The hub is the last host, and opens one port."""
    return [Place("router", up=rate, down=rate)] * count + [Place("firewall", PORT, hub_rate, hub_rate)]
