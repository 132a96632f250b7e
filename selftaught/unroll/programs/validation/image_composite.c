// Alpha blending of an RGBA sprite over an RGB frame, and the total luma of the result.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 7076;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t sprite[3000 * 4], frame[3000 * 3];
static volatile int pixels = 2900;

__attribute__((noinline)) static void blend(uint8_t *dst, const uint8_t *src, int n) {
    for (int i = 0; i < n; i++, dst += 3, src += 4) {
        unsigned alpha = src[3];
        if (alpha == 0) continue;
        for (int c = 0; c < 3; c++) dst[c] = (uint8_t)((src[c] * alpha + dst[c] * (255 - alpha) + 127) / 255);
    }
}

__attribute__((noinline)) static uint32_t luma(const uint8_t *rgb, int n) {
    uint32_t total = 0;
    for (int i = 0; i < n; i++) total += (54 * rgb[3 * i] + 183 * rgb[3 * i + 1] + 19 * rgb[3 * i + 2]) >> 8;
    return total;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 400;
    uint64_t sum = 0;
    for (int i = 0; i < 12000; i++) sprite[i] = i % 400 < 100 ? 0 : next() & 255;
    for (int r = 0; r < repeats; r++) {
        blend(frame, sprite + 4 * (r % 100), pixels);
        sum = sum * 31 + luma(frame, pixels);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
