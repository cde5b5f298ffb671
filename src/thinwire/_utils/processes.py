"""What every launcher gives its workers, and how launchers and workers are asked to stop."""

import contextlib
import ctypes
import os
import platform
import signal
import sys
from collections.abc import Collection, Iterator

import torch

INTERRUPTED = 130  # the exit status
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# By default glibc keeps the memory that gathered weights leave behind, and shards on a CPU would save none.
MMAP_VARIABLE, MMAP_BYTES = "MALLOC_MMAP_THRESHOLD_", 2**20
_M_MMAP_THRESHOLD = -3  # the same setting, as malloc.h numbers it


def worker_environment(count: int, *, shards_on_cpu: bool) -> dict[str, str]:
    """For each of `count` local workers. The user's variables hold, but none takes a worker off loopback."""
    return {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        **({MMAP_VARIABLE: str(MMAP_BYTES)} if shards_on_cpu else {}),
        **os.environ,
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
    }


def rank_variables(rank: int, count: int) -> dict[str, str]:
    """As torchrun sets them on one machine."""
    return {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}


def is_first_on_host() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def tune_allocator() -> None:
    """Has the effect of `MMAP_VARIABLE` on a process that was started without it."""
    if MMAP_VARIABLE not in os.environ and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MMAP_BYTES)


@contextlib.contextmanager
def stop_requests(*, always: Collection[int] = ()) -> Iterator[list[int]]:
    """Collects the signals that ask for a stop. One that is ignored, as under nohup, stays so.

    Args:
        always: those to collect even then.
    """
    requests: list[int] = []
    heeded = [n for n in STOP_SIGNALS if n in always or signal.getsignal(n) != signal.SIG_IGN]
    before = [signal.signal(number, lambda received, _: requests.append(received)) for number in heeded]
    try:
        yield requests
    finally:
        for number, handler in zip(heeded, before, strict=True):
            signal.signal(number, handler)
