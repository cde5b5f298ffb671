"""Asks a process about its run, without joining."""

from typing import Any

from thinwire.comm.transport.addresses import Endpoint
from thinwire.comm.transport.wire import Bytes, DialPlan, Link
from thinwire.elastic.runtime import Runtime
from thinwire.elastic.settings import Limits
from thinwire.errors import ExchangeError, MismatchError, ThinwireError

_NO_ANSWER = (
    "gives no answer in time: check the address, and that its firewall and router let that TCP port in"
)


def inquire(address: str, *, secret: str | None = None, timeout: float = 6.0) -> dict[str, Any]:
    """Asks a run how it is going, through the first of these comma-separated addresses to answer.

    That is also what `thinwire status --json` prints. A figure that is not known is None.

    Returns:
        A dict with the `run`'s id, when it `began` in seconds since 1970, its highest `step`, its mean
        `loss`, its `min_workers` and `description`, and whether the process that answered `is_hub`.
        `members` lists the workers, oldest first, and then the witnesses. `joining` lists those that are not
        members yet. Each entry has `number` (-1 for a witness), `name`, `address`, `device`, `workers`,
        `step`, `loss`, `samples_per_second`, `bytes_per_second`, `round_trip` (seconds), `waiting` (0 to 1),
        `is_reachable`, `is_lost`, `silent_for` and `fault`, and one that is joining has `is_receiving`.
        `events` has the last 32 that this process heard of, each with `time`, `kind`, `number` and `text`.

    Raises:
        MismatchError: it has another secret or another version, so that waiting would not help.
        ExchangeError: nothing listens, or nothing answers within `timeout`.
    """
    runtime, endpoint = Runtime(), Endpoint.for_calling(address, secret)
    inquirer = _Inquirer(runtime)
    wire = runtime.open_wire(endpoint, inquirer.id, Limits.heartbeat_timeout, inquirer)
    wire.call(lambda: wire.dial(dict.fromkeys(endpoint.contacts, DialPlan(0, is_eager=True))))

    def have_all_failed() -> bool:
        dials = list(wire.dials.values())
        return len(dials) == len(endpoint.contacts) and all(
            dial.is_vacant or dial.is_refused for dial in dials
        )

    try:
        wire.start()
        runtime.wait_for(lambda: inquirer.answer or inquirer.failure or have_all_failed(), timeout)
        dials = dict(wire.dials)
    finally:
        wire.close()
    if inquirer.answer:
        return inquirer.answer
    problems = "; ".join(f"{at} {dial.problem or _NO_ANSWER}" for at, dial in dials.items())
    kind = MismatchError if any(dial.is_refused for dial in dials.values()) else ExchangeError
    raise inquirer.failure or kind(problems)


class _Inquirer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.id = runtime, runtime.new_id()
        self.answer: dict[str, Any] | None = None
        self.failure: ThinwireError | None = None

    def on_link(self, link: Link) -> None:
        link.send([self.id, link.peer, "inquiry", None], b"")

    def on_message(self, link: Link, header: Any, body: Bytes) -> None:
        if header[2] == "answer":
            with self._runtime.changed:
                self.answer = self.answer or header[3]
                self._runtime.changed.notify_all()

    def on_failure(self, failure: ThinwireError) -> None:
        self.failure = failure

    def on_unlink(self, link: Link, *, has_hung_up: bool) -> None: ...

    def on_dial(self, address: str) -> None: ...

    def on_tick(self) -> None: ...
