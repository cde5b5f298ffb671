"""Real processes, which run the example of docs/how-to/machines.md and meet real signals."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.fleet import free_address, wait_until
from tests.support.interpreters import forked

EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/machines.md").read_text(), re.S)[0]
# The example runs as it stands, until the test asks for the end.
PRELUDE = """
import os, pathlib, sys, time, torch, thinwire
from thinwire._utils.hashing import hash_tensors
from torch.optim.optimizer import register_optimizer_step_post_hook

def report(optimizer, *_):
    numbers = "".join(str(member.number) for member in group.members)
    print(optimizer.steps, numbers, hash_tensors(model.parameters()), flush=True)
    if any(group.share("the end", pathlib.Path(sys.argv[1]).exists())):
        sys.exit()
    time.sleep(0.01)

register_optimizer_step_post_hook(report)
thinwire.ElasticGroup.__init__.__kwdefaults__["heartbeat_timeout"] = float(sys.argv[2])
"""


class Job:
    def __init__(self, folder):
        self.folder, self.processes, self.address = folder, [], free_address()

    @forked()
    def start(self, heartbeat_timeout, code=EXAMPLE, **variables):
        name = self.folder / str(len(self.processes))
        command = [sys.executable, "-c", PRELUDE + code, self.folder / "end", str(heartbeat_timeout)]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
        with name.with_suffix(".out").open("w") as out, name.with_suffix(".err").open("w") as err:
            process = subprocess.Popen(
                command, env=environment, stdout=out, stderr=err, start_new_session=True
            )
        self.processes.append(process)

    def found(self, size, heartbeat_timeout, code=EXAMPLE):
        port = str(int(self.address.rpartition(":")[2]) - 1)
        variables = {"WORLD_SIZE": str(size), "MASTER_ADDR": "localhost", "MASTER_PORT": port}
        for rank in range(size):
            self.start(heartbeat_timeout, code, RANK=str(rank), **variables)

    def steps(self, index):
        return [line.split() for line in (self.folder / f"{index}.out").read_text().split("\n")[:-1]]

    def errors(self, index):
        return (self.folder / f"{index}.err").read_text()

    def wait_for(self, index, members):
        wait_until(lambda: [step[1] for step in self.steps(index)[-3:]] == [members] * 3, seconds=90)

    def end(self, *indices):
        (self.folder / "end").touch()
        assert [self.processes[index].wait(60) for index in indices] == [0] * len(indices)
        assert len({tuple(self.steps(index)[-1]) for index in indices}) == 1


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    for process in job.processes:
        try:
            os.killpg(process.pid, signal.SIGKILL)
        except ProcessLookupError:
            continue
        process.wait()


@pytest.mark.slow
def test_a_join_a_kill_and_a_freeze(job):
    job.found(3, heartbeat_timeout=3)
    job.start(3, THINWIRE_JOIN=job.address)
    job.wait_for(1, "0123")
    job.processes[0].send_signal(signal.SIGKILL)
    job.wait_for(1, "123")
    job.processes[2].send_signal(signal.SIGSTOP)
    job.wait_for(1, "13")
    job.processes[2].send_signal(signal.SIGCONT)
    job.wait_for(1, "134")
    job.end(1, 2, 3)
    assert [int(step[0]) for step in job.steps(1)] == list(range(1, len(job.steps(1)) + 1))
    assert all(step in job.steps(1) for step in job.steps(3))
    assert "Traceback" not in "".join(map(job.errors, (1, 2, 3)))


def test_sigterm_is_a_clean_leave_even_for_the_first_of_a_pair(job):
    job.found(2, heartbeat_timeout=60)
    job.wait_for(1, "01")
    job.processes[0].terminate()
    assert job.processes[0].wait(30) == 128 + signal.SIGTERM and "Traceback" not in job.errors(0)
    job.wait_for(1, "1")
    job.end(1)
    assert re.search(r"worker 0 \(.*\) left: it was asked to stop", job.errors(1))


@pytest.mark.slow
def test_a_forked_child_neither_hides_a_death_nor_ignores_sigterm(job):
    fork = """
import multiprocessing
context = multiprocessing.get_context("fork")
started = context.Semaphore(0)
children = [context.Process(target=lambda: (started.release(), time.sleep(300))) for _ in range(2)]
for child in children:
    child.daemon = True
    child.start()
    started.acquire()  # Python drops a signal that comes before the child runs
children[0].terminate()
children[0].join()
assert children[0].exitcode == -15
"""
    job.found(2, heartbeat_timeout=600, code=EXAMPLE.replace("\nfor ", fork + "for ", 1))
    job.wait_for(0, "01")
    job.processes[1].kill()
    job.wait_for(0, "0")
    job.end(0)


@pytest.mark.slow
def test_machines_run_the_same_script_and_come_and_go_as_one(job):
    def start(name, workers, **variables):
        for rank in range(workers):
            place = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(workers)}
            job.start(60, THINWIRE_MACHINE=str(job.folder / name), **place, **variables)

    start("first", 2, THINWIRE_BEGIN=job.address)
    start("second", 2, THINWIRE_JOIN=job.address)
    job.wait_for(3, "0011")
    job.start(60, THINWIRE_JOIN=job.address)
    job.wait_for(4, "00112")
    job.processes[3].kill()
    job.wait_for(4, "002")
    job.processes[1].terminate()
    job.wait_for(4, "2")
    job.end(4)
    assert [job.processes[index].wait(60) for index in (0, 1, 2)] == [1, 128 + signal.SIGTERM, 1]
    assert all("a worker of this machine has ended" in job.errors(index) for index in (0, 2))
    assert len(re.findall("left: it lost one of its workers", job.errors(4))) == 2
    hashes = {(step[0], step[2]) for index in range(5) for step in job.steps(index)}
    assert len(hashes) == len(dict(hashes))  # one for each step
