"""Real processes on test hosts, whose packets are dropped without a word to either end."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import thinwire
from tests.support import ROOT
from thinwire.errors import ThinwireError

sys.path.append(str(ROOT / "benchmarks"))
import slowlink
from host_workers import elastic_group, fingerprint, member_hosts, on_hosts, preload

HOSTS = 4


@pytest.fixture(scope="module", autouse=True)
def hosts_can_be_made():
    if not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs iproute2 and nftables")
    try:
        with slowlink.Network(2) as network:
            network.cut([0])
    except subprocess.CalledProcessError:
        pytest.skip("needs root, and a kernel with network namespaces and nftables")
    preload()


@pytest.fixture
def crew():
    with on_hosts(HOSTS) as crew:
        yield crew


def train(log, host, timeout, founders=HOSTS):
    weights = torch.nn.Parameter(torch.zeros(1000))
    generator = torch.Generator().manual_seed(host)
    with elastic_group(host, founders, heartbeat_timeout=1.5, timeout=timeout) as group:
        optimizer = thinwire.Lion([weights], lr=0.01, weight_decay=0.1, group=group)

        def state():
            momentum = optimizer.state[weights]["exp_avg"]
            hashes = {"weights": fingerprint([weights]), "momentum": fingerprint([momentum])}
            return {"step": optimizer.steps, **hashes}

        while True:
            weights.grad = torch.randn(1000, generator=generator)
            try:
                optimizer.step()
            except ThinwireError as error:
                log(**state(), error=f"{type(error).__name__}: {error}")
                return
            log(**state(), hosts=member_hosts(group))
            time.sleep(0.01)


def begin(crew, timeout=60):
    workers = [crew.start(host, train, timeout=timeout) for host in range(HOSTS)]
    await_steps_together(crew, workers)
    return workers


def await_steps_together(crew, workers, count=10):
    """Until each of these workers has taken `count` further steps with just the others."""
    hosts, since = sorted(worker.host for worker in workers), time.monotonic()

    def has_stepped(worker):
        tail = [record for record in worker.records[-count:] if record["time"] > since]
        return [sorted(record.get("hosts", [])) for record in tail] == [hosts] * count

    crew.wait_until(lambda: all(map(has_stepped, workers)), f"hosts {hosts} to step together", 60)


def weights_by_step(worker):
    return {record["step"]: record["weights"] for record in worker.records}


def assert_every_step_once_and_identical(workers):
    histories = [[(record["step"], record["weights"]) for record in worker.records] for worker in workers]
    shared = min(map(len, histories))
    for history in histories:
        assert [step for step, _ in history] == list(range(1, len(history) + 1))
        assert history[:shared] == histories[0][:shared]
    assert len({weights for _, weights in histories[0]}) == len(histories[0])


def assert_healed(worker, survivor):
    """It missed steps, and has had the survivor's weights since it came back as the youngest."""
    theirs, records = weights_by_step(survivor), worker.records
    [back] = [i for i in range(1, len(records)) if records[i]["step"] != records[i - 1]["step"] + 1]
    compared = [record for record in records[back:] if record["step"] in theirs]
    assert compared and all(record["weights"] == theirs[record["step"]] for record in compared)
    assert records[back]["hosts"][-1] == worker.host


@pytest.mark.slow
def test_of_two_halves_only_that_with_the_oldest_member_goes_on(crew):
    workers = begin(crew, timeout=4)
    going, stopping = [workers[0], workers[3]], [workers[1], workers[2]]
    crew.network.cut([0, 3], [1, 2])
    crew.wait_until(lambda: all("error" in worker.last for worker in stopping), "one half to stop")
    await_steps_together(crew, going)
    assert_every_step_once_and_identical(going)
    for worker in stopping:
        *steps, stop = worker.records
        assert stop["error"].startswith(f"ExchangeError: step {stop['step'] + 1} was not applied: no quorum")
        assert all(slowlink.address(other.host) in stop["error"] for other in going)
        assert all(stop[part] == steps[-1][part] for part in ("step", "weights", "momentum"))
        assert all(record["hosts"] == [0, 1, 2, 3] for record in steps)
        # Its very last step may be one that the other half never saw, and voted on again.
        assert steps[-2]["weights"] == weights_by_step(going[0])[steps[-2]["step"]]
        worker.process.join(60)
        assert worker.process.exitcode == 0


def test_the_first_host_heals_once_its_cut_is_mended(crew):
    first, *others = begin(crew)
    crew.network.cut([0])
    await_steps_together(crew, others)
    assert all(record["hosts"] == [0, 1, 2, 3] for record in first.records)  # it took no step alone
    crew.network.mend()
    await_steps_together(crew, [first, *others])
    assert_every_step_once_and_identical(others)
    assert_healed(first, others[0])


@pytest.mark.slow
def test_a_broken_pair_costs_one_of_its_two_until_it_is_mended(crew):
    workers = begin(crew)
    crew.network.cut([1], [2])
    crew.wait_until(lambda: len(workers[0].last["hosts"]) < HOSTS, "a worker to be dropped")
    staying = [workers[host] for host in workers[0].last["hosts"]]
    [dropped] = [worker for worker in workers if worker not in staying]
    assert dropped.host in (1, 2)
    await_steps_together(crew, staying, count=100)
    crew.network.mend()
    await_steps_together(crew, workers)
    assert_every_step_once_and_identical(staying)
    assert_healed(dropped, workers[0])  # only once, so it did not come and go while the pair was broken


@pytest.mark.slow
def test_the_same_members_go_on_after_an_outage_of_all_links(crew):
    workers = begin(crew)
    for seconds in (1.2, 5):
        crew.network.cut_all()
        time.sleep(seconds)
        crew.network.mend()
        await_steps_together(crew, workers)
    assert_every_step_once_and_identical(workers)
    assert all(record["hosts"] == [0, 1, 2, 3] for worker in workers for record in worker.records)


def restart_the_founder_while_it_is_cut_off(crew, prepare=lambda: None, timeout=60):
    founder = crew.start(0, train, timeout=60, founders=1)
    others = [crew.start(host, train, timeout=60, founders=None) for host in (1, 2)]
    await_steps_together(crew, [founder, *others])
    crew.network.cut([0])
    founder.kill()
    await_steps_together(crew, others)
    prepare()
    return crew.start(0, train, timeout=timeout, founders=1), others


def assert_in_one_run(crew, founder, others):
    crew.network.mend()
    await_steps_together(crew, [founder, *others])
    last = founder.records[-5]
    assert last["hosts"][-1] == 0 and last["weights"] == weights_by_step(others[0])[last["step"]]
    assert [record["step"] for record in others[0].records[1:]] == [
        record["step"] + 1 for record in others[0].records[:-1]
    ]


@pytest.mark.slow
def test_a_founder_that_restarts_while_cut_off_waits_and_then_joins(crew):
    founder, others = restart_the_founder_while_it_is_cut_off(crew)
    crew.wait_until(
        lambda: "may be going on among workers that cannot be reached" in founder.output, "a word"
    )
    time.sleep(1)
    assert_in_one_run(crew, founder, others)
    assert all(len(record["hosts"]) == 3 for record in founder.records)


@pytest.mark.slow
def test_a_founder_that_stays_cut_off_gives_up_and_says_how_to_begin_anew(crew):
    founder, _ = restart_the_founder_while_it_is_cut_off(crew, timeout=4)
    founder.process.join(60)
    assert not founder.records and "ExchangeError: gave up after 4 s" in founder.output
    Path(re.search(r"delete (\S+) to begin a new run", founder.output)[1]).unlink()
    await_steps_together(crew, [crew.start(0, train, timeout=60, founders=1)])


@pytest.mark.slow
def test_a_founder_that_has_lost_its_disk_too_goes_over_to_the_first_run(tmp_path):
    with on_hosts(3, logs=tmp_path) as crew:
        founder, others = restart_the_founder_while_it_is_cut_off(
            crew, lambda: shutil.rmtree(tmp_path / "host0")
        )
        await_steps_together(crew, [founder])
        assert_in_one_run(crew, founder, others)


@pytest.mark.slow
def test_a_founder_begins_anew_when_the_last_runs_hosts_say_that_it_is_gone(crew):
    for worker in begin(crew):
        worker.kill()
    await_steps_together(crew, [crew.start(0, train, timeout=10, founders=1)])


def send_at_length(log, host):
    """It is more than the sockets' buffers take, and lasts a minute."""
    with elastic_group(host, 2, heartbeat_timeout=2) as group:
        group.together("a long message", lambda members: members.broadcast(torch.zeros(2**26).byte()))
        log(members=group.size)


@pytest.mark.slow
def test_a_death_in_the_middle_of_a_message_holds_up_neither_the_sender_nor_its_exit():
    with on_hosts(2, "10mbit") as crew:
        first, second = (crew.start(host, send_at_length) for host in range(2))
        crew.wait_until(lambda: slowlink.sent_bytes(crew.network.hosts[0]) > 10**6, "the message to begin")
        second.kill()
        first.process.join(30)
        assert (first.last.get("members"), first.process.exitcode) == (1, 0), first.output
