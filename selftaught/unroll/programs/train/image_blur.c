// Sliding box blur down the columns of a 16-bit image, then edge strength along its rows.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 8629;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint16_t image[60][120], blurred[60][120];
static volatile int width = 120, height = 60;

__attribute__((noinline)) static void blur_columns(int w, int h) {
    for (int x = 0; x < w; x++) {
        uint32_t window = image[0][x] + image[1][x] + image[2][x] + image[3][x];
        for (int y = 2; y < h - 2; y++) {
            window += image[y + 2][x];
            blurred[y][x] = (uint16_t)(window / 5);
            window -= image[y - 2][x];
        }
    }
}

__attribute__((noinline)) static uint32_t edges(int w, int h, int threshold) {
    uint32_t total = 0;
    for (int y = 3; y < h - 3; y++) {
        const uint16_t *up = blurred[y - 1], *mid = blurred[y], *down = blurred[y + 1];
        for (int x = 1; x < w - 1; x++) {
            int gx = up[x + 1] - up[x - 1] + 2 * (mid[x + 1] - mid[x - 1]) + down[x + 1] - down[x - 1];
            int gy = down[x - 1] - up[x - 1] + 2 * (down[x] - up[x]) + down[x + 1] - up[x + 1];
            if (abs(gx) + abs(gy) > threshold) total += abs(gx) + abs(gy);
        }
    }
    return total;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 310;
    uint64_t sum = 0;
    for (int i = 0; i < 7200; i++) image[i / 120][i % 120] = next() % 4096;
    for (int r = 0; r < repeats; r++) {
        image[r % 60][r % 119] = next() % 4096;
        blur_columns(width, height);
        sum = sum * 31 + edges(width, height, 1000 + r % 2000);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
