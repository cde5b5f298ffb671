"""The predicted runs against figures worked out on paper."""

import pytest

from tests.auto.plan.asking import by_name, ranked

FOUR = "--params 1B --workers 4 --memory 24GB"
UNEQUAL = "--machine speed=8000tokens/s --machine count=2,speed=2000tokens/s"


@pytest.mark.parametrize(
    ("link", "order"),
    [("50mbit", ["streaming", "muon", "adamw"]), ("100gbit", ["muon", "streaming", "adamw"])],
)
def test_the_link_decides(link, order):
    assert [run.name for run in ranked(f"--params 1B --workers 4 --link {link}")[:3]] == order


def test_the_ranking_is_by_the_time_to_a_loss_and_not_by_steps():
    runs = by_name("--params 1B --workers 4 --link 1000gbit")
    assert runs["adamw"].hours < runs["muon"].hours
    assert runs["adamw"].hours_to_loss > runs["muon"].hours_to_loss


def test_budget_wait_and_hours():
    vote = by_name(
        f"{FOUR} --link 100mbit --latency 50ms --step-time 2s --tokens 4096 --total-tokens 16384k"
    )["vote"]
    seconds = 2 + 15 * 51.3 / 48 + 2 * 0.05  # 1.5 bits a parameter, with headers, and two hops
    assert vote.budget == pytest.approx(0.2)
    assert (vote.step_seconds, vote.computing_share) == pytest.approx((seconds, 2 / seconds), rel=0.01)
    assert vote.hours == pytest.approx(1000 * seconds / 3600, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "name", "bytes_a_parameter"),
    [
        ("--dtype fp32", "adamw", 4 + 4 + 8 + 4),  # and DDP's buckets
        ("--dtype fp32", "muon", 4 + 4 + 4),
        ("--dtype bf16", "muon", 2 + 2 + 4 + 2),  # and the residual
        ("--dtype bf16", "streaming", 4 + 4 + 4.2 + 2),  # and autocast's copy
        ("--dtype bf16 --memory 12GB", "streaming", 2 + 2 + 6.3),
        ("--dtype bf16 --lora 1", "streaming", 2),
        ("--dtype bf16 --lora 1 --memory 1GB", "streaming", 0.95 * 4.5 / 8 + 0.05 * 2),
    ],
)
def test_memory(flags, name, bytes_a_parameter):
    run = by_name(f"--params 1B --workers 4 --link 1gbit --activations 1B {flags}")[name]
    assert run.fits and run.steps[0].memory == pytest.approx(1e9 * bytes_a_parameter, rel=0.01)


def test_shards_stay_in_a_machine_unless_the_link_is_fast_and_nothing_else_fits():
    def best(flags):
        return ranked(f"--params 7B --workers 16 --memory 24GB {flags}")[0]

    slow = ranked("--params 7B --workers 16 --memory 24GB --link 5gbit")
    assert [run.name for run in slow if run.layout.shard > 1] == []
    assert (across := best("--link 400gbit")).fits and across.layout.spans_machines
    for link in ("50mbit", "100gbit"):
        within = best(f"--per-host 8 --link {link}")
        assert within.fits and within.layout.shard == 8 and not within.layout.spans_machines


def test_offload_is_for_a_model_that_fits_in_no_other_way():
    assert not any(run.layout.offloads for run in ranked("--params 100M --workers 1 --memory 24GB"))
    run = by_name("--params 7B --workers 1 --memory 24GB")["adamw"]
    assert run.fits and run.layout.offloads and run.steps[0].host_memory == pytest.approx(16 * 7e9)


def test_offloaded_matrices_are_orthogonalised_on_the_gpu():
    runs = by_name("--params 7B --workers 1 --memory 24GB --speed 50TFLOP/s")
    muon, lion = runs["muon"], runs["vote"]
    arithmetic, travel = muon.question.model.orthogonalizing / 50e12, 8 * 0.95 * 7e9 / 12e9
    assert muon.layout.offloads and muon.step_seconds - lion.step_seconds == pytest.approx(
        arithmetic + travel
    )
    assert muon.steps[0].computing - lion.steps[0].computing == pytest.approx(arithmetic)


def test_streaming_sends_during_an_offloaded_step():
    run = by_name("--params 7B --workers 4 --memory 24GB --link 50mbit")["streaming"]
    assert run.computing_share < 0.25 and run.budget == pytest.approx(50e6 * run.step_seconds / 7e9)
    carried = 50e6 / 8 * run.step_seconds
    assert 0.7 * carried < run.steps[0].sent_bytes < 0.8 * carried  # the link idles between flights


def test_under_a_vote_a_slow_machine_takes_fewer_tokens_and_under_streaming_fewer_steps():
    runs = by_name(f"--params 1M {UNEQUAL} --link 10gbit --tokens 8192")
    vote, streaming = runs["vote"], runs["streaming"]
    assert [vote.tokens(step) for step in vote.steps] == [8192, 2048]
    assert vote.tokens_a_second == pytest.approx(12000, rel=0.01)
    fast, slow = streaming.steps
    assert streaming.tokens(fast) == streaming.tokens(slow) == 8192
    assert streaming.seconds(slow) == pytest.approx(4 * streaming.seconds(fast), rel=0.01)


def test_the_slowest_link_counts_and_a_machine_crosses_it_once():
    def vote(machines):
        return by_name(f"--params 1B --step-time 1s {machines}")["vote"]

    pair = vote("--machine link=100mbit --machine link=1gbit")
    assert pair.step_seconds == pytest.approx(1 + 10 * 51.3 / 48, rel=0.01)
    larger = vote("--machine gpus=4,link=100mbit --machine link=1gbit")
    assert larger.steps[0].sent_bytes == pair.steps[0].sent_bytes
    assert larger.tokens_a_second == pytest.approx(2.5 * pair.tokens_a_second, rel=0.03)


def test_a_smaller_card_takes_more_passes():
    run = by_name("--params 100M --machine memory=80GB --machine memory=3GB --link 1gbit --tokens 8192")[
        "muon"
    ]
    large, small = run.steps
    assert run.fits and (large.batch_size, large.accumulation) == (16, 1)
    assert small.batch_size * small.accumulation == 16 and small.accumulation > 1


def test_the_chosen_step_grows_on_a_slow_link_but_leaves_a_short_run_its_steps():
    def tokens(flags):
        return ranked(f"--params 1B --lora 8 --workers 4 {flags}")[0].question.tokens

    assert tokens("--link 1gbit") == tokens("--link 100kbit --total-tokens 1M") == 2048
    assert tokens("--link 100kbit") == 32768
