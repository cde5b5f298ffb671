/* As much of an operating system and a C library as driver.c needs, for a bare CPU in Bochs. */
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern struct { uint64_t xcr0, size; char data[]; } request;
extern char heap_end[];
int main(void);

FILE *stdin, *stdout;
static char *input, *input_end, *output, *heap;

void *memcpy(void *to, const void *from, size_t size) {
    void *cursor = to;
    size_t words = size / 8, rest = size % 8; /* Bochs takes as long for a byte as for a word */
    __asm__ volatile("rep movsq" : "+D"(cursor), "+S"(from), "+c"(words) : : "memory");
    __asm__ volatile("rep movsb" : "+D"(cursor), "+S"(from), "+c"(rest) : : "memory");
    return to;
}

/* Stops in Bochs's debugger, whose script saves RSI bytes from address RDI. Failure saves none. */
void exit(int status) {
    for (;;) __asm__ volatile("xchg %%bx, %%bx" : : "D"(input_end), "S"(status ? 0 : output - input_end) : "memory");
}

/* The reply grows up from the request, and the heap grows down from the stack. */
void *malloc(size_t size) {
    if (size + 16 > (size_t)(heap - output)) exit(2);
    return heap -= (size + 15) / 16 * 16;
}

void free(void *data) {}

size_t fread(void *to, size_t size, size_t count, FILE *file) {
    if (size * count > (size_t)(input_end - input)) return 0;
    memcpy(to, input, size * count);
    input += size * count;
    return count;
}

size_t fwrite(const void *from, size_t size, size_t count, FILE *file) {
    if (size * count > (size_t)(heap - output)) exit(2);
    memcpy(output, from, size * count);
    output += size * count;
    return count;
}

int putc(int c, FILE *file) { return fwrite(&(char){c}, 1, 1, file), c; }

int pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *argument) { return EAGAIN; }
int pthread_join(pthread_t thread, void **result) { return ESRCH; }

void start(void) {
    __asm__ volatile("xsetbv" : : "a"(request.xcr0), "d"(0), "c"(0) : "memory");
    input = request.data;
    output = input_end = input + request.size;
    heap = heap_end;
    exit(main());
}
