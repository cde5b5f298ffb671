/* Chooses a variant for this CPU, and deals the words of a call out to threads. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "kernels.h"

#define TASK_WORDS 4096 /* 1 MiB of fp32: long enough for the prefetcher, short enough to balance */
#define TASKS_PER_THREAD 2 /* less work than this does not repay starting a thread */
#define MAX_THREADS 256

void tw_supported(const Variant *found[4]) {
#if defined(__x86_64__)
    /* Not __builtin_cpu_supports, which finds nothing in the build for Windows. */
    unsigned a, b, c, d, saved = 0;
    const unsigned fused = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    const unsigned wide = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW;
    if (__get_cpuid(1, &a, &b, &c, &d) && (c & fused) == fused && __get_cpuid_count(7, 0, &a, &b, &c, &d))
        __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0)); /* the registers that the system saves */
    if ((saved & 0xE6) == 0xE6 && (b & wide) == wide) *found++ = &tw_avx512;
    if ((saved & 0x06) == 0x06 && (b & bit_AVX2)) *found++ = &tw_avx2;
#elif defined(__aarch64__)
    *found++ = &tw_neon;
#endif
    *found++ = &tw_portable;
    *found = NULL;
}

typedef struct Job {
    int (*run_range)(const struct Job *, int64_t first, int64_t end);
    int64_t words;
    const Variant *variant;
    const Tally *tally;
    const Pass *pass;
    const Slot *slots;
    const Blocks *blocks;
    const int64_t *starts; /* slot i owns words starts[i] to starts[i + 1] of the job */
    int64_t slot_count;
    void (*task)(const void *items, int64_t index);
    const void *items;
    _Atomic int64_t next_word;
    _Atomic int non_finite;
} Job;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static void take_tasks(void *argument) {
    Job *job = argument;
    for (int64_t first; (first = atomic_fetch_add(&job->next_word, TASK_WORDS)) < job->words;)
        if (job->run_range(job, first, least(first + TASK_WORDS, job->words))) job->non_finite = 1;
}

static void *help(void *job) {
    take_tasks(job);
    return NULL;
}

ParallelFunction tw_openmp_parallel;

static int run_job(Job *job, int threads) {
    const int64_t useful = least(least(threads, MAX_THREADS), job->words / (TASK_WORDS * TASKS_PER_THREAD));
    if (useful > 1 && tw_openmp_parallel) {
        tw_openmp_parallel(take_tasks, job, threads, 0); /* a smaller team would make it end threads */
        return job->non_finite;
    }
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    while (started + 1 < useful && pthread_create(&helpers[started], NULL, help, job) == 0) started++;
    take_tasks(job);
    while (started) pthread_join(helpers[--started], NULL);
    return job->non_finite;
}

/* A slot's last, partial word runs on zero-padded copies, so that no kernel reads past an array. */
static int run_tail(const Variant *variant, const Pass *pass, const Slot *slot, Blocks blocks) {
    const int64_t size = slot->size % WORD_BITS, offset = slot->size - size;
    const int64_t param_bytes = slot->param_type == FP32 ? 4 : 2, grad_bytes = slot->grad_type == FP32 ? 4 : 2;
    const int64_t momentum_bytes = blocks.scales ? 1 : 4;
    float param[WORD_BITS] = {0}, grad[WORD_BITS] = {0}, exp_avg[WORD_BITS] = {0};
    int16_t residual[WORD_BITS] = {0};
    Slot tail = *slot;
    tail.word += offset / WORD_BITS;
    if (blocks.scales) blocks = (Blocks){blocks.scales + offset / WORD_BITS, blocks.draw + offset / WORD_BITS};
    tail.param = memcpy(param, (char *)slot->param + offset * param_bytes, size * param_bytes);
    tail.exp_avg = memcpy(exp_avg, (char *)slot->exp_avg + offset * momentum_bytes, size * momentum_bytes);
    if (slot->grad) tail.grad = memcpy(grad, (const char *)slot->grad + offset * grad_bytes, size * grad_bytes);
    if (slot->residual) tail.residual = memcpy(residual, slot->residual + offset, size * sizeof *residual);

    const int non_finite = variant->run_words(pass, &tail, blocks, 0, 1);

    if (pass->operation == PROPOSE) pass->bits[tail.word] &= ((uint64_t)1 << size) - 1;
    if (pass->operation == LOCAL_STEP || pass->operation == APPLY) {
        memcpy((char *)slot->param + offset * param_bytes, param, size * param_bytes);
        memcpy((char *)slot->exp_avg + offset * momentum_bytes, exp_avg, size * momentum_bytes);
        if (slot->residual) memcpy(slot->residual + offset, residual, size * sizeof *residual);
    }
    return non_finite;
}

static int run_slots(const Job *job, int64_t first, int64_t end) {
    int64_t index = 0;
    for (int64_t above = job->slot_count; above - index > 1;) {
        const int64_t middle = (index + above) / 2;
        if (job->starts[middle] <= first) index = middle;
        else above = middle;
    }
    int non_finite = 0;
    for (; first < end; first = job->starts[++index]) {
        const Slot *slot = &job->slots[index];
        const Blocks blocks = job->blocks ? job->blocks[index] : (Blocks){0};
        const int64_t from = first - job->starts[index];
        const int64_t to = least(end, job->starts[index + 1]) - job->starts[index];
        const int64_t whole = least(to, slot->size / WORD_BITS);
        if (whole > from) non_finite |= job->variant->run_words(job->pass, slot, blocks, from, whole - from);
        if (to > whole) non_finite |= run_tail(job->variant, job->pass, slot, blocks);
    }
    return non_finite;
}

int tw_run(const Variant *variant, const Pass *pass, const Slot *slots, const Blocks *blocks, int64_t count,
           int threads) {
    int64_t *starts = malloc((count + 1) * sizeof *starts);
    if (!starts) return -1;
    starts[0] = 0;
    for (int64_t i = 0; i < count; i++) starts[i + 1] = starts[i] + (slots[i].size + WORD_BITS - 1) / WORD_BITS;
    Job job = {.run_range = run_slots, .words = starts[count], .variant = variant,
               .pass = pass, .slots = slots, .blocks = blocks, .starts = starts, .slot_count = count};
    const int non_finite = run_job(&job, threads);
    free(starts);
    return non_finite;
}

static int run_tally(const Job *job, int64_t first, int64_t end) {
    job->variant->tally_words(job->tally, first, end - first);
    return 0;
}

void tw_tally(const Variant *variant, const Tally *tally, int threads) {
    Job job = {.run_range = run_tally, .words = tally->words, .variant = variant, .tally = tally};
    run_job(&job, threads);
}

static int run_item(const Job *job, int64_t first, int64_t end) {
    job->task(job->items, first / TASK_WORDS);
    return 0;
}

void tw_for_each(void (*task)(const void *items, int64_t index), const void *items, int64_t count, int threads) {
    Job job = {.run_range = run_item, .words = count * TASK_WORDS, .task = task, .items = items};
    run_job(&job, threads);
}
