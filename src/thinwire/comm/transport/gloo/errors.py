"""Tells Gloo's errors apart. torch raises them all as a plain RuntimeError, so only their text can."""

from thinwire.comm.transport.collectives import describe_loss
from thinwire.errors import first_line

_AFTER_TIMEOUT = "Application timeout caused"  # from every wait on the group but the one that expired
_ANY = ("gloo/transport/", "gloo\\transport\\", "Gloo connectFullMesh", _AFTER_TIMEOUT)
_TIMEOUT = ("Timed out waiting", _AFTER_TIMEOUT)


def raised(error: BaseException) -> bool:
    """Whether Gloo raised it, as in a collective that DDP or FSDP runs."""
    return any(phrase in str(error) for phrase in _ANY)


def explain(error: BaseException) -> str:
    is_timeout = any(phrase in str(error) for phrase in _TIMEOUT)
    what = "did not answer in time" if is_timeout else "has exited or was cut off"
    return describe_loss(what, first_line(error))
