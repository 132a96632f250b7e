// Nearest neighbours of a query, by squared distance with early exit and by Hamming distance.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 6879;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static float points[300][22];
static uint64_t codes[300][6];
static volatile int dimensions = 22;

__attribute__((noinline)) static float nearest(const float *q, int skip, int d) {
    float best = 1e30f;
    for (int i = 0; i < 300; i++) {
        if (i == skip) continue;
        float s = 0;
        for (int k = 0; k < d && s < best; k++) s += (points[i][k] - q[k]) * (points[i][k] - q[k]);
        if (s < best) best = s;
    }
    return best;
}

__attribute__((noinline)) static int within(const uint64_t *q, int radius) {
    int found = 0;
    for (int i = 0; i < 300; i++) {
        int bits = 0;
        for (int k = 0; k < 6; k++) bits += __builtin_popcountll(codes[i][k] ^ q[k]);
        found += bits <= radius;
    }
    return found;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 540;
    double sum = 0;
    for (int i = 0; i < 300 * 22; i++) points[i / 22][i % 22] = (next() % 256) / 16.0f;
    for (int i = 0; i < 300 * 18; i++) codes[i / 18][i % 6] = codes[i / 18][i % 6] << 24 ^ next();
    for (int r = 0; r < repeats; r++) {
        sum += nearest(points[r % 300], r % 300, dimensions);
        sum += within(codes[r % 300], 180 + r % 20);
    }
    printf("%.17g\n", sum);
    return 0;
}
