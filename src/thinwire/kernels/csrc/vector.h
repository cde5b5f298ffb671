/* Vector types of LANES lanes. A variant defines LANES and TARGET, includes this file, supplies
 * the primitives declared here, and includes lion.h. With MASK_REGISTERS it supplies three more. */
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define OUT_OF_LINE static __attribute__((noinline)) TARGET

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t uints __attribute__((vector_size(4 * LANES)));
typedef int16_t halves __attribute__((vector_size(4 * LANES))); /* 16 bits for each lane of two vectors */
typedef uint16_t uhalves __attribute__((vector_size(4 * LANES)));

#define VECTORS (WORD_BITS / LANES)
#define EACH_VECTOR _Pragma("GCC unroll 4") for (int lane = 0; lane < WORD_BITS; lane += LANES)

INLINE uint64_t mask_to_bits(ints mask);               /* lane i, all ones or all zeros, becomes bit i */
INLINE ints larger(ints a, ints b);
INLINE ints larger_of_pairs(ints a, ints b);           /* of each two neighbours: a's, and then b's */
INLINE halves smaller(halves a, halves b);
INLINE int any_below(halves x, int16_t bound);
INLINE ints whole_root(floats x);                      /* truncates the square root: see codes.h */
INLINE floats add_exact(floats x, floats a, floats b); /* x + a * b. The product is exact, so it may be fused */
INLINE ints with_sign(ints x, floats of);              /* -x where `of` has its sign bit, and x or 0 where it is 0 */
INLINE halves halves_with_sign(halves x, halves of);   /* the same */
INLINE void split(const floats x[2], halves *high, halves *low); /* each lane's upper and lower 16 bits */
INLINE ints load_int8(const int8_t *from);             /* sign-extends */
INLINE void store_int8(int8_t *to, const ints x[4]);   /* lanes run from -127 to 127 */
INLINE ints load_int16(const int16_t *from);           /* sign-extends */
INLINE void store_int16(int16_t *to, ints x);          /* saturates: lanes run from -32768 to 32768 */
INLINE floats load_bf16(const int16_t *from);
INLINE floats load_fp16(const int16_t *from);
INLINE void store_fp16(int16_t *to, floats x);         /* rounds to nearest, ties to even */

INLINE floats sign(floats x);                                 /* -1, +0 or 1, and NaN for inf and NaN */
INLINE ints add_above(ints x, floats a, floats b);            /* x + 1 where a > b */
INLINE halves halve_where(halves x, halves flags, int16_t bit); /* x / 2, rounded up, where flags have the bit */

INLINE floats splat(float x) { return x - (floats){0}; }

#ifndef MASK_REGISTERS /* Comparisons give -1 for true. */
INLINE floats sign(floats x) { return add_exact(__builtin_convertvector((x < 0) - (x > 0), floats), x, splat(0)); }

INLINE ints add_above(ints x, floats a, floats b) { return x - (a > b); }

INLINE halves halve_where(halves x, halves flags, int16_t bit) { return x - ((x >> 1) & ((flags & bit) == bit)); }
#endif

INLINE ints choose(ints mask, ints yes, ints no) { return (mask & yes) | (~mask & no); }

INLINE uints lane_numbers(void) {
    static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    uints lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

INLINE ints bits_to_mask(uint64_t bits) {
    const uints lane_bit = ((uints){0} + 1) << lane_numbers();
    return (lane_bit & (uint32_t)bits) == lane_bit;
}
