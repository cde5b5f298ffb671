/* 8-bit momentum, in blocks of one word. ../codes.py defines it. */

#define TOP 16129.0f
#define UNIT ((float)(1.0 / 16129))
#define LEAST_SCALE 0x1p-112f
#define DRAW_KEY 4

INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }

INLINE floats decode(const int8_t *codes, float scale) {
    const floats q = __builtin_convertvector(load_int8(codes), floats);
    return q * magnitude(q) * UNIT * scale;
}

/* Uniform in (0, 2^17). */
INLINE floats chances(uint32_t seed, int lane) {
    const uints x = seed + (lane_numbers() + (uint32_t)lane) * 0x9E3779B9u;
    return __builtin_convertvector((ints)((x >> 15) | 1), floats);
}

/* New momentum waits here until there is a block for each lane, so that one vector holds all their scales. */
typedef struct {
    floats values[LANES][VECTORS];
    ints peaks[LANES]; /* the bits of magnitudes, which have the same order as they, with NaN above all */
} Batch;

INLINE floats scales_of(const Batch *batch, int blocks) {
    ints peaks[LANES];
    _Pragma("GCC unroll 16") for (int k = 0; k < LANES; k++) peaks[k] = batch->peaks[k < blocks ? k : 0];
    _Pragma("GCC unroll 4") for (int left = LANES / 2; left; left /= 2) {
        _Pragma("GCC unroll 8") for (int k = 0; k < left; k++)
            peaks[k] = larger_of_pairs(peaks[2 * k], peaks[2 * k + 1]);
    }
    const floats peak = (floats)peaks[0];
    return peak + (peak - peak);
}

INLINE ints code_of(floats value, float factor, floats chance) {
    /* The definition caps x at TOP. It is at most 2^-10 above, and the least chance needs twice that to reach 128. */
    const floats x = magnitude(value) * factor;
    /* An IEEE root reaches k from an x at most k / 2^17 below k^2. The definition starts from k - 1
     * there, but its largest chance still takes it up to k, so the code is the same. */
    const ints root = whole_root(x);
    const floats below = __builtin_convertvector(root, floats);
    const floats gap = add_exact(splat(0x1p-17f), below, splat(0x1p-16f));
    return with_sign(add_above(root, add_exact(x, -below, below), gap * chance), value);
}

/* Writes the batch's codes and scales, from block `first` of a slot on. */
OUT_OF_LINE void encode(const Batch *batch, int blocks, int8_t *codes, Blocks b, int64_t first) {
    const floats scale = scales_of(batch, blocks), factor = TOP / scale;
    const uint64_t spoiled = mask_to_bits(non_finite(scale));
    uint32_t seeds[LANES];
    for (int k = 0; k < LANES; k++) seeds[k] = (uint32_t)hash_word(DRAW_KEY, b.draw + first + k);
    for (int k = 0; k < blocks; k++) {
        const floats *m = batch->values[k];
        ints block[VECTORS];
        if (__builtin_expect(spoiled >> k & 1, 0)) {
            EACH_VECTOR block[lane / LANES] = choose(m[lane / LANES] < 0, (ints){0} - 127, (ints){0} + 127);
        } else {
            EACH_VECTOR block[lane / LANES] = code_of(m[lane / LANES], factor[k], chances(seeds[k], lane));
        }
        for (int v = 0; v < VECTORS; v += 4) store_int8(codes + (first + k) * WORD_BITS + v * LANES, block + v);
        b.scales[first + k] = scale[k];
    }
}
