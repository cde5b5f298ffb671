"""A process for each device: started here with torch.multiprocessing, or found started by torchrun."""

import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from tqdm import tqdm

from thinwire._utils.console import complain
from thinwire._utils.processes import (
    INTERRUPTED,
    MMAP_BYTES,
    MMAP_VARIABLE,
    STOP_SIGNALS,
    rank_variables,
    stop_requests,
    worker_environment,
)
from thinwire.comm.job import local_store, start_default_group
from thinwire.errors import ExchangeError, InputError, ThinwireError, first_line, warn
from thinwire.recipes import running
from thinwire.recipes.neox.options import Options

_GRACE_SECONDS = 5.0  # for the others to report, once a worker has failed


def describe_machine() -> list[str]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    devices = [f"cuda:{i} ({gpu.name}, {gpu.total_memory / 2**30:.0f} GiB)" for i, gpu in enumerate(gpus)]
    backends = [name for name in ("nccl", "gloo") if dist.is_backend_available(name)]
    return [
        f"devices: {', '.join([*devices, f'cpu ({os.cpu_count()} cores)'])}",
        f"backends: {', '.join(backends)}",
    ]


def is_worker() -> bool:
    return dist.is_initialized() or all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def count_for(options: Options) -> int:
    if not options.uses_cuda:
        return options.workers or 1
    count = options.workers or torch.cuda.device_count()
    _require_gpus(count)
    return count


def own_device(options: Options) -> torch.device:
    if not options.uses_cuda:
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    _require_gpus(index + 1)
    return torch.device("cuda", index)


def _require_gpus(count: int) -> None:
    if count > (found := torch.cuda.device_count()):
        raise InputError(
            f"{count} workers need a GPU each, and there are {found}: start fewer, or add --use_cpu"
        )


def join_job(options: Options) -> None:
    """Joins the workers that torchrun started, unless this process is in a group already."""
    if not dist.is_initialized():
        if not options.uses_cuda and sys.platform == "linux" and MMAP_VARIABLE not in os.environ:
            warn(f"set {MMAP_VARIABLE}={MMAP_BYTES} for torchrun, or workers keep memory that they free")
        _join(options, None)
    if options.workers not in (None, dist.get_world_size()):
        warn(f"--workers {options.workers} has no effect: torchrun started {dist.get_world_size()}")


def _join(options: Options, store: dist.Store | None) -> None:
    gpu = own_device(options) if options.uses_cuda else None
    if gpu is not None:
        torch.cuda.set_device(gpu)
    start_default_group("gloo" if gpu is None else "nccl", options.ddp_timeout, store, device_id=gpu)


def spawn(work: Callable[[], int], options: Options, count: int) -> int:
    """Runs `work` in `count` new processes that share a process group. Returns the run's exit status."""
    os.environ.update(worker_environment(count, shards_on_cpu=not options.uses_cuda))
    with tempfile.TemporaryDirectory(prefix="thinwire-") as scratch, stop_requests() as requests:
        arguments = (count, Path(scratch), work, options)
        context = mp.start_processes(_serve, arguments, count, join=False, start_method="spawn")
        assert context is not None
        try:
            return _supervise(context, requests)
        finally:
            for process in context.processes:
                process.kill()
                process.join()


def _supervise(context: mp.ProcessContext, requests: list[int]) -> int:
    asked = False
    try:
        while not context.join(timeout=0.1, grace_period=_GRACE_SECONDS):
            if signal.SIGINT in requests[1:]:
                return INTERRUPTED
            if requests and not asked:
                asked = True
                complain("stopping after this step, with a checkpoint; Ctrl-C again stops at once")
                for process in context.processes:
                    process.terminate()
    except mp.ProcessExitedException as failure:
        if failure.exit_code > 0:
            return failure.exit_code  # the worker has said why
        if -failure.exit_code in STOP_SIGNALS and requests:
            return INTERRUPTED  # it was still loading
        complain(f"error: worker {failure.error_index} got {failure.signal_name}; the same command resumes")
        return 1
    return 0


def _serve(rank: int, count: int, scratch: Path, work: Callable[[], int], options: Options) -> None:
    os.environ.update(rank_variables(rank, count))
    # torch sends it when the launcher dies, and a shell's background job starts with it ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a sudden exit would leak

    def join_and_work() -> int:
        _join(options, local_store(scratch))
        return work()

    run_as_program(join_and_work)


def run_as_program(work: Callable[[], int]) -> NoReturn:
    """Exits with the status that `work` returns. A worker that fails leaves at once."""

    def main(_: object) -> None:
        try:
            status = work()
        except KeyboardInterrupt:
            status = INTERRUPTED
        except torch.OutOfMemoryError as error:
            raise ThinwireError(
                "out of memory: add --activation_checkpointing, lower --per_device_train_batch_size, or use "
                f"more devices. {first_line(error)}"
            ) from error
        except RuntimeError as error:
            # FSDP2 lets the backend's errors through, and Gloo's have no class of their own.
            if isinstance(error, ThinwireError) or "gloo/transport" not in str(error):
                raise
            raise ExchangeError(f"another worker has exited or is stuck: {first_line(error)}") from error
        if status:
            sys.exit(status)

    try:
        running.run(main)
    except Exception:  # or torch's launcher would raise it again, inside a traceback of its own
        traceback.print_exc()
        sys.exit(1)
