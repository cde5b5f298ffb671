/* The structs of local SGD's kernels, packed in ../native.py and ../outer.py. Like LAMB's, these kernels are
 * written for the compiler's baseline vectors, and have no variants. */
#ifndef THINWIRE_STREAMING_H
#define THINWIRE_STREAMING_H

#include "kernels.h"

typedef struct {
    float *values;     /* [chunks][256] */
    uint8_t *data;     /* [chunks][2 + 32 * bits] */
    const float *onto; /* what decoding adds to, or NULL. It may be `values` */
    int64_t chunks;
    int32_t bits, encodes;
    float factor;
} Levels;

typedef struct {
    const float *weight, *gradient;
    const float *before; /* the velocity, or NULL at the first step */
    float *out;          /* it may be `weight` */
    float *velocity;     /* NULL without momentum */
    int64_t size;
    float lr, momentum, gain, decay;
    int32_t nesterov, maximize;
} OuterStep;

/* One of several arrays that count as one, in which it has the elements from `start` up to `end`. */
typedef struct {
    const float *values;
    int64_t start, end;
} Part;

void tw_levels(const Levels *, int threads);
void tw_outer_step(const OuterStep *, int threads);
float tw_sum_of_squares(const Part *parts, int64_t count);

#endif
