// A 16-bit FIR filter of run-time length, followed by a biquad section.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 4304;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static int16_t samples[1100], taps[32];
static float filtered[1024];
static volatile int tap_count = 13, block = 1024;

__attribute__((noinline)) static void fir(int n, int m) {
    for (int i = 0; i < n; i++) {
        int32_t s = 0;
        for (int k = 0; k < m; k++) s += samples[i + k] * taps[k];
        filtered[i] = (float)s / 32768;
    }
}

__attribute__((noinline)) static float biquad(const float *in, int n) {
    float z1 = 0, z2 = 0, power = 0;
    for (int i = 0; i < n; i++) {
        float out = 0.2f * in[i] + z1;
        z1 = 0.4f * in[i] + 0.37f * out + z2;
        z2 = 0.2f * in[i] - 0.19f * out;
        power += out * out;
    }
    return power;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 620;
    double sum = 0;
    for (int i = 0; i < 1100; i++) samples[i] = (int16_t)((int)(next() % 20000) - 10000);
    for (int k = 0; k < 32; k++) taps[k] = next() % 2000;
    for (int r = 0; r < repeats; r++) {
        samples[r % 1100] = next() % 10000;
        fir(block, tap_count);
        sum += biquad(filtered, block);
    }
    printf("%.17g\n", sum);
    return 0;
}
