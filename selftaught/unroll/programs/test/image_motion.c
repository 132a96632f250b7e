// Block matching between two frames by absolute differences, and the variance of each block.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 4424;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t before[64 * 80], after[64 * 80];
static volatile int block = 12;

__attribute__((noinline)) static unsigned difference(const uint8_t *a, const uint8_t *b, unsigned limit) {
    unsigned total = 0;
    for (int y = 0; y < 16 && total < limit; y++, a += 80, b += 80)
        for (int x = 0; x < 16; x++) total += abs(a[x] - b[x]);
    return total;
}

__attribute__((noinline)) static unsigned variance(const uint8_t *p, int side) {
    unsigned total = 0, squares = 0;
    for (int y = 0; y < side; y++)
        for (int x = 0; x < side; x++) total += p[y * 80 + x], squares += p[y * 80 + x] * p[y * 80 + x];
    return squares - total * total / (side * side);
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 3300;
    uint64_t sum = 0;
    for (int i = 0; i < 64 * 80; i++) before[i] = next() & 255;
    for (int i = 0; i < 64 * 80; i++) after[i] = before[(i + 82) % (64 * 80)] ^ (next() & 7);
    for (int r = 0; r < repeats; r++) {
        int at = (4 + r % 40) * 80 + 4 + next() % 56;
        unsigned best = UINT32_MAX;
        for (int k = 0; k < 49; k++) {
            const uint8_t *candidate = before + at + (k / 7 - 3) * 80 + k % 7 - 3;
            unsigned d = difference(after + at, candidate, best);
            if (d < best) best = d;
            if (k % 7 == 0) sum += variance(candidate, block);
        }
        sum = sum * 31 + best;
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
