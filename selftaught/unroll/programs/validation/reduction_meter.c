// Peak level, energy and zero crossings of frames of 16-bit sound.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 1992;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static int16_t sound[8192];

__attribute__((noinline)) static int peak(const int16_t *x, int n) {
    int top = 0;
    for (int i = 0; i < n; i++)
        if (abs(x[i]) > top) top = abs(x[i]);
    return top;
}

__attribute__((noinline)) static int64_t energy(const int16_t *x, int n, int stride) {
    int64_t total = 0;
    for (int i = 0; i < n; i += stride) total += x[i] * x[i];
    return total;
}

__attribute__((noinline)) static int crossings(const int16_t *x, int n) {
    int count = 0;
    for (int i = 1; i < n; i++) count += (x[i] < 0) != (x[i - 1] < 0);
    return count;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 6100;
    uint64_t sum = 0;
    for (int i = 0; i < 8192; i++) sound[i] = (int16_t)((int)(next() % 60000) - 30000);
    for (int r = 0; r < repeats; r++) {
        const int16_t *frame = sound + next() % 4096;
        int n = 480 << r % 3;
        sum = sum * 31 + peak(frame, n) + energy(frame, n, 2 + r % 2) + crossings(frame, n);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
