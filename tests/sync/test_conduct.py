"""The rules, on judges that are handed each other's reports."""

import math

import pytest
import torch

from tests.support.faults import SHAPES, set_gradients
from tests.support.ranks import make_params, noise
from thinwire.comm.site import Site
from thinwire.exchange import Activity, Header, Standing
from thinwire.sync.conduct import Fault, Judge, conduct_in
from thinwire.sync.gradient_probe import Report

CPU = torch.device("cpu")
KINDS = {"random": Fault.RANDOM, "flipped": Fault.FLIPPED, "huge": Fault.HUGE, "stale": Fault.STALE}
KINDS |= dict.fromkeys(["stale, rescaled", "stale, with noise"], Fault.STALE)


def verdicts(fill, steps, size=4, shapes=SHAPES, scales=None, interval=1):
    """For each exchange, the faults by rank. `fill(params, rank, step)` sets a worker's gradients."""
    judges, params, found = [Judge() for _ in range(size)], make_params(*shapes), []
    for step in range(steps):
        for rank, judge in enumerate(judges):
            fill(params, rank, step)
            judge.observe(params, step, scales[rank] if scales else 1.0)
        if (step + 1) % interval:
            continue
        reports = [judge.report.encode(Site()) for judge in judges]
        sent = [Header(Activity.STEP, report=report).encode(CPU, members=size) for report in reports]
        conduct = conduct_in([Header.decode(words, members=size) for words in sent])
        for rank, judge in enumerate(judges):
            judge.hear(conduct, rank)
        found.append(conduct["faults"])
    return found


def odd(kind, ranks=(1,), steps=range(1000)):
    def fill(params, rank, step):
        set_gradients(params, rank, step, kind if rank in ranks and step in steps else "sound")

    return fill


@pytest.mark.parametrize("onset", [0, 25])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_is_found_within_50_steps_and_forgiven_once_it_ends(kind, onset):
    found = verdicts(odd(kind, steps=range(onset, onset + 50)), onset + 80)
    named = [0, KINDS[kind], 0, 0]
    first, count = found.index(named), found.count(named)
    assert onset < first < onset + 50 <= first + count < len(found)
    assert found == [[0] * 4] * first + [named] * count + [[0] * 4] * (len(found) - first - count)


@pytest.mark.parametrize("kind", ["sound", "unrelated", "opposed", "small batch", "large batch", "one row"])
def test_other_data_is_no_fault(kind):
    assert not any(map(any, verdicts(odd(kind), 120)))


def test_data_that_turns_against_the_others_counts_again_before_it_would_be_sent_away():
    found = verdicts(odd("against", steps=range(30, 1000)), 120)
    assert [0, Fault.FLIPPED, 0, 0] in found and not any(map(any, found[100:]))


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_model_that_fits_its_data_has_no_huge_gradients(is_resumed):
    """The others' gradients all but vanish, while worker 1 still has something to learn."""

    def fill(params, rank, step):
        set_gradients(params, rank, step)
        scale = 1e-5 * 10 ** (step // 2 % 3) if is_resumed else 0.8**step
        for param in params if rank != 1 else ():
            param.grad *= scale

    assert not any(map(any, verdicts(fill, 50)))


@pytest.mark.parametrize(("spread", "is_huge"), [(1, True), (100, False)])
def test_workers_with_erratic_gradients_are_no_measure_for_a_move(spread, is_huge):
    judge, params = Judge(), make_params(*SHAPES)
    for step in range(20):
        set_gradients(params, 0, step)
        judge.observe(params, step, spread if step // 2 % 3 else 1)
    headers = [Header(Activity.STEP, norm=norm, report=judge.report.encode(Site())) for norm in (1, 1, 1, 99)]
    assert conduct_in(headers)["huge_moves"] == [False, False, False, is_huge]


def test_the_small_noise_of_a_large_batch_at_the_optimum_is_not_random():
    def fill(params, rank, step):
        for index, param in enumerate(params):
            rows = 256 if rank == 1 else 1
            errors, inputs = (noise(rows, width, seed=(rank, step, index, width)) for width in param.shape)
            param.grad = errors.T @ inputs / rows

    assert not any(map(any, verdicts(fill, 40, shapes=[(24, 40), (20, 24)])))


@pytest.mark.parametrize("shapes", [SHAPES, [(3,)], [(), (0, 4), (1, 5)], [(0,)]])
def test_among_noise_nobody_is_out_of_line(shapes):
    def fill(params, rank, step):
        for index, param in enumerate(params):
            param.grad = (
                noise(param.numel(), seed=(rank, step * bool(rank), index)).view_as(param) * 1e3**rank
            )

    assert not any(map(any, verdicts(fill, 60, shapes=shapes)))


@pytest.mark.parametrize(("size", "ranks"), [(2, [1]), (3, [1]), (4, [1, 2]), (7, [0, 2, 6])])
def test_only_a_minority_of_three_or_more_is_left_out(size, ranks):
    is_minority = 2 * len(ranks) < size
    expected = [Fault.RANDOM if is_minority and rank in ranks else 0 for rank in range(size)]
    assert verdicts(odd("random", ranks), 24, size)[-1] == expected


def test_a_long_round_is_judged_by_its_first_steps():
    def fill(params, rank, step):
        set_gradients(
            params, rank, step, "flipped" if rank == 1 and step >= 20 and step % 10 < 2 else "sound"
        )

    assert verdicts(fill, 80, interval=10)[-1] == [0, Fault.FLIPPED, 0, 0]


def test_a_loss_scale_does_not_make_gradients_huge():
    assert not any(map(any, verdicts(odd("huge"), 30, scales=[1, 1000, 1, 1])))


@pytest.mark.parametrize(
    "replace", [lambda g: None, torch.zeros_like, torch.Tensor.to_sparse, lambda g: g * math.inf]
)
def test_gradients_that_cannot_be_read_are_no_evidence(replace):
    def fill(params, rank, step):
        set_gradients(params, rank, step)
        for param in params if rank == 1 else ():
            param.grad = replace(param.grad)

    assert not any(map(any, verdicts(fill, 30)))


@pytest.mark.parametrize(
    ("norms", "others", "last", "is_huge"),
    [
        ([1, 1, 1, 13], {}, {}, True),
        ([1, 1, 1, 11], {}, {}, False),
        ([1, 1, 2, 13], {}, {}, False),
        ([1, 1, 1, 13], {"is_telling": False}, {}, False),
        ([1, 1, 1, 13], {"usual_move": 2}, {}, False),  # their rate has fallen sooner
        ([0, 0, 1, 13], {"usual_move": 1}, {}, True),  # two are late
        ([1, 1, 1, 90], {"steps": 2}, {"steps": 16}, False),
        ([1, 1, 1, 99], {"steps": 2}, {"steps": 16}, True),
        ([1, 1, 1, 11], {"steps": 16}, {"steps": 2}, False),
    ],
)
def test_a_huge_move_is_left_out_at_once(norms, others, last, is_huge):
    reports = [
        Report(**{"is_telling": True} | fields).encode(Site()) for fields in (others, others, others, last)
    ]
    headers = [
        Header(Activity.STEP, standing=Standing.SOUND if norm else Standing.ABSENT, norm=norm, report=report)
        for norm, report in zip(norms, reports, strict=True)
    ]
    assert conduct_in(headers)["faults"] == [0, 0, 0, Fault.HUGE_MOVE if is_huge else 0]
