"""Tells Gloo's errors apart. torch raises them all as a plain RuntimeError, so only their text can."""

from thinwire.comm.transport.collectives import describe_loss
from thinwire.errors import first_line

_PHRASES = {
    "any": ("gloo/transport/", "Gloo connectFullMesh", "Application timeout caused"),
    # The first is from the wait that expired, and the second from all others on that group.
    "timeout": ("Timed out waiting", "Application timeout caused"),
}


def raised(error: BaseException) -> bool:
    """Whether Gloo raised it, as in a collective that DDP or FSDP runs."""
    return _is("any", error)


def explain(error: BaseException) -> str:
    what = "did not answer in time" if _is("timeout", error) else "has exited or was cut off"
    return describe_loss(what, first_line(error))


def _is(kind: str, error: BaseException) -> bool:
    return any(phrase in str(error) for phrase in _PHRASES[kind])
