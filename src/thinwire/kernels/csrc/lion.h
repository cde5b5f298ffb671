/* The kernels, written once for any vector width. ../reference.py defines them: each operation here
 * has its twin there, in the same order, so that every variant gives the same bits. */

#include "arrays.h"

#define GOLDEN 0x9E3779B97F4A7C15ull

/* ---- Coins ---- */

INLINE uint64_t hash_word(uint64_t key, int64_t position) {
    uint64_t x = key + (uint64_t)position * GOLDEN;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

INLINE uint64_t toss(Coin coin, int64_t position) { return hash_word(coin.key, position) ^ coin.flip; }

/* Uniform in (-1, 1). */
INLINE floats noise(uint32_t seed, int lane) {
    uints x = seed + (lane_numbers() + (uint32_t)lane) * 0x9E3779B9u;
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    x ^= x >> 16;
    return __builtin_convertvector((ints)((x >> 8) | 1), floats) * 0x1p-23f - 1.0f;
}

/* ---- Momentum ---- */

#include "codes.h"

INLINE floats load_momentum(const Slot *s, int64_t i, int coded, float scale) {
    return coded ? decode((const int8_t *)s->exp_avg + i, scale) : load(s->exp_avg, i, FP32);
}

INLINE void prefetch_momentum(const Slot *s, int64_t word, int coded) {
    if (coded) __builtin_prefetch((const void *)((uintptr_t)s->exp_avg + (word + 2 * PREFETCH_WORDS) * WORD_BITS));
    else prefetch(s->exp_avg, word, FP32);
}

/* ---- Kernels. A slot comes by value, so that stores cannot alias its coefficients. ---- */

INLINE int check_finite(Slot s, int64_t first, int64_t end, int grad_type) {
    ints bad = {0};
    for (int64_t word = first; word < end; word++) {
        prefetch(s.grad, word, grad_type);
        EACH_VECTOR bad |= non_finite(load(s.grad, word * WORD_BITS + lane, grad_type));
    }
    return mask_to_bits(bad) != 0;
}

INLINE int propose(Pass pass, Slot s, Blocks b, int64_t first, int64_t end, int grad_type, int coded,
                   int stochastic) {
    ints bad = {0};
    for (int64_t word = first; word < end; word++) {
        const int64_t position = pass.position + s.word + word;
        const uint32_t seed = stochastic ? (uint32_t)hash_word(pass.noise_key, position) : 0;
        uint64_t ballot = 0, zero = 0;
        const float scale = coded ? b.scales[word] : 0;
        prefetch_momentum(&s, word, coded);
        prefetch(s.grad, word, grad_type);
        EACH_VECTOR {
            const int64_t i = word * WORD_BITS + lane;
            floats c = s.beta1 * load_momentum(&s, i, coded, scale) + s.gain1 * load(s.grad, i, grad_type);
            floats threshold = stochastic ? s.radius * noise(seed, lane) : splat(0);
            ballot |= mask_to_bits(c > threshold) << lane;
            zero |= mask_to_bits(c == 0) << lane;
            bad |= non_finite(c);
        }
        if (zero) ballot = (ballot & ~zero) | (zero & toss(pass.abstention, position));
        pass.bits[s.word + word] = ballot;
    }
    return mask_to_bits(bad) != 0;
}

INLINE floats voted_direction(const uint64_t *planes, int count, int top_level, int lane) {
    ints level = {0};
    for (int plane = count - 1; plane >= 0; plane--)
        level = level + level - bits_to_mask(planes[plane] >> lane);
    return __builtin_convertvector(level + level - top_level, floats);
}

/* With no planes the direction is this worker's own sign, and an inf or NaN shows in the weight. 8-bit momentum
 * is left in `batch`. */
INLINE void update_words(Pass pass, Slot s, Blocks b, int64_t first, int64_t end, int param_type, int grad_type,
                         Batch *batch, int planes) {
    const int coded = batch != NULL;
    for (int64_t word = first; word < end; word++) {
        const float scale = coded ? b.scales[word] : 0;
        prefetch_momentum(&s, word, coded);
        prefetch(s.grad, word, grad_type);
        prefetch(s.param, word, param_type);
        if (param_type != FP32 && s.residual) prefetch(s.residual, word, FP16);
        uint64_t levels[MAX_PLANES];
        for (int plane = 0; plane < planes; plane++) levels[plane] = pass.bits[(s.word + word) * planes + plane];
        floats weights[VECTORS];
        ints peaks = (ints)splat(LEAST_SCALE);
        EACH_VECTOR {
            const int64_t i = word * WORD_BITS + lane;
            const floats m = load_momentum(&s, i, coded, scale), g = load(s.grad, i, grad_type);
            const floats decayed = load_weight(&s, i, param_type) * s.decay;
            const floats weight = planes ? decayed - s.lr * voted_direction(levels, planes, pass.top_level, lane)
                                         : add_exact(decayed, splat(-s.lr), sign(s.beta1 * m + s.gain1 * g));
            weights[lane / LANES] = weight; /* bf16 is stored a word at a time */
            if (param_type != BF16) store_weight(&s, i, param_type, weight);
            const floats next = s.beta2 * m + s.gain2 * g;
            if (coded) {
                batch->values[word - first][lane / LANES] = next;
                peaks = larger(peaks, (ints)magnitude(next));
            } else {
                store(s.exp_avg, i, FP32, next);
            }
        }
        if (coded) batch->peaks[word - first] = peaks;
        if (param_type == BF16) store_bf16_word(&s, word, weights);
    }
}

INLINE void update(Pass pass, Slot s, Blocks b, int64_t first, int64_t end, int param_type, int grad_type, int coded,
                   int planes) {
    Batch batch;
    Batch *const held = coded ? &batch : NULL;
    for (int64_t last; first < end; first = last) {
        last = coded && end - first > LANES ? first + LANES : end;
        /* The same call twice, so that the default for bf16 gets a loop that does not test for a residual. */
        if (param_type == BF16 && grad_type == BF16 && s.residual)
            update_words(pass, s, b, first, last, BF16, BF16, held, planes);
        else update_words(pass, s, b, first, last, param_type, grad_type, held, planes);
        if (coded) encode(held, last - first, s.exp_avg, b, first);
    }
}

/* Constant arguments give each common case a loop without branches. */
INLINE int run_typed(const Pass *pass, const Slot *s, Blocks b, int64_t first, int64_t end, int param_type,
                     int grad_type, int coded) {
    switch (pass->operation) {
    case CHECK_FINITE:
        return check_finite(*s, first, end, grad_type);
    case PROPOSE:
        return s->radius > 0 ? propose(*pass, *s, b, first, end, grad_type, coded, 1)
                             : propose(*pass, *s, b, first, end, grad_type, coded, 0);
    case LOCAL_STEP:
        update(*pass, *s, b, first, end, param_type, grad_type, coded, 0);
        return 0;
    default:
        if (pass->planes == 1) update(*pass, *s, b, first, end, param_type, grad_type, coded, 1);
        else update(*pass, *s, b, first, end, param_type, grad_type, coded, pass->planes);
        return 0;
    }
}

INLINE int run_any_type(const Pass *pass, const Slot *s, Blocks b, int64_t first, int64_t end, int coded) {
    if (s->param_type != s->grad_type) return run_typed(pass, s, b, first, end, s->param_type, s->grad_type, coded);
    if (s->param_type == BF16) return run_typed(pass, s, b, first, end, BF16, BF16, coded);
    if (s->param_type == FP16) return run_typed(pass, s, b, first, end, FP16, FP16, coded);
    return run_typed(pass, s, b, first, end, FP32, FP32, coded);
}

TARGET static int run_words(const Pass *pass, const Slot *s, Blocks b, int64_t first, int64_t count) {
    return b.scales ? run_any_type(pass, s, b, first, first + count, 1)
                    : run_any_type(pass, s, b, first, first + count, 0);
}

/* ---- The tally: bit-sliced adders, so one operation counts 32 * LANES coordinates ---- */

#define TALLY_WORDS (LANES / 2)
typedef uint64_t words __attribute__((vector_size(4 * LANES)));

INLINE void tally_vector(const Tally *t, int depth, int64_t first, int width) {
    words count[MAX_PLANES] = {{0}};
    for (int64_t voter = 0; voter < t->voters; voter++) {
        words carry = {0};
        memcpy(&carry, t->ballots + voter * t->stride + first, sizeof(uint64_t) * width);
        for (int plane = 0; plane < depth; plane++) {
            words next = count[plane] & carry;
            count[plane] ^= carry;
            carry = next;
        }
    }
    if (t->rule != COUNT) {
        /* Compare the count with half the voters, from the highest plane down. */
        words won = {0}, tied = ~won; /* so far */
        for (int plane = depth - 1; plane >= 0; plane--) {
            if ((t->voters / 2) >> plane & 1) {
                tied &= count[plane];
            } else {
                won |= tied & count[plane];
                tied &= ~count[plane];
            }
        }
        if (t->voters % 2) tied = (words){0};
        if (t->rule == MAJORITY) {
            for (int k = 0; k < width; k++)
                t->levels[first + k] = won[k] | (tied[k] & toss(t->tie_break, t->position + first + k));
            return;
        }
        count[0] = tied;
        count[1] = won;
    }
    for (int k = 0; k < width; k++)
        for (int plane = 0; plane < t->planes; plane++)
            t->levels[(first + k) * t->planes + plane] = count[plane][k];
}

INLINE void tally_range(Tally t, int depth, int64_t first, int64_t count) {
    for (; count >= TALLY_WORDS; first += TALLY_WORDS, count -= TALLY_WORDS) tally_vector(&t, depth, first, TALLY_WORDS);
    if (count) tally_vector(&t, depth, first, (int)count);
}

TARGET static void tally_words(const Tally *t, int64_t first, int64_t count) {
    /* A constant depth keeps the count in registers. It matters for few voters, whose shares are large. */
    if (t->voters < 8) tally_range(*t, 3, first, count);
    else tally_range(*t, 32 - __builtin_clz((uint32_t)t->voters), first, count);
}
