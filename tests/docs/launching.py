"""Runs the docs' commands side by side, on loopback."""

import contextlib
import os
import subprocess
import sys

from tests.support.interpreters import forked


@forked()
def run_together(*jobs):
    """Each job is a folder, and a command to run in it. Returns what each printed."""
    modules = {"torchrun": "torch.distributed.run", "thinwire": "thinwire"}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    with contextlib.ExitStack() as stack:
        processes = []
        for folder, (program, *words) in jobs:
            command = [sys.executable, "-m", modules[program], *words]
            log = stack.enter_context((folder / "log").open("w"))
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)  # a launcher then ends its workers
        statuses = [process.wait(200) for process in processes]
    logs = [(folder / "log").read_text() for folder, _ in jobs]
    assert not any(statuses), logs
    return logs
