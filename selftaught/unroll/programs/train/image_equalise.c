// Histogram equalisation of a grey image, then error-diffusion dithering to one bit.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 5104;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t grey[96 * 64], level[96 * 64], curve[256];
static volatile int width = 96, height = 64;

__attribute__((noinline)) static void equalise(int n) {
    int counts[256] = {0}, below = 0;
    for (int i = 0; i < n; i++) counts[grey[i]]++;
    for (int v = 0; v < 256; v++) curve[v] = (uint8_t)((below += counts[v]) * 255 / n);
    for (int i = 0; i < n; i++) level[i] = curve[grey[i]];
}

__attribute__((noinline)) static uint32_t dither(int w, int h) {
    int16_t carried[98] = {0};
    uint32_t pattern = 0;
    for (int y = 0; y < h; y++) {
        int error = 0;
        for (int x = 0; x < w; x++) {
            int v = level[y * w + x] + error + carried[x + 1], white = v > 127;
            error = (v - 255 * white) / 2;
            carried[x] += error / 2;
            carried[x + 1] = (int16_t)(error / 2);
            pattern = pattern * 3 + white;
        }
        carried[0] = 0;
    }
    return pattern;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 580;
    uint64_t sum = 0;
    for (int i = 0; i < 96 * 64; i++) grey[i] = i % 96 + next() % 64;
    for (int r = 0; r < repeats; r++) {
        grey[next() % (96 * 64)] = r & 255;
        equalise(width * height);
        sum = sum * 31 + dither(width, height / 4);
    }
    for (int i = 0; i < 96 * 64; i++) sum = sum * 31 + level[i];
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
