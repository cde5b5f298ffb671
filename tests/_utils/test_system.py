"""What differs between systems stays in one module. This file needs no fixtures, and also runs on Windows."""

import ast
import errno
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from thinwire._utils import system

SOURCE = Path(system.__file__).parents[1]
# Missing on macOS or Windows, or with another meaning there.
NOT_PORTABLE = re.compile(
    r"(ctypes|fcntl|grp|msvcrt|pty|pwd|resource|termios|winreg)\b"
    r"|sys\.platform|os\.name|platform\.libc_ver|subprocess\.|start_new_session|preexec_fn|pass_fds"
    r"|os\.(fork|register_at_fork|kill|[gs]etpg|setsid|wait|sysconf|sched_|fsync|getuid|uname|dup$|pread|pwrite)"
    r"|signal\.(SIG(?!INT|TERM|_DFL|_IGN)|alarm|setitimer|pthread|strsignal)"
    r"|socket\.(AF_UNIX|SO_|TCP_)|asyncio\.new_event_loop|/(proc|sys|dev|tmp|var)\b|ipc://"
)


def unportable_names(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                names += [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Attribute(ast.Name(owner), name):
                names.append(f"{owner}.{name}")
            case ast.keyword(str(name)) | ast.Constant(str(name)):
                names.append(name)
    return list(filter(NOT_PORTABLE.match, names))


def test_no_other_module_makes_a_call_that_some_system_lacks():
    found = {path: unportable_names(path.read_bytes()) for path in SOURCE.rglob("*.py")}
    assert found.pop(Path(system.__file__))
    assert {str(path): names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line", ["import fcntl", "from os import killpg", "signal.SIGHUP", "Path('/proc/1')", "f(pass_fds=[3])"]
)
def test_such_a_call_would_be_noticed(line):
    assert unportable_names(line)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def worker(tmp_path):
    """A process that exits with 7 from its handler of SIGTERM, and the id of its child."""
    program = f"""
        import pathlib, signal, subprocess, sys, time
        sys.path.insert(0, {str(SOURCE / "_utils")!r})
        import system
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        system.follow_launcher(system.raise_sigterm)
        assert sys.stdin.read() == ""
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
        pathlib.Path(sys.argv[1], f"child-{{child.pid}}").touch()
        while True:
            time.sleep(0.01)
    """
    command = [sys.executable, "-c", textwrap.dedent(program), str(tmp_path)]
    with system.start_worker(command, os.environ) as process:
        try:
            wait_until(lambda: any(tmp_path.glob("child-*")) or process.poll() is not None)
            yield process, int(next(tmp_path.glob("child-*")).name.removeprefix("child-"))
        finally:
            system.kill_with_descendants(process)


def test_closing_a_workers_pipe_runs_its_handler_and_its_child_is_not_left_behind(worker):
    process, child = worker
    process.stdin.close()
    assert process.wait(120) == 7
    system.kill_with_descendants(process)
    wait_until(lambda: has_ended(child))


def test_a_running_worker_is_killed_with_its_child(worker):
    process, child = worker
    assert not has_ended(child)
    system.kill_with_descendants(process)
    assert process.wait(120) != 7
    wait_until(lambda: has_ended(child))


def test_a_suspended_worker_is_frozen(worker):
    process, _ = worker
    assert not system.is_frozen(process)
    psutil.Process(process.pid).suspend()
    wait_until(lambda: system.is_frozen(process))


def test_a_crash_has_a_negative_status_and_a_description():
    # On Windows, a crash is the exit status of an access violation.
    program = "import os; os._exit(0xC0000005 - 2**32) if os.name == 'nt' else os.kill(os.getpid(), 9)"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        process.wait()
    assert (status := system.status_of(process)) < 0
    assert re.match("Killed|status 0xc0000005", system.describe_kill(status))


@pytest.mark.parametrize("first_shares", [False, True])
@pytest.mark.parametrize("second_shares", [False, True])
def test_a_folder_has_one_exclusive_holder_or_many_that_share(tmp_path, first_shares, second_shares):
    first, second = system.FolderLock(tmp_path), system.FolderLock(tmp_path)
    first.hold(shared=False)
    first.hold(shared=first_shares)
    if first_shares and second_shares:
        second.hold(shared=True)
    else:
        with pytest.raises(BlockingIOError):
            second.hold(shared=second_shares)
    first.close()
    second.hold(shared=False)
    second.close()


@pytest.mark.parametrize(("platform", "waits"), [("win32", True), ("linux", False)])
def test_only_windows_waits_for_a_reader_to_let_go(monkeypatch, platform, waits):
    def rename(target):
        tries.append(target)
        if len(tries) < 3:
            raise PermissionError

    tries = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(system, "_SECONDS_FOR_READERS", 120)
        try:
            system.despite_readers(rename, "target")
        except PermissionError:
            tries.append("refused")
    assert tries == (["target"] * 3 if waits else ["target", "refused"])


@pytest.mark.skipif(sys.platform != "linux", reason="plays macOS")
@pytest.mark.parametrize(("failure", "is_raised"), [(errno.ENOTTY, False), (errno.EIO, True)])
def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch, failure, is_raised):
    def refuse(descriptor, command):
        events.append(command)
        raise OSError(failure, "")

    events = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
        patch.setattr("fcntl.fcntl", refuse)
        try:
            system.flush_to_disk(tmp_path)
        except OSError:
            events.append("raised")
    assert events == [51, *["raised"] * is_raised]


@pytest.mark.parametrize("platform", sorted({sys.platform, "darwin"}))
def test_a_socket_is_told_from_others_of_the_same_port(monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", platform)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with socket.create_connection(address), socket.create_connection(address):
            with server.accept()[0] as first, server.accept()[0] as second:
                identity = system.identify_socket(number := first.fileno())
                assert system.is_same_socket(number, identity)
                assert not system.is_same_socket(second.fileno(), identity)
                first.shutdown(socket.SHUT_RDWR)
                assert system.is_same_socket(number, identity)
            assert not system.is_same_socket(number, identity)


def test_a_port_that_a_server_has_cannot_be_reserved():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as holder, pytest.raises(OSError):
        system.reserve_port(holder, *server.getsockname())


def test_the_loopback_interface_has_the_loopback_address():
    assert "127.0.0.1" in [each.address for each in psutil.net_if_addrs()[system.loopback_interface()]]


def algorithm_of(connection):
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a socket choose")
@pytest.mark.parametrize(
    ("restarts", "wanted", "keeps", "changes"),
    [("1", b"reno", True, True), ("1", b"unknown", False, False), ("0", b"reno", True, False)],
)
def test_a_socket_changes_its_algorithm_if_it_must_and_may(
    tmp_path, monkeypatch, restarts, wanted, keeps, changes
):
    (sysctl := tmp_path / "sysctl").write_text(restarts + "\n")
    monkeypatch.setattr(system, "_RESTARTS", sysctl)
    monkeypatch.setattr(system, "_ALGORITHM", wanted)  # all kernels allow Reno
    with socket.create_server(("127.0.0.1", 0)) as server:
        default = algorithm_of(server)
        assert system.keep_window(server) is keeps
        with socket.create_connection(server.getsockname()), server.accept()[0] as accepted:
            assert algorithm_of(accepted) == (wanted if changes else default)
