// Bilinear sampling of a floating-point image along slanted lines, with a tone curve on each line.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 7136;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static float source[80][80], line[200];
static volatile int samples = 200;

__attribute__((noinline)) static void sample(int n, float x0, float y0, float dx, float dy) {
    for (int i = 0; i < n; i++) {
        float x = x0 + dx * i, y = y0 + dy * i;
        int ix = (int)x, iy = (int)y;
        float u = x - ix, v = y - iy;
        float top = source[iy][ix] + u * (source[iy][ix + 1] - source[iy][ix]);
        float bottom = source[iy + 1][ix] + u * (source[iy + 1][ix + 1] - source[iy + 1][ix]);
        line[i] = top + v * (bottom - top);
    }
}

__attribute__((noinline)) static int tone(int n, float exposure) {
    int total = 0;
    for (int i = 0; i < n; i++) {
        float v = line[i] * exposure;
        total += (int)(255 * v * (1 + v / 16) / (1 + v));
    }
    return total;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 5200;
    double sum = 0;
    for (int i = 0; i < 6400; i++) source[i / 80][i % 80] = (next() % 1000) * 0.002f;
    for (int r = 0; r < repeats; r++) {
        sample(samples, r % 13, r % 29, 0.1f + r % 5 * 0.05f, r % 7 * 0.04f);
        for (int stop = 0; stop < 3; stop++) sum += tone(samples, 0.5f * (1 << stop));
    }
    printf("%.17g\n", sum);
    return 0;
}
