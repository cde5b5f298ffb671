/* No intrinsics: the compiler lowers the vectors to whatever the CPU has. */
#define LANES 4
#define TARGET
#include "vector.h"

typedef int16_t shorts __attribute__((vector_size(2 * LANES)));

INLINE uint64_t mask_to_bits(ints mask) {
    ints bits = mask & (ints){1, 2, 4, 8};
    return (uint64_t)(bits[0] | bits[1] | bits[2] | bits[3]);
}

INLINE ints larger(ints a, ints b) { return choose(a > b, a, b); }

INLINE ints larger_of_pairs(ints a, ints b) {
    return larger((ints){a[0], a[2], b[0], b[2]}, (ints){a[1], a[3], b[1], b[3]});
}

INLINE halves smaller(halves a, halves b) { return b ^ ((a ^ b) & (a < b)); }

INLINE int any_below(halves x, int16_t bound) {
    uint64_t below[2];
    x = x < bound;
    memcpy(below, &x, sizeof below);
    return (below[0] | below[1]) != 0;
}

/* sqrtf sets errno, and so is not vectorised. Halving the exponent guesses 1 / sqrt(x) to 4%, and two
 * of Newton's steps bring that to 5e-6. */
INLINE ints whole_root(floats x) {
    x = __builtin_convertvector(__builtin_convertvector(x, ints), floats) + 0.5f;
    floats inverse = (floats)(0x5F3759DF - ((ints)x >> 1));
    for (int step = 0; step < 2; step++) inverse *= 1.5f - 0.5f * x * inverse * inverse;
    return __builtin_convertvector(x * inverse, ints);
}

INLINE floats add_exact(floats x, floats a, floats b) { return x + a * b; }

INLINE ints with_sign(ints x, floats of) { return (x ^ ((ints)of >> 31)) - ((ints)of >> 31); }

INLINE halves halves_with_sign(halves x, halves of) { return (halves)((uhalves)x * (uhalves)((of >> 15) | 1)); }

INLINE void split(const floats x[2], halves *high, halves *low) {
    const halves a = (halves)x[0], b = (halves)x[1];
    *low = (halves){a[0], a[2], a[4], a[6], b[0], b[2], b[4], b[6]};
    *high = (halves){a[1], a[3], a[5], a[7], b[1], b[3], b[5], b[7]};
}

INLINE ints load_int8(const int8_t *from) { return (ints){from[0], from[1], from[2], from[3]}; }

INLINE void store_int8(int8_t *to, const ints x[4]) {
    int32_t lanes[4 * LANES];
    memcpy(lanes, x, sizeof lanes);
    for (int i = 0; i < 4 * LANES; i++) to[i] = (int8_t)lanes[i];
}

INLINE ints load_int16(const int16_t *from) {
    shorts x;
    memcpy(&x, from, sizeof x);
    return __builtin_convertvector(x, ints);
}

INLINE void store_int16(int16_t *to, ints x) {
    shorts narrow = __builtin_convertvector(x + (x > INT16_MAX), shorts);
    memcpy(to, &narrow, sizeof narrow);
}

INLINE floats load_bf16(const int16_t *from) { return (floats)((uints)load_int16(from) << 16); }

#define REBIAS ((127 - 15) << 23)

INLINE floats load_fp16(const int16_t *from) {
    ints half = load_int16(from), size = half & 0x7FFF;
    ints subnormal = (ints)(__builtin_convertvector(size, floats) * 0x1p-24f);
    ints normal = (size << 13) + REBIAS + ((size >= 0x7C00) & REBIAS); /* inf and NaN need it twice */
    return (floats)(choose(size < 0x400, subnormal, normal) | (half & INT32_MIN));
}

INLINE void store_fp16(int16_t *to, floats x) {
    ints size = (ints)x & 0x7FFFFFFF;
    /* The last place of 0.5 is fp16's smallest step, so adding it makes the FPU do the rounding. */
    ints subnormal = (ints)((floats)size + 0.5f) - (ints)splat(0.5f);
    ints normal = (size - REBIAS + 0xFFF + ((size >> 13) & 1)) >> 13;
    ints too_large = 0x7C00 | ((x != x) & 0x200);
    ints half = choose(size < (ints)splat(0x1p-14f), subnormal, normal);
    half = choose(size >= (ints)splat(0x1p16f), too_large, half);
    store_int16(to, half | (((ints)x >> 31) & INT16_MIN));
}

#include "lion.h"

const Variant tw_portable = {"portable", run_words, tally_words};
