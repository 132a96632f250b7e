// Product of an 8-bit matrix and a vector, with a rank-one update of the weights.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 4228;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static int8_t weights[48 * 300], act[300];
static int32_t acc[48];
static volatile int width = 300;

__attribute__((noinline)) static uint32_t multiply(int rows, int cols) {
    uint32_t total = 0;
    for (int i = 0; i < rows; i++) {
        int32_t s = 0;
        for (int j = 0; j < cols; j++) s += weights[i * cols + j] * act[j];
        acc[i] = s;
        total += (uint32_t)s;
    }
    return total;
}

__attribute__((noinline)) static void nudge(int8_t *row, const int8_t *v, int n, int gain) {
    while (n-- > 0) {
        int w = *row + *v++ * gain / 64;
        *row++ = (int8_t)(w > 127 ? 127 : w < -127 ? -127 : w);
    }
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 910;
    uint64_t sum = 0;
    for (int i = 0; i < 48 * 300; i++) weights[i] = (int8_t)((int)(next() % 255) - 127);
    for (int i = 0; i < 300; i++) act[i] = (int8_t)((int)(next() % 255) - 127);
    for (int r = 0; r < repeats; r++) {
        int cols = width;
        sum = sum * 31 + multiply(48, cols);
        for (int i = r % 4; i < 48; i += 4) nudge(weights + i * cols, act, cols, acc[i] > 0 ? -3 : 3);
        act[r % 300] = (int8_t)(next() % 100);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
