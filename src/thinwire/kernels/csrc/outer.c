/* The outer step and the sum of squares, as ../outer.py defines them. */
#include "streaming.h"

#define STEP_BLOCK 128   /* short passes, so that memory stays busy with all arrays at once */
#define TASK_SIZE 262144 /* elements */
#define FOLD_BLOCK 2048
#define EACH(i) for (int64_t i = 0; i < count; i++)

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline void step_block(const OuterStep *job, int64_t first, int64_t count) {
    const float *weight = job->weight + first;
    float step[STEP_BLOCK];
    EACH(i) step[i] = job->maximize ? -job->gradient[first + i] : job->gradient[first + i];
    if (job->decay) EACH(i) step[i] += weight[i] * job->decay;
    if (job->velocity) {
        float *velocity = job->velocity + first;
        if (job->before) EACH(i) velocity[i] = job->before[first + i] * job->momentum + step[i] * job->gain;
        else EACH(i) velocity[i] = step[i];
        if (job->nesterov) EACH(i) step[i] += velocity[i] * job->momentum;
        else EACH(i) step[i] = velocity[i];
    }
    EACH(i) job->out[first + i] = weight[i] - step[i] * job->lr;
}

static void step_task(const void *step, int64_t index) {
    const OuterStep job = *(const OuterStep *)step;
    const int64_t end = least(job.size, (index + 1) * TASK_SIZE);
    for (int64_t first = index * TASK_SIZE; first < end; first += STEP_BLOCK)
        step_block(&job, first, least(STEP_BLOCK, end - first));
}

void tw_outer_step(const OuterStep *job, int threads) {
    tw_for_each(step_task, job, (job->size + TASK_SIZE - 1) / TASK_SIZE, threads);
}

typedef struct {
    const Part *parts;
    int64_t count;
    int64_t lengths[64]; /* after so many folds */
} Folds;

static void square(const Folds *folds, int64_t first, int64_t end, float *out) {
    const Part *part = folds->parts;
    for (int64_t left = folds->count; left > 1; left -= left / 2)
        if (part[left / 2].start <= first) part += left / 2;
    for (; first < end; part++) {
        const int64_t count = least(end, part->end) - first;
        EACH(i) out[i] = part->values[first - part->start + i] * part->values[first - part->start + i];
        first += count, out += count;
    }
}

/* Some elements of the array as it is after `depth` folds. Going depth first, it never has to be stored. */
static void fold(const Folds *folds, int depth, int64_t first, int64_t size, float *out) {
    if (!depth) {
        square(folds, first, first + size, out);
        return;
    }
    fold(folds, depth - 1, first, size, out);
    const int64_t count = least(size, folds->lengths[depth - 1] / 2 - first); /* a middle one has no partner */
    float partners[FOLD_BLOCK];
    if (count > 0) fold(folds, depth - 1, first + folds->lengths[depth], count, partners);
    EACH(i) out[i] += partners[i];
}

float tw_sum_of_squares(const Part *parts, int64_t part_count) {
    Folds folds = {parts, part_count, {part_count ? parts[part_count - 1].end : 0}};
    int depth = 0;
    int64_t length = folds.lengths[0];
    while (length > FOLD_BLOCK) folds.lengths[++depth] = length -= length / 2;
    float sums[FOLD_BLOCK] = {0};
    fold(&folds, depth, 0, length, sums);
    for (int64_t count; (count = length / 2); length -= count) EACH(i) sums[i] += sums[length - count + i];
    return sums[0];
}
