"""All that differs between Linux, macOS and Windows: processes, files, sockets and memory.

It imports neither torch nor the rest of thinwire, because a script's worker loads it before either.
"""

import contextlib
import ctypes
import errno
import os
import platform
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl
    import resource

# Processes

if sys.platform == "win32":
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
else:
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Process = subprocess.Popen[bytes]


def start_worker(command: Sequence[str], environment: Mapping[str, str]) -> Process:
    """In a process group of its own, which the terminal's Ctrl-C does not reach. Its input is a pipe."""
    if sys.platform == "win32":
        apart: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        apart: dict[str, Any] = {"start_new_session": True}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, **apart)


def follow_launcher(on_stop: Callable[[], object]) -> None:
    """For a process from `start_worker`. A thread calls `on_stop` once the launcher closes the pipe or dies.

    The program's own input becomes empty. On Windows, loading a library or starting a child can hang for as
    long as a thread waits on the standard input.
    """

    def wait() -> None:
        os.read(pipe, 1)
        on_stop()

    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    _tie_descendants_to_this_process()
    threading.Thread(target=wait, name="thinwire-launcher", daemon=True).start()


def _tie_descendants_to_this_process() -> None:
    """Windows cannot kill a process group. It kills a job's processes when the job's last handle closes."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job, this_process = ctypes.c_void_p(kernel.CreateJobObjectW(None, None)), ctypes.c_void_p(-1)
        extended_limits, limits = 9, (ctypes.c_uint32 * 36)()  # a JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = 0x2000  # LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        is_set = job and kernel.SetInformationJobObject(job, extended_limits, limits, ctypes.sizeof(limits))
        if not (is_set and kernel.AssignProcessToJobObject(job, this_process)):
            raise ctypes.WinError(ctypes.get_last_error())


def raise_sigterm() -> None:
    """Makes the main thread run its handler. On Windows that waits until a blocking call has returned."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)  # os.kill would end the process, with no handler
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def kill_with_descendants(worker: Process | None = None) -> None:
    """Kills a process from `start_worker`, or else this one, and all that it has started."""
    if sys.platform == "win32":
        os._exit(1) if worker is None else worker.kill()  # the rest is done by the job
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(0 if worker is None else worker.pid, signal.SIGKILL)


def status_of(worker: Process) -> int:
    """Of one that has ended. It is negative after a signal, and after a crash on Windows, as in C."""
    return ctypes.c_int32(worker.returncode).value


def describe_kill(status: int) -> str:
    """Of a negative status."""
    return f"status {status % 2**32:#x}" if sys.platform == "win32" else str(signal.strsignal(-status))


def is_frozen(worker: Process) -> bool:
    try:
        return bool(psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED)
    except psutil.Error:
        return False


def after_fork(in_child: Callable[[], object]) -> None:
    """Windows has no fork: its children inherit no handlers, threads or sockets."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=in_child)


def leave_process_group() -> None:
    """For a forked child."""
    if sys.platform != "win32":
        os.setpgrp()


# Files

_SECONDS_FOR_READERS = 5.0
_LOCKED_BYTES = 2**31 - 1


def flush_to_disk(path: Path) -> None:
    """Returns when a file's bytes, or a folder's names, are on the disk. Windows refuses a folder."""
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno != errno.ENOTTY:  # a file system that knows no F_FULLFSYNC
            raise
    finally:
        os.close(descriptor)


def despite_readers(rename: Callable[[Path], object], target: Path) -> None:
    """Calls `rename(target)`. Windows refuses that while a virus scanner, say, has one of the files open."""
    deadline = time.monotonic() + (_SECONDS_FOR_READERS if sys.platform == "win32" else 0)
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            rename(target)
            return
        time.sleep(0.05)
    rename(target)


class FolderLock:
    """An advisory lock, which lasts until `close` or the end of the process.

    Windows can lock only bytes of a file, and only exclusively. So there an exclusive holder takes all the
    bytes of an empty file in the folder, and each sharing holder takes one of them.
    """

    def __init__(self, folder: Path) -> None:
        self._held = 0  # bytes, from the descriptor's position
        if sys.platform == "win32":
            self._descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT)
        else:
            self._descriptor = os.open(folder, os.O_RDONLY)

    def hold(self, *, shared: bool) -> None:
        """Replaces what it held. Raises BlockingIOError if another holder is in the way."""
        if sys.platform == "win32":
            self._unlock()
            start, count = (secrets.randbelow(_LOCKED_BYTES), 1) if shared else (0, _LOCKED_BYTES)
            os.lseek(self._descriptor, start, os.SEEK_SET)
            try:
                msvcrt.locking(self._descriptor, msvcrt.LK_NBLCK, count)
            except PermissionError as error:
                raise BlockingIOError from error
            self._held = count
        else:
            fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def close(self) -> None:
        self._unlock()  # Windows may take its time over the locks of a closed file
        os.close(self._descriptor)

    def _unlock(self) -> None:
        if sys.platform == "win32" and self._held:
            msvcrt.locking(self._descriptor, msvcrt.LK_UNLCK, self._held)
            self._held = 0


def temporary_folder_on_disk() -> str:
    """Not /tmp, which many Linux systems keep in memory."""
    has_var_tmp = sys.platform == "linux" and os.access("/var/tmp", os.W_OK)
    return os.environ.get("TMPDIR") or ("/var/tmp" if has_var_tmp else tempfile.gettempdir())


# Sockets

# Windows asks again a few times before it reports that a port is vacant.
SECONDS_TO_BE_REFUSED = 2.0 if sys.platform == "win32" else 0.0
# On Windows libzmq aborts the process if it finds a socket shut down. There only its timeouts end one.
MAY_SHUT_DOWN_FOR_ZEROMQ = sys.platform != "win32"
_ALGORITHM = b"bbr"
_RESTARTS = Path("/proc/sys/net/ipv4/tcp_slow_start_after_idle")
_OPEN_FILES = 4096


def loopback_interface() -> str:
    if sys.platform == "linux":
        return "lo"
    else:  # "lo0" on macOS. On Windows the name depends on the language
        interfaces = psutil.net_if_addrs().items()
        return next((str(name) for name, own in interfaces if "127.0.0.1" in (a.address for a in own)), "lo0")


def describe_error(number: int) -> str:
    """Of a socket's call. The C library of Windows has no words for those."""
    if sys.platform == "win32" and number >= 10000:
        return ctypes.FormatError(number).rstrip(".")
    return os.strerror(number)


def allow_many_sockets() -> None:
    """A terminal on macOS allows 256 open files, and each connection takes several."""
    if sys.platform == "darwin":
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(_OPEN_FILES, most)), most))


def reserve_port(holder: socket.socket, host: str, port: int) -> int:
    """Keeps a port, or any free one for 0, until `holder` is closed. Raises OSError if it is taken.

    Linux gives a bound port to no socket that asks for any, such as Gloo's, but lets a server take it by its
    number. Other systems refuse that too, so there the port is only checked.
    """
    if sys.platform != "win32":  # where this option would share a port with a running server
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    port = int(holder.getsockname()[1])
    if sys.platform != "linux":
        holder.close()
    return port


def keep_window(connection: socket.socket) -> bool:
    """Returns whether this socket will not go back to slow start after a pause. Accepted ones inherit that.

    Linux does so unless a sysctl says otherwise, or the socket uses BBR, which a machine need not allow.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if _RESTARTS.read_text().strip() == "0":
                return True
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, _ALGORITHM)
            return True
    return False


@contextlib.contextmanager
def borrow_socket(descriptor: int) -> Iterator[socket.socket]:
    """A copy of a socket that its owner may close at any time."""
    copy = socket.dup(descriptor)  # on Windows it is no file, so os.dup cannot take it
    try:
        connection = socket.socket(fileno=copy)
    except OSError:
        socket.close(copy)
        raise
    with connection:
        yield connection


def identify_socket(descriptor: int) -> list[object]:
    """Its inode on Linux. Elsewhere it has none, so its two addresses serve. One that it lacks is None."""
    if sys.platform == "linux":
        return [os.fstat(descriptor).st_ino]
    else:
        addresses: list[object] = [None, None]
        with borrow_socket(descriptor) as connection, contextlib.suppress(OSError):
            addresses[0] = connection.getsockname()
            addresses[1] = connection.getpeername()
        return addresses


def is_same_socket(descriptor: int, identity: Sequence[object]) -> bool:
    """Whether the number still stands for that socket, which may have lost its addresses with its peer."""
    try:
        return all(
            now in (then, None) for now, then in zip(identify_socket(descriptor), identity, strict=True)
        )
    except OSError:
        return False


# Memory

# By default glibc keeps the memory that gathered weights leave behind, and shards on a CPU would save none.
MMAP_VARIABLE, MMAP_BYTES = "MALLOC_MMAP_THRESHOLD_", 2**20
_M_MMAP_THRESHOLD = -3  # the same setting, as malloc.h numbers it
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_glibc = ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None


def tune_allocator() -> None:
    """Has the effect of `MMAP_VARIABLE` on a process that was started without it."""
    if _glibc and MMAP_VARIABLE not in os.environ:
        _glibc.mallopt(_M_MMAP_THRESHOLD, MMAP_BYTES)


def return_freed_memory() -> None:
    """glibc gives each thread an arena, which keeps what was freed."""
    if _glibc:
        _glibc.malloc_trim(0)


def memory_bytes() -> int:
    """This machine's memory, or its container's limit."""
    total = int(psutil.virtual_memory().total)
    with contextlib.suppress(OSError, ValueError):  # there is no container, or it has no limit
        return min(total, int(_CONTAINER_LIMIT.read_text()))
    return total
