"""Starts Python programs in milliseconds, where a new interpreter takes seconds to import the libraries.

Inside `forked()`, `subprocess.Popen([sys.executable, ...])` gives a copy of the fork server. So do the calls
with which that program, if it is a launcher, starts its workers. A copy is a real child of its caller, with
the arguments, variables, folder, streams and session that were asked for, so signals and statuses are real.

A copy has imported the libraries already, shares the server's hash seed and skips the interpreter's teardown.
Tests of those things start a new interpreter. With `pytest --new-interpreters` all tests do.
"""

import atexit
import contextlib
import ctypes
import functools
import inspect
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from multiprocessing import reduction
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from tests.support import fork_server

# A program that is given other values of these needs a new interpreter, since they are read at the start.
_READ_EARLY = ("PYTHON", "LD_", "ATEN_", "CUDA_", "HF_", "TRANSFORMERS_", "TRITON_")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_CHILD_SUBREAPER, _M_MMAP_THRESHOLD = 36, -3  # as prctl.h and malloc.h number them

is_enabled = sys.platform == "linux"
_execute_child = subprocess.Popen._execute_child
_lock = threading.Lock()


@contextlib.contextmanager
def forked():
    """Also a decorator, for a test or a helper."""
    with mock.patch.object(subprocess.Popen, "_execute_child", functools.partialmethod(_start, _our_server)):
        yield


def is_server(process):
    """A forked launcher has one among its children, to fork its workers. `process` is psutil's."""
    return fork_server.PADDING in process.environ()


@functools.cache
def _our_server():
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        server = fork_server.start(_serve, theirs, True)
    atexit.register(server.kill)
    return ours


def _start(popen, server, *arguments):
    """Takes the place of the method of Popen that forks and executes."""
    call = inspect.signature(_execute_child).bind(popen, *arguments).arguments
    words = list(map(os.fsdecode, call["args"])) if isinstance(call["args"], list | tuple) else [""]
    variables = dict(os.environ if call["env"] is None else call["env"])
    if not (is_enabled and _can_fork(words, variables, call)):
        return _execute_child(popen, *arguments)
    request = {
        "words": words[1:],
        "variables": variables,
        "folder": Path(call["cwd"] or "").absolute(),
        "new_session": call["start_new_session"],
        "ignored": [number for number in _SIGNALS if signal.getsignal(number) is signal.SIG_IGN],
    }
    with _lock, _adopting_orphans():
        (pipe := server()).send(request)
        for inherited, name in enumerate(("p2cread", "c2pwrite", "errwrite")):
            reduction.send_handle(pipe, inherited if call[name] == -1 else call[name], None)
        popen.pid, popen._child_created = pipe.recv(), True
    ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    popen._close_pipe_fds(*(call[name] for name in ends))


def _can_fork(words, variables, call):
    if words[0] != sys.executable or call["preexec_fn"] or call["pass_fds"] or call["process_group"] != -1:
        return False
    first = next(word for word in words[1:] if word not in ("-P", "-u"))
    early = [name for name in {*variables, *fork_server.ENVIRONMENT} if name.startswith(_READ_EARLY)]
    are_alike = all(variables.get(name) == fork_server.ENVIRONMENT.get(name) for name in early)
    return are_alike and (first in ("-m", "-c") or not first.startswith("-"))


@contextlib.contextmanager
def _adopting_orphans():
    """The server descends from this process, so a copy whose parent has exited becomes our child."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _serve(pipe, for_launchers):
    with contextlib.suppress(EOFError, OSError):  # the caller has gone
        while True:
            request, streams = pipe.recv(), [reduction.recv_handle(pipe) for _ in range(3)]
            from_copy, to_server = multiprocessing.Pipe(duplex=False)
            if not (parent := os.fork()):
                if not os.fork():
                    pipe.close()
                    _run_copy(request, streams, to_server, for_launchers)
                os._exit(0)
            for stream in streams:
                os.close(stream)
            to_server.close()
            os.waitpid(parent, 0)
            pipe.send(from_copy.recv())
    os._exit(0)


def _run_copy(request, streams, to_server, may_launch):
    """Never returns. The caller learns its id once it is ready for signals."""
    status = 1
    try:
        if may_launch:
            _start_own_server(streams, to_server)
        else:
            subprocess.Popen._execute_child = _execute_child
        _take_place(streams, **request)
        with to_server:
            to_server.send(os.getpid())
        status = _run_program(request["words"])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _start_own_server(streams, to_server):
    """While this process is still as the fork server made it."""
    ours, theirs = multiprocessing.Pipe()
    if not os.fork():
        for stream in streams:
            os.close(stream)
        to_server.close()
        ours.close()
        _serve(theirs, False)
    theirs.close()
    subprocess.Popen._execute_child = functools.partialmethod(_start, lambda: ours)


def _take_place(streams, words, variables, folder, new_session, ignored):
    if new_session:
        os.setsid()
    os.chdir(folder)
    _set_variables(variables)
    for number in _SIGNALS:
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if number in ignored else default)
    for number, (stream, name) in enumerate(zip(streams, ("stdin", "stdout", "stderr"), strict=True)):
        os.dup2(stream, number)
        os.close(stream)
        by_line = name == "stderr" or "-u" in words[:2] or variables.get("PYTHONUNBUFFERED")
        file = os.fdopen(number, "w" if number else "r", 1 if by_line else -1, closefd=False)
        vars(sys).update({name: file, f"__{name}__": file})
    multiprocessing.set_start_method(None, force=True)
    tempfile.tempdir = None
    np.random.seed()
    torch.default_generator.seed()


def _set_variables(variables):
    """Also in the memory that /proc/PID/environ shows, and in the libraries that have read them already."""
    os.environ.clear()
    os.environ.update(variables)
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
    block = b"".join(b"%s=%s\0" % item for item in os.environb.items())
    ctypes.memmove(start, block.ljust(end - start, b"\0"), end - start)
    torch.set_num_threads(int(variables.get("OMP_NUM_THREADS", 1)))
    if threshold := variables.get("MALLOC_MMAP_THRESHOLD_"):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, int(threshold))


def _run_program(words):
    """Returns the exit status, after what an interpreter does before its teardown."""
    try:
        _namespace = _run_main(words)  # the program's objects live on, as those of `__main__` do
        status = 0
    except SystemExit as stop:
        _namespace, status = stop, stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        _namespace, status = error, 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    if isinstance(_namespace, KeyboardInterrupt):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status


def _run_main(words):
    flags = [words.pop(0) for _ in range(2) if words[0] in ("-P", "-u")]
    if "-P" not in flags:
        sys.path.insert(0, str(Path.cwd() if words[0] in ("-m", "-c") else Path(words[0]).resolve().parent))
    match words:
        case ["-m", module, *arguments]:
            sys.argv = ["-m", *arguments]
            if not hasattr(sys.modules.get(module), "__path__"):
                sys.modules.pop(module, None)  # runpy would warn
            return runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *arguments]:
            sys.argv = ["-c", *arguments]
            exec(compile(code, "<string>", "exec"), namespace := {"__name__": "__main__"})
            return namespace
        case _:
            sys.argv = words
            return runpy.run_path(words[0], run_name="__main__")
