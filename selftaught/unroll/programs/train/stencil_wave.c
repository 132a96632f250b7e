// Leapfrog steps of the wave equation in a small three-dimensional box.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 3168;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static float field[2][16 * 18 * 21];
static volatile int depth = 16, height = 18, width = 21;

__attribute__((noinline)) static void step(float *restrict old, const float *restrict now, int nz, int ny, int nx) {
    int plane = ny * nx;
    for (int z = 1; z < nz - 1; z++)
        for (int y = 1; y < ny - 1; y++)
            for (int x = 1; x < nx - 1; x++) {
                int c = z * plane + y * nx + x;
                float around = now[c - 1] + now[c + 1] + now[c - nx] + now[c + nx] + now[c - plane] + now[c + plane];
                old[c] = 2 * now[c] - old[c] + 0.1f * (around - 6 * now[c]);
            }
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 1700;
    double sum = 0;
    for (int i = 0; i < 16 * 18 * 21; i++) field[0][i] = field[1][i] = (next() % 1000) * 0.001f;
    for (int r = 0; r < repeats; r++) {
        step(field[r & 1], field[~r & 1], depth, height, width);
    }
    for (int i = 0; i < 16 * 18 * 21; i++) sum += field[0][i] * field[1][i];
    printf("%.17g\n", sum);
    return 0;
}
