#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,f16c,fma")))
#include "vector.h"

INLINE uint64_t mask_to_bits(ints mask) { return (uint32_t)_mm256_movemask_ps((__m256)mask); }

INLINE ints larger(ints a, ints b) { return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE ints larger_of_pairs(ints a, ints b) {
    const ints even = (ints)_mm256_shuffle_ps((__m256)a, (__m256)b, _MM_SHUFFLE(2, 0, 2, 0));
    const ints odd = (ints)_mm256_shuffle_ps((__m256)a, (__m256)b, _MM_SHUFFLE(3, 1, 3, 1));
    return (ints)_mm256_permute4x64_epi64((__m256i)larger(even, odd), _MM_SHUFFLE(3, 1, 2, 0));
}

INLINE halves smaller(halves a, halves b) { return (halves)_mm256_min_epi16((__m256i)a, (__m256i)b); }

INLINE int any_below(halves x, int16_t bound) { return _mm256_movemask_epi8((__m256i)(x < bound)) != 0; }

INLINE ints whole_root(floats x) { return (ints)_mm256_cvttps_epi32(_mm256_sqrt_ps(x)); }

INLINE ints with_sign(ints x, floats of) { return (ints)_mm256_sign_epi32((__m256i)x, (__m256i)of); }

INLINE halves halves_with_sign(halves x, halves of) { return (halves)_mm256_sign_epi16((__m256i)x, (__m256i)of); }

INLINE floats add_exact(floats x, floats a, floats b) { return _mm256_fmadd_ps(a, b, x); }

INLINE ints load_int8(const int8_t *from) { return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)); }

INLINE void store_int8(int8_t *to, const ints x[4]) {
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                             _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
    _mm256_storeu_si256((__m256i *)to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

INLINE ints load_int16(const int16_t *from) {
    return (ints)_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)from));
}

INLINE void store_int16(int16_t *to, ints x) {
    __m128i low = _mm256_castsi256_si128((__m256i)x), high = _mm256_extracti128_si256((__m256i)x, 1);
    _mm_storeu_si128((__m128i *)to, _mm_packs_epi32(low, high));
}

INLINE floats load_bf16(const int16_t *from) {
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)from));
    const uints order = lane_numbers() * 0x02020000 + 0x01008080; /* lane i: two zeros, then bytes 2i and 2i + 1 */
    return (floats)_mm256_shuffle_epi8(twice, (__m256i)order);
}

INLINE floats load_fp16(const int16_t *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }

INLINE void store_fp16(int16_t *to, floats x) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void split(const floats x[2], halves *high, halves *low) {
    const __m256i order = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,
                                           0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i a = _mm256_shuffle_epi8((__m256i)x[0], order), b = _mm256_shuffle_epi8((__m256i)x[1], order);
    *low = (halves)_mm256_permute4x64_epi64(_mm256_unpacklo_epi64(a, b), _MM_SHUFFLE(3, 1, 2, 0));
    *high = (halves)_mm256_permute4x64_epi64(_mm256_unpackhi_epi64(a, b), _MM_SHUFFLE(3, 1, 2, 0));
}

#include "lion.h"

const Variant tw_avx2 = {"avx2", run_words, tally_words};
#endif
