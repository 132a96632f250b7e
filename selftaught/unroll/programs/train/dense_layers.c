// Forward pass of a two-layer perceptron with a leaky rectifier, in single precision.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 1643;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static float w1[24 * 200], w2[200 * 24], x[24], hidden[200];
static volatile int inputs = 24, units = 200;

__attribute__((noinline)) static void expand(float *restrict out, const float *in, int n, int m) {
    for (int j = 0; j < m; j++) out[j] = 0.1f;
    for (int i = 0; i < n; i++)
        for (int j = 0; j < m; j++) out[j] += in[i] * w1[i * m + j];
}

__attribute__((noinline)) static void project(float *restrict out, const float *in, int n, int m) {
    for (int i = 0; i < n; i++) {
        float a = in[i] > 0 ? in[i] : 0.125f * in[i];
        for (int j = 0; j < m; j++) out[j] += a * w2[i * m + j];
    }
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 4500;
    double sum = 0;
    for (int i = 0; i < 24 * 200; i++) {
        w1[i] = (next() % 200) * 0.001f - 0.1f;
        w2[i] = (next() % 200) * 0.001f - 0.1f;
    }
    for (int r = 0; r < repeats; r++) {
        expand(hidden, x, inputs, units);
        for (int i = 0; i < 24; i++) x[i] = (r + i) % 7 * 0.25f;
        project(x, hidden, units, inputs);
        sum += x[r % 24];
    }
    printf("%.17g\n", sum);
    return 0;
}
