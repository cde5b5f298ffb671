/* Loads and stores of each dtype, and of 16-bit weights with their residuals. */

#define PREFETCH_WORDS 16
#define EXPONENT 0x7F800000
#define LEAST_BF16_EXPONENT (-100) /* below it, a residual's unit stops shrinking */

INLINE ints non_finite(floats x) { return ((ints)x & EXPONENT) == EXPONENT; }

INLINE floats load(const void *array, int64_t i, int type) {
    floats x = {0};
    if (type == FP32) memcpy(&x, (const float *)array + i, sizeof x);
    if (type == BF16) x = load_bf16((const int16_t *)array + i);
    if (type == FP16) x = load_fp16((const int16_t *)array + i);
    return x;
}

/* Asks for a word's elements well ahead. The hardware's own prefetcher stops at every 4 KiB page. */
INLINE void prefetch(const void *array, int64_t word, int type) {
    if (type == ABSENT) return;
    const int bytes = WORD_BITS * (type == FP32 ? 4 : 2);
    for (int line = 0; line < bytes; line += 64)
        __builtin_prefetch((const void *)((uintptr_t)array + (word + PREFETCH_WORDS) * bytes + line));
}

/* Returns the value as it was stored, after rounding. */
INLINE floats store(void *array, int64_t i, int type, floats x) {
    if (type == FP32) {
        memcpy((float *)array + i, &x, sizeof x);
        return x;
    }
    int16_t *to = (int16_t *)array + i;
    if (type == FP16) {
        store_fp16(to, x);
        return load_fp16(to);
    }
    /* To nearest, ties to even. A NaN becomes all ones, since the carry could turn it into zero. */
    ints half = ((ints)((uints)x + 0x7FFF + (((uints)x >> 16) & 1)) | (x != x)) >> 16;
    store_int16(to, half);
    return (floats)((uints)half << 16);
}

/* The bits of the power of two that a residual counts in: 2^-16 of the weight's last place. */
INLINE ints residual_unit(floats weight, int type) {
    const int32_t least = (127 + (type == BF16 ? LEAST_BF16_EXPONENT : -14)) << 23;
    const int32_t shift = (16 + (type == BF16 ? 7 : 10)) << 23;
    return larger((ints)weight & EXPONENT, (ints){0} + least) - shift;
}

INLINE floats load_weight(const Slot *s, int64_t i, int type) {
    floats weight = load(s->param, i, type);
    if (type == FP32 || !s->residual) return weight;
    floats residual = __builtin_convertvector(load_int16(s->residual + i), floats);
    return add_exact(weight, residual, (floats)residual_unit(weight, type));
}

INLINE void store_weight(const Slot *s, int64_t i, int type, floats weight) {
    floats stored = store(s->param, i, type, weight);
    if (type == FP32 || !s->residual) return;
    floats lost = (weight - stored) * (floats)((254 << 23) - residual_unit(stored, type));
    lost = (floats)((ints)lost & ~non_finite(stored));
    store_int16(s->residual + i, __builtin_convertvector(lost, ints));
}

/* `store_weight` for a word of bf16, on 16-bit lanes and so on twice as many at once. A weight's upper half, rounded
 * by the lower, is its bf16. The lower half, read as signed, is what that rounding took from its magnitude, in the
 * residual's units. Those double if the rounding carries into the exponent.
 *
 * Returns 0 if the word must be stored again, because it has a tie or an exponent at either end of the range. */
INLINE int store_ordinary_bf16(const Slot *s, int64_t word, const floats weights[VECTORS]) {
    halves least_low = (halves){0} + INT16_MAX, least_exponent = least_low;
    _Pragma("GCC unroll 4") for (int lane = 0; lane < WORD_BITS; lane += 2 * LANES) {
        halves high, low;
        split(weights + lane / LANES, &high, &low);
        const halves rounded = (halves)((uhalves)high - (uhalves)(low >> 15));
        const halves residual = halves_with_sign(halve_where(low, high ^ rounded, 1 << 7), high);
        memcpy((int16_t *)s->param + word * WORD_BITS + lane, &rounded, sizeof rounded);
        if (s->residual) memcpy(s->residual + word * WORD_BITS + lane, &residual, sizeof residual);
        least_low = smaller(least_low, low);
        /* Drops the sign, and adds 2 to the exponent, so that the two largest wrap around to the bottom. */
        least_exponent = smaller(least_exponent, (halves)((uhalves)high + (uhalves)high + (0x8000 + (2 << 8))));
    }
    const int rare_exponents = 2 + (s->residual ? 127 + LEAST_BF16_EXPONENT : 0);
    return !any_below(least_low, INT16_MIN + 1) && !any_below(least_exponent, INT16_MIN + (rare_exponents << 8));
}

INLINE void store_bf16_word(const Slot *s, int64_t word, const floats weights[VECTORS]) {
    if (__builtin_expect(store_ordinary_bf16(s, word, weights), 1)) return;
    floats copy[VECTORS]; /* so that on the usual path the weights can stay in registers */
    EACH_VECTOR copy[lane / LANES] = weights[lane / LANES];
    _Pragma("GCC unroll 1") for (int v = 0; v < VECTORS; v++)
        store_weight(s, word * WORD_BITS + v * LANES, BF16, copy[v]);
}
