// Heat flow in a plate: a five-point explicit step, then a red-black relaxation sweep.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 7118;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static double grid[62][70], scratch[62][70];
static volatile int height = 62, width = 70;

__attribute__((noinline)) static void diffuse(double (*out)[70], double (*in)[70], int h, int w) {
    for (int i = 1; i < h - 1; i++)
        for (int j = 1; j < w - 1; j++)
            out[i][j] = 0.6 * in[i][j] + 0.1 * (in[i - 1][j] + in[i + 1][j] + in[i][j - 1] + in[i][j + 1]);
}

__attribute__((noinline)) static void relax(double (*g)[70], int h, int w, int colour) {
    for (int i = 1; i < h - 1; i++)
        for (int j = 1 + (i + colour) % 2; j < w - 1; j += 2)
            g[i][j] = 0.25 * (g[i - 1][j] + g[i + 1][j] + g[i][j - 1] + g[i][j + 1]);
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 640;
    double sum = 0;
    for (int i = 0; i < 62 * 70; i++) grid[i / 70][i % 70] = scratch[i / 70][i % 70] = 1 + next() % 100;
    for (int r = 0; r < repeats; r++) {
        diffuse(scratch, grid, height, width);
        relax(scratch, height, width, 0);
        diffuse(grid, scratch, height, width);
        relax(grid, height, width, 1);
    }
    for (int i = 0; i < 62 * 70; i++) sum += grid[i / 70][i % 70];
    printf("%.17g\n", sum);
    return 0;
}
