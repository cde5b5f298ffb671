"""Peak memory while a large model streams, loses and regains a host, saves, resumes and exports.

Two hosts train a stack of 48 square fp32 layers on one row a step, under `LocalSGD(SGD, bits=0.041)`. That is
StreamingMuon's exchange around the cheapest inner step. SGD has no state, so steady training holds less than
under Muon, and a copy weighs more beside it. The second host is killed, and comes back with the base model.

A peak is the process's VmHWM, reset before each phase. It counts mapped files, and not the page cache.
MALLOC_MMAP_THRESHOLD_ is 1 MiB unless you set it, or a copy could hide in freed memory that glibc keeps.
The run fails unless the hosts' anchors are identical after each phase, and the export has their values.
It needs root, and at 400M parameters about 18 GiB of memory and 16 GB of disk.
"""

import argparse
import contextlib
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from harness import slowlink
from harness.common import print_table
from harness.host_network import Place
from harness.host_workers import Log, Record, elastic_group, fingerprint, on_hosts, preload
from safetensors import safe_open
from torch import Tensor, nn

import thinwire

LAYERS, BITS = 48, 0.041  # which makes 16 fragments, each in flight for 2 steps
STEADY_STEPS, LATER_STEPS = 36, 4  # the first is enough for each fragment to land
PATIENCE = 1800.0
STEADY = "steady training"


class Trainee:
    """One host's model and optimizer."""

    def __init__(self, log: Log, host: int, founders: int | None, width: int) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS)))
        torch.manual_seed(1 + host)
        self.group = elastic_group(host, founders, heartbeat_timeout=60, timeout=PATIENCE)
        inner = torch.optim.SGD(self.model.parameters(), lr=1e-2)
        self.optimizer = thinwire.LocalSGD(inner, bits=BITS, group=self.group)
        self._log, self._width = log, width

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            self.optimizer.zero_grad()
            row = torch.randn(1, self._width)
            for layer in self.model:
                row = row + layer(row).tanh() / LAYERS
            row.square().mean().backward()
            self.optimizer.step()

    def step_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.step()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        Path("/proc/self/clear_refs").write_text("5")
        began = time.monotonic()
        yield
        seconds, status = time.monotonic() - began, Path("/proc/self/status").read_text()
        peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0])
        anchors: list[Tensor] = self.optimizer.outer.param_groups[0]["params"]
        self._log(phase=name, peak=peak, seconds=seconds, anchors=[fingerprint([a]) for a in anchors])


def train(log: Log, host: int, founders: int | None, width: int, folder: str) -> None:
    own = Trainee(log, host, founders, width)
    with own.group as group:
        if founders:
            with own.phase(STEADY):
                own.step(STEADY_STEPS)
            if host == 1:
                time.sleep(PATIENCE)  # until it is killed
        with own.phase("kill and rejoin"):
            own.step_until(lambda: group.is_member and group.members[-1].number == 2)
            own.step(LATER_STEPS)
        with own.phase("save"):
            thinwire.save(f"{folder}/checkpoint{host}", own.model, own.optimizer)


def resume(log: Log, host: int, width: int, folder: str) -> None:
    own = Trainee(log, host, 2, width)
    with own.group:
        with own.phase("resume"):
            thinwire.load(f"{folder}/checkpoint{host}", own.model, own.optimizer)
        with own.phase("the steps after it"):
            own.step(LATER_STEPS * 2)
        with own.phase("export"):
            thinwire.export(f"{folder}/export{host}", own.model)


def exported(folder: Path) -> list[str]:
    hashes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, framework="pt") as file:
            hashes |= {name: fingerprint([file.get_tensor(name)]) for name in file.keys()}  # noqa: SIM118
    return [hashes[f"{layer}.weight"] for layer in range(LAYERS)]


def run(width: int, folder: str) -> list[tuple[int, list[Record]]]:
    with on_hosts([Place(), Place()]) as controller:
        first, second = (controller.start(h, train, founders=2, width=width, folder=folder) for h in (0, 1))

        def is_steady() -> bool:
            return all(worker.records or not worker.process.is_alive() for worker in (first, second))

        controller.wait_until(is_steady, "steady training", PATIENCE)
        second.kill()
        joiner = controller.start(1, train, founders=None, width=width, folder=folder)
        controller.finish([first, joiner], PATIENCE)
        controller.finish([controller.start(h, resume, width=width, folder=folder) for h in (0, 1)], PATIENCE)
        return [(worker.host, worker.records) for worker in controller.workers]


def measure(width: int, folder: str) -> dict[str, dict[int, Record]]:
    """By phase and host."""
    phases: dict[str, dict[int, Record]] = {}
    for host, records in run(width, folder):
        for record in records:
            phases.setdefault(record["phase"], {})[host] = record
    anchors = {name: hosts[0]["anchors"] for name, hosts in phases.items()}
    checks = {
        f"the hosts have the same anchors after {n}": phases[n][1]["anchors"] == anchors[n] for n in phases
    }
    checks["the run resumes with the saved anchors"] = anchors["resume"] == anchors["save"]
    checks["the resumed run moves them"] = anchors["export"] != anchors["resume"]
    checks["the exports have them"] = all(
        exported(Path(folder, f"export{h}")) == anchors["export"] for h in (0, 1)
    )
    if failed := [claim for claim, holds in checks.items() if not holds]:
        raise SystemExit(f"it is not true that {failed[0]}")
    return phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parameters", type=float, default=400e6, help="at least so many, such as 40e6")
    parser.add_argument("--folder", help="on a disk, for the checkpoints. By default the temporary one")
    options = parser.parse_args()
    width = 16 * math.ceil(math.sqrt(options.parameters / LAYERS) / 16)
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**20))
    slowlink.clean_up_on_sigterm()
    preload()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        phases = measure(width, folder)
    print(f"{LAYERS * width**2 / 1e6:.0f}M parameters, {4 * LAYERS * width**2 / 2**20:.0f} MiB of weights\n")

    def cell(name: str, host: int) -> str:
        peak = phases[name][host]["peak"]
        return f"{peak / 2**20:.0f} ({peak / phases[STEADY][host]['peak']:.2f}x)"

    rows = [
        [name, cell(name, 0), cell(name, 1), f"{hosts[0]['seconds']:.1f}"] for name, hosts in phases.items()
    ]
    print_table(["phase", "first host's peak, MiB", "second host's", "seconds"], rows)


if __name__ == "__main__":
    main()
