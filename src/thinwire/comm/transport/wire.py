"""What an elastic run needs of a network. zeromq/ is the real one, and a test may simulate another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from thinwire.errors import ThinwireError

PROTOCOL_VERSION = 4
MAX_FRAME_BYTES = 2**20  # a connection that announces a longer header or body is closed at once
TICK_SECONDS = 0.05
REDIAL_SECONDS = 0.25
CONTROL = 0  # the lane of small messages. The lanes above it carry tensors

Bytes: TypeAlias = bytes | memoryview


@dataclass(eq=False)
class Link:
    """One encrypted connection. Messages on it arrive in order, until it ends.

    Attributes:
        peer: the id of the process at its other end.
        send: takes a header, which must be JSON, and a body. It never waits.
    """

    peer: str
    lane: int
    is_outgoing: bool
    send: Callable[[Any, Bytes], None]


class DialPlan(NamedTuple):
    lanes: int  # for tensors, beside the one for control
    is_eager: bool  # else an address that has never answered is tried ever more rarely


@dataclass
class Dial:
    """What has come of calling one address.

    Attributes:
        peer: the id of the process that last answered there.
        problem: why the last try failed. It completes a sentence that starts with the address.
        is_vacant: the host answers, and nothing listens.
        is_refused: trying again will not help, as with another secret.
    """

    peer: str | None = None
    problem: str | None = None
    is_vacant: bool = False
    is_refused: bool = False

    def shows_end_of(self, id: str) -> bool:
        """Of the process that had this address."""
        return self.is_vacant or self.is_refused or self.peer not in (None, id)


class Receiver(Protocol):
    """Called on the wire's thread."""

    def on_link(self, link: Link) -> None: ...

    def on_unlink(self, link: Link, *, has_hung_up: bool) -> None:
        """`has_hung_up` if the other side closed it, and it did not merely fall silent."""

    def on_dial(self, address: str) -> None:
        """The `Dial` of this address has changed."""

    def on_message(self, link: Link, header: Any, body: Bytes) -> None: ...

    def on_tick(self) -> None: ...

    def on_failure(self, failure: ThinwireError) -> None:
        """The wire has stopped, and nothing must wait for it."""


class Wire(Protocol):
    """`call` and `close` are for any thread, and the rest for the wire's own.

    Attributes:
        address: the one to announce.
        timeout: the seconds of silence that end a link. The wire keeps links alive without Python's help.
        keeps_window: whether its connections send at full speed straight after a pause.
    """

    address: str
    timeout: float
    keeps_window: bool
    dials: dict[str, Dial]

    def start(self) -> None: ...

    def call(self, action: Callable[[], object]) -> None: ...

    def dial(self, plans: Mapping[str, DialPlan]) -> None:
        """Keeps calling these addresses, and no others."""

    def set_timeout(self, seconds: float) -> None:
        """Ends all links, which then come back with the new timeout."""

    def close(self) -> None: ...
