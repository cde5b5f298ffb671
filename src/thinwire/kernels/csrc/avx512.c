#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw")))
#define MASK_REGISTERS
#include "vector.h"

INLINE uint64_t mask_to_bits(ints mask) { return _mm512_movepi32_mask((__m512i)mask); }

INLINE ints larger(ints a, ints b) { return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }

INLINE ints larger_of_pairs(ints a, ints b) {
    const uints even = lane_numbers() * 2;
    return larger((ints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)even, (__m512i)b),
                  (ints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(even + 1), (__m512i)b));
}

INLINE halves smaller(halves a, halves b) { return (halves)_mm512_min_epi16((__m512i)a, (__m512i)b); }

INLINE int any_below(halves x, int16_t bound) {
    return _mm512_cmplt_epi16_mask((__m512i)x, _mm512_set1_epi16(bound)) != 0;
}

INLINE ints whole_root(floats x) { return (ints)_mm512_cvttps_epi32(_mm512_sqrt_ps(x)); }

/* A digit gives the result for each class of x. From the right: two kinds of NaN, zero, one, -inf, inf, other
 * negatives, other positives. 3 stands for NaN, 8 for +0, 9 for -1 and A for 1. */
INLINE floats sign(floats x) { return _mm512_fixupimm_ps(x, x, _mm512_set1_epi32((int32_t)0xA933A833), 0); }

INLINE ints with_sign(ints x, floats of) {
    return (ints)_mm512_mask_sub_epi32((__m512i)x, _mm512_movepi32_mask((__m512i)of), (__m512i){0}, (__m512i)x);
}

INLINE halves halves_with_sign(halves x, halves of) {
    return (halves)_mm512_mask_sub_epi16((__m512i)x, _mm512_movepi16_mask((__m512i)of), (__m512i){0}, (__m512i)x);
}

INLINE ints add_above(ints x, floats a, floats b) {
    const __mmask16 above = _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
    return (ints)_mm512_mask_add_epi32((__m512i)x, above, (__m512i)x, _mm512_set1_epi32(1));
}

INLINE halves halve_where(halves x, halves flags, int16_t bit) {
    const __mmask32 where = _mm512_test_epi16_mask((__m512i)flags, _mm512_set1_epi16(bit));
    return (halves)_mm512_mask_mulhrs_epi16((__m512i)x, where, (__m512i)x, _mm512_set1_epi16(0x4000));
}

INLINE floats add_exact(floats x, floats a, floats b) { return _mm512_fmadd_ps(a, b, x); }

INLINE ints load_int8(const int8_t *from) { return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)); }

INLINE void store_int8(int8_t *to, const ints x[4]) {
    const __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]),
                                             _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]));
    const ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    _mm512_storeu_si512(to, _mm512_permutexvar_epi32((__m512i)order, bytes));
}

INLINE ints load_int16(const int16_t *from) {
    return (ints)_mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i *)from));
}

INLINE void store_int16(int16_t *to, ints x) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtsepi32_epi16((__m512i)x));
}

INLINE floats load_bf16(const int16_t *from) {
    const __m512i x = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)from));
    return (floats)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)(lane_numbers() << 16), x);
}

INLINE floats load_fp16(const int16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE void store_fp16(int16_t *to, floats x) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void split(const floats x[2], halves *high, halves *low) {
    const uints even = lane_numbers() * 0x40004 + 0x20000; /* as halves: 0, 2, 4 and so on */
    *low = (halves)_mm512_permutex2var_epi16((__m512i)x[0], (__m512i)even, (__m512i)x[1]);
    *high = (halves)_mm512_permutex2var_epi16((__m512i)x[0], (__m512i)(even + 0x10001), (__m512i)x[1]);
}

#include "lion.h"

const Variant tw_avx512 = {"avx512", run_words, tally_words};
#endif
