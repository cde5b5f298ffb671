"""Every backend, the reference included, against formulas written here in numpy and plain integers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from thinwire.kernels import Coefficients, Slot, TallyRule, Voter, reference, words_for

SEEDS = st.integers(0, 2**32 - 1)
STEPS = st.integers(0, 10**7)
POSITIONS = st.integers(0, 2**40)
PLAIN = Coefficients.from_settings(lr=0.01, betas=(0.9, 0.99), weight_decay=0.1)


def to_bits(words):
    return np.unpackbits(words.contiguous().numpy().view(np.uint8), axis=-1, bitorder="little").astype(int)


def to_words(bits):
    packed = np.packbits(bits.astype(np.uint8), axis=-1, bitorder="little")
    return torch.from_numpy(packed.view(np.int64))


def splitmix(key, position):
    x = (key + position * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def coin_bits(stream, step, position, words):
    """The coins as docs/explanation/vote.md gives them, before any flip."""
    key = splitmix(stream, step // 2)
    return np.array([splitmix(key, position + w) >> i & 1 for w in range(words) for i in range(64)])


def test_the_hash_written_here_is_splitmix64():
    assert splitmix(0, 1) == 0xE220A8397B1DCDAF  # the generator's first output for seed 0


@given(st.lists(st.booleans(), min_size=1, max_size=300))
def test_pack_puts_element_i_in_bit_i_and_unpack_undoes_it(bits):
    words = reference.pack(torch.tensor(bits))
    number = sum(bit << i for i, bit in enumerate(bits))
    assert words.numpy().tobytes() == number.to_bytes(8 * words_for(len(bits)), "little")
    assert reference.unpack(words)[: len(bits)].tolist() == bits


@given(seed=SEEDS, size=st.integers(1, 400), step=STEPS, position=POSITIONS, seats=st.integers(2, 9))
def test_a_ballot_is_the_sign_or_else_the_abstention_coin(backend, seed, size, step, position, seats):
    rng = np.random.default_rng(seed)
    m, g = (rng.standard_normal((2, size)) * (rng.random(size) < 0.7)).astype(np.float32)
    seat, words = int(rng.integers(seats)), words_for(size)
    ballots = torch.full((words + 2,), -1)
    slot = Slot(torch.zeros(size), torch.tensor(g), torch.tensor(m), None, PLAIN, word=1)

    assert backend.propose([slot], ballots, position, Voter(step, seat, seats))

    c = np.float32(0.9) * m + np.float32(1 - 0.9) * g
    coins = coin_bits(1, step, position + 1, words)[:size] ^ step % 2 ^ (seat + step // 2) % seats % 2
    expected = np.zeros(64 * words)
    expected[:size] = np.where(c == 0, coins, c > 0)
    assert (to_bits(ballots[1:-1]) == expected).all()
    assert ballots[0] == ballots[-1] == -1
    assert (slot.exp_avg.numpy() == m).all() and not slot.param.any()


@given(
    seed=SEEDS,
    voters=st.integers(1, 17) | st.sampled_from([255, 256, 300]),
    words=st.integers(1, 20),
    step=STEPS,
    position=POSITIONS,
    rule=st.sampled_from(TallyRule),
)
def test_a_tally_counts_the_ballots(backend, seed, voters, words, step, position, rule):
    rng = np.random.default_rng(seed)
    bits = rng.random((voters, 64 * words + 64)) < rng.choice([0, 0.3, 0.5, 0.5, 1], 64 * words + 64)

    levels = backend.tally(to_words(bits)[:, :words], position, step, rule)

    count = bits[:, :-64].sum(axis=0)
    margin = 2 * count - voters
    expected = {
        TallyRule.COUNT: count,
        TallyRule.MAJORITY_OR_ZERO: np.sign(margin) + 1,
        TallyRule.MAJORITY: np.where(margin == 0, coin_bits(2, step, position, words) ^ step % 2, margin > 0),
    }[rule]
    assert (sum(to_bits(levels[:, k]) << k for k in range(levels.shape[1])) == expected).all()


@given(seed=SEEDS, size=st.integers(1, 300), top_level=st.integers(1, 40))
def test_apply_follows_the_formula_with_one_rounding_an_operation(backend, seed, size, top_level):
    rng = np.random.default_rng(seed)
    p, g, m = rng.standard_normal((3, size)).astype(np.float32)
    level = rng.integers(0, top_level + 1, 64 * words_for(size))
    levels = torch.stack([to_words(level >> k & 1) for k in range(top_level.bit_length())], dim=1)
    slot = Slot(torch.tensor(p), torch.tensor(g), torch.tensor(m), None, PLAIN)

    backend.apply([slot], levels, top_level)

    f = np.float32
    move = f(0.01 / top_level) * (2 * level[:size] - top_level).astype(f)
    assert (slot.param.numpy() == p * f(1 - 0.01 * 0.1) - move).all()
    assert (slot.exp_avg.numpy() == f(0.99) * m + f(1 - 0.99) * g).all()


def test_a_local_step_takes_zero_as_zero_and_shows_non_finite_gradients(backend):
    grad = torch.tensor([3.0, -1e-30, 0.0, -0.0, torch.inf, torch.nan])
    slot = Slot(torch.ones(6), grad, torch.zeros(6), None, PLAIN._replace(decay=1.0, lr=0.25))
    backend.local_step([slot])
    assert slot.param[:4].tolist() == [0.75, 1.25, 1.0, 1.0]
    assert slot.param[4:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, None])
def test_a_non_finite_gradient_is_found_wherever_it_is(backend, dtype, value):
    for index in (0, 77, 199):
        grad = torch.full((200,), torch.finfo(dtype).max, dtype=dtype)
        grad[index] = 1 if value is None else value
        slots = [Slot(torch.zeros(200, dtype=dtype), grad, torch.zeros(200), None, PLAIN)]
        assert backend.gradients_finite(slots) == (value is None)
        assert backend.propose(slots, torch.zeros(4, dtype=torch.int64), 0, Voter(0, 0, 2)) == (value is None)


def test_stochastic_signs_have_the_stated_odds_and_are_independent(backend):
    coefficients = Coefficients.from_settings(0.01, (0.5, 0.9), 0.0, max_grad_norm=1.0)  # r = 3
    c = torch.tensor([-4.0, -1.5, 0.3, 2.4, 3.0]).repeat_interleave(6400)

    def ballots_of(voter):
        ballots = torch.zeros(500, dtype=torch.int64)
        backend.propose([Slot(c.clone(), c, c, None, coefficients)], ballots, 0, voter)
        return to_bits(ballots).reshape(5, -1)

    ballots = ballots_of(Voter(4, 0, 2))
    assert ballots.mean(axis=1) == pytest.approx([0, 0.25, 0.55, 0.9, 1], abs=0.02)
    assert not ballots[0].any() and ballots[4].all()
    for other in (ballots_of(Voter(5, 0, 2))[2], ballots_of(Voter(4, 1, 2))[2], np.roll(ballots[2], 1)):
        assert abs(np.corrcoef(ballots[2], other)[0, 1]) < 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_compensated_weight_is_the_fp32_weight_rounded(backend, dtype):
    generator = torch.Generator().manual_seed(0)
    param = (torch.randn(500, generator=generator) * torch.logspace(-3, 1, 500)).to(dtype)
    grad = torch.randn(500, generator=generator).to(dtype)
    coefficients = Coefficients.from_settings(1e-4, (0.9, 0.99), 0.1)
    slot = Slot(param.clone(), grad, torch.zeros(500), torch.zeros(500, dtype=torch.int16), coefficients)
    exact = param.float()
    for _ in range(12):
        backend.local_step([slot])
        exact = exact * (1 - 1e-5) - 1e-4 * grad.float().sign()
    assert torch.equal(slot.param, exact.to(dtype))
