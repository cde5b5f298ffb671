"""What thinwire raises and warns of, beyond ValueError for a bad argument."""

import warnings


class ThinwireError(RuntimeError):
    """The base of the errors between workers. If a vote raises one, its step was not applied."""


class ExchangeError(ThinwireError):
    """Another worker has ended, or could not be reached in time. Nothing was applied.

    In a torch process group, a worker that exits is noticed at once, and one that freezes at the group's
    timeout. That is 30 minutes under Gloo, unless you pass `init_process_group(timeout=...)`. Under NCCL,
    torch's watchdog ends the process instead. An `ElasticGroup` goes on without the worker if it can.
    """


class MismatchError(ThinwireError):
    """Workers differ in something that must be equal. The message names it, and nothing was applied.

    It may be a setting, a shape, the step count, the weights, or the call that they are in, as when only one
    calls `save`. In a torch process group all workers raise it. In an `ElasticGroup` the odd one out does.
    """


class NonFiniteError(ThinwireError):
    """`max_skips` steps in a row were skipped because of an inf or NaN."""


class FaultyWorkerError(ThinwireError):
    """This worker has left an elastic run, because its gradients stayed far from those of the others."""


class CheckpointError(ThinwireError):
    """A checkpoint could not be written or read. All workers raise it."""


class NoCheckpointError(CheckpointError, FileNotFoundError):
    """No worker has a complete checkpoint in that folder. It is also a `FileNotFoundError`."""


class InputError(ValueError):
    """A `ValueError` for a data file, an option or a launch that cannot be used. Its message is one line."""


# So a launcher does not start the worker again.
WOULD_RECUR = (InputError, MismatchError, NonFiniteError, FaultyWorkerError)


class ThinwireWarning(UserWarning):
    """A fallback was taken, an option has no effect, or the set-up looks like a mistake."""


def warn(message: str) -> None:
    warnings.warn(message, ThinwireWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    """torch's errors go on with a stack of C++ frames."""
    return str(error).partition("\n")[0]
