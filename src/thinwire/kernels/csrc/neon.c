#ifdef __aarch64__
#include <arm_neon.h>

#define LANES 4
#define TARGET
#include "vector.h"

INLINE uint64_t mask_to_bits(ints mask) { return vaddvq_u32((uint32x4_t)(mask & (ints){1, 2, 4, 8})); }

INLINE ints larger(ints a, ints b) { return (ints)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }

INLINE ints larger_of_pairs(ints a, ints b) { return (ints)vpmaxq_s32((int32x4_t)a, (int32x4_t)b); }

INLINE halves smaller(halves a, halves b) { return (halves)vminq_s16((int16x8_t)a, (int16x8_t)b); }

INLINE int any_below(halves x, int16_t bound) { return vminvq_s16((int16x8_t)x) < bound; }

INLINE ints whole_root(floats x) { return (ints)vcvtq_s32_f32(vsqrtq_f32((float32x4_t)x)); }

INLINE floats add_exact(floats x, floats a, floats b) {
    return (floats)vfmaq_f32((float32x4_t)x, (float32x4_t)a, (float32x4_t)b);
}

INLINE ints with_sign(ints x, floats of) { return choose((ints)of < 0, -x, x); }

INLINE halves halves_with_sign(halves x, halves of) {
    return (halves)vbslq_s16(vcltzq_s16((int16x8_t)of), vnegq_s16((int16x8_t)x), (int16x8_t)x);
}

INLINE void split(const floats x[2], halves *high, halves *low) {
    *low = (halves)vuzp1q_s16((int16x8_t)x[0], (int16x8_t)x[1]);
    *high = (halves)vuzp2q_s16((int16x8_t)x[0], (int16x8_t)x[1]);
}

INLINE ints load_int8(const int8_t *from) {
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return (ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(four)))));
}

INLINE void store_int8(int8_t *to, const ints x[4]) {
    const int16x8_t first = vuzp1q_s16((int16x8_t)x[0], (int16x8_t)x[1]);
    const int16x8_t second = vuzp1q_s16((int16x8_t)x[2], (int16x8_t)x[3]);
    vst1q_s8(to, vuzp1q_s8((int8x16_t)first, (int8x16_t)second));
}

INLINE ints load_int16(const int16_t *from) { return (ints)vmovl_s16(vld1_s16(from)); }

INLINE void store_int16(int16_t *to, ints x) { vst1_s16(to, vqmovn_s32((int32x4_t)x)); }

INLINE floats load_bf16(const int16_t *from) { return (floats)vshll_n_s16(vld1_s16(from), 16); }

INLINE floats load_fp16(const int16_t *from) { return (floats)vcvt_f32_f16(vreinterpret_f16_s16(vld1_s16(from))); }

INLINE void store_fp16(int16_t *to, floats x) { vst1_s16(to, vreinterpret_s16_f16(vcvt_f16_f32((float32x4_t)x))); }

#include "lion.h"

const Variant tw_neon = {"neon", run_words, tally_words};
#endif
