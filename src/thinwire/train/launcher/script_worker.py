"""One worker of `thinwire run`: python script_worker.py SECONDS (SCRIPT | -m MODULE) ARGUMENTS...

It runs the script as Python would. It is started by its path and does not import the package, because a
script may set variables that torch reads when it is imported.
"""

import importlib.util
import runpy
import sys
import time
from pathlib import Path
from types import TracebackType

_REFUSED, _INTERRUPTED = 2, 130  # exit statuses
_NO_TORCHRUN = (
    "`thinwire run` sets no RANK or WORLD_SIZE, because machines come and go. Call "
    "thinwire.init_process_group() in place of torch's, and then use dist.get_rank()"
)


def main() -> None:
    _, seconds, *words = sys.argv
    _follow_launcher(float(seconds))
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    try:
        if is_module:
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(words[0]).resolve().parent))
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code and stop.code != _INTERRUPTED:
            _note_failure()
        raise
    except Exception as error:
        _note_failure()
        _show(error)
        sys.exit(_REFUSED if _would_recur(error) else 1)


def _follow_launcher(seconds: float) -> None:
    """When the launcher asks for a stop, or is killed, the script gets SIGTERM and so long to end."""

    def stop() -> None:
        system.raise_sigterm()
        time.sleep(seconds)
        system.kill_with_descendants()

    spec = importlib.util.spec_from_file_location(
        "system", Path(__file__).parents[2] / "_utils" / "system.py"
    )
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(system := importlib.util.module_from_spec(spec))
    system.follow_launcher(stop)


def _note_failure() -> None:
    if preemption := sys.modules.get("thinwire.elastic.preemption"):
        vars(preemption)["has_failed"] = True


def _show(error: Exception) -> None:
    machine = sys.modules.get("thinwire.comm.machine")
    if machine and isinstance(error, machine.MachineError):  # its traceback would bury that of the cause
        print(f"thinwire: {error}", file=sys.stderr)
    else:
        frames = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    if _expects_torchrun(error):
        print(f"thinwire: {_NO_TORCHRUN}", file=sys.stderr)


def _expects_torchrun(error: Exception) -> bool:
    if isinstance(error, KeyError):
        return error.args in (("RANK",), ("WORLD_SIZE",))
    return isinstance(error, ValueError) and "env:// rendezvous" in str(error)


def _would_recur(error: Exception) -> bool:
    ours = sys.modules.get("thinwire.errors")
    kinds = (ImportError, SyntaxError, *(ours.WOULD_RECUR if ours else ()))
    return isinstance(error, kinds) or _expects_torchrun(error)


def _without_our_frames(frames: TracebackType | None) -> TracebackType | None:
    ours = {function.__code__.co_filename for function in (main, runpy.run_path)}
    while frames is not None and frames.tb_frame.f_code.co_filename in ours:
        frames = frames.tb_next
    return frames


if __name__ == "__main__":
    main()
