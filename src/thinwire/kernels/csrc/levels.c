/* Streaming's encoding, as ../levels.py defines it. */
#include <string.h>

#include "streaming.h"

#define CHUNK 256
#define DISTANCE_BYTES 2
#define SUM_BITS 23
#define COARSE_SHIFT 10
#define NAN_BITS 0x7FC0
#define TASK_CHUNKS 1024
#define EACH(i) for (int i = 0; i < CHUNK; i++)
/* So that `bits` is a constant in each copy. */
#define INLINE static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(16)));

INLINE int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Eight codes, one in each byte, close up into `bits` bytes. */
INLINE void pack(const uint8_t *codes, int bits, uint8_t *out) {
    for (int group = 0; group < CHUNK / 8; group++) {
        uint64_t x;
        memcpy(&x, codes + 8 * group, sizeof x);
        if (bits == 1) {
            x = x * 0x0102040810204080 >> 56;
        } else if (bits < 8) {
            x = (x | x >> (8 - bits)) & 0x00FF00FF00FF00FF;
            x = (x | x >> (16 - 2 * bits)) & 0x0000FFFF0000FFFF;
            x |= x >> (32 - 4 * bits);
        }
        memcpy(out + bits * group, &x, bits);
    }
}

INLINE void encode(const float *values, int bits, uint8_t *out) {
    const int32_t half = 1 << (bits - 1), size_bits = SUM_BITS - bits;
    int16_t exponent = size_bits; /* SSE2 has a maximum only of 16-bit integers */
    EACH(i) {
        const int16_t own = bits_of(values[i]) >> 23 & 255;
        exponent = own > exponent ? own : exponent;
    }
    const int32_t unit = exponent - size_bits + 1, kept = exponent < 255 ? 0x7FFFFFFF : 0;
    const float per_unit = float_of((254 - unit) << 23);
    int32_t sizes[CHUNK], rungs[CHUNK];
    EACH(i) sizes[i] = (int32_t)(float_of(bits_of(values[i]) & kept) * per_unit + 0.5f);
    if (bits == 2) {
        int32_t squares[CHUNK], total = 0;
        EACH(i) total += squares[i] = (sizes[i] >> COARSE_SHIFT) * (sizes[i] >> COARSE_SHIFT);
        EACH(i) rungs[i] = squares[i] * CHUNK >= total;
    } else if (bits > 2) {
        int32_t largest = 1;
        EACH(i) largest = sizes[i] > largest ? sizes[i] : largest;
        const float per_size = (float)half / (float)largest;
        EACH(i) {
            const int32_t rung = (int32_t)((float)sizes[i] * per_size);
            rungs[i] = rung < half ? rung : half - 1;
        }
    }
    int32_t products = 0, squares = 0;
    uint8_t codes[CHUNK];
    EACH(i) {
        const int32_t rung = bits == 1 ? 0 : rungs[i], level = 2 * rung + 1;
        products += sizes[i] * level;
        squares += level * level;
        codes[i] = half + (rung ^ -(values[i] < 0));
    }
    const int32_t distance = bits_of((float)products / (float)squares * float_of((unit + 1) << 23));
    const uint16_t rounded = kept ? (distance + 0x7FFF + (distance >> 16 & 1)) >> 16 : NAN_BITS;
    memcpy(out, &rounded, DISTANCE_BYTES);
    pack(codes, bits, out + DISTANCE_BYTES);
}

/* `levels` has the 8 / bits levels of each byte. */
INLINE void decode(const uint8_t *data, int bits, const float *levels, float factor, const float *onto, float *out) {
    const int each = 8 / bits, run = each < 4 ? each : 4;
    const float distance = float_of((uint32_t)(data[0] | data[1] << 8) << 16);
    for (int first = 0; first < CHUNK; first += 4) {
        Floats x = {0}, base;
        for (int i = first; i < first + 4; i += run)
            memcpy((float *)&x + i - first, levels + data[DISTANCE_BYTES + i / each] * each + i % each, 4 * run);
        x = x * distance * factor;
        if (onto) memcpy(&base, onto + first, sizeof base), x += base;
        memcpy(out + first, &x, sizeof x);
    }
}

INLINE void run_chunks(const Levels job, int bits, int64_t first) {
    const int64_t end = job.chunks - first < TASK_CHUNKS ? job.chunks : first + TASK_CHUNKS;
    const int each = 8 / bits, top = (1 << bits) - 1, bytes = DISTANCE_BYTES + CHUNK / each;
    if (job.encodes) {
        for (int64_t i = first; i < end; i++) encode(job.values + i * CHUNK, bits, job.data + i * bytes);
        return;
    }
    float levels[256 * 8];
    for (int i = 0; i < 256 * each; i++) levels[i] = (i / each >> i % each * bits & top) - top / 2.0f;
    for (int64_t i = first; i < end; i++)
        decode(job.data + i * bytes, bits, levels, job.factor, job.onto ? job.onto + i * CHUNK : NULL,
               job.values + i * CHUNK);
}

static void run_task(const void *levels, int64_t index) {
    const Levels job = *(const Levels *)levels;
    if (job.bits == 1) run_chunks(job, 1, index * TASK_CHUNKS);
    if (job.bits == 2) run_chunks(job, 2, index * TASK_CHUNKS);
    if (job.bits == 4) run_chunks(job, 4, index * TASK_CHUNKS);
    if (job.bits == 8) run_chunks(job, 8, index * TASK_CHUNKS);
}

void tw_levels(const Levels *job, int threads) {
    tw_for_each(run_task, job, (job->chunks + TASK_CHUNKS - 1) / TASK_CHUNKS, threads);
}
