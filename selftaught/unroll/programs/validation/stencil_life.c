// Conway's game of life on a byte grid, seeded along one edge by a one-dimensional automaton.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 2599;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t cells[2][50][100], line[402];
static volatile int width = 100, length = 400;

__attribute__((noinline)) static unsigned generation(uint8_t (*restrict out)[100], uint8_t (*restrict in)[100], int w) {
    unsigned alive = 0;
    for (int y = 1; y < 49; y++)
        for (int x = 1; x < w - 1; x++) {
            uint8_t n = in[y - 1][x - 1] + in[y - 1][x] + in[y - 1][x + 1] + in[y][x - 1] + in[y][x + 1]
                      + in[y + 1][x - 1] + in[y + 1][x] + in[y + 1][x + 1];
            alive += out[y][x] = (n | in[y][x]) == 3;
        }
    return alive;
}

__attribute__((noinline)) static void automaton(int n, unsigned rule) {
    unsigned window = line[n] << 1 | line[1];
    for (int i = 1; i <= n; i++) {
        window = (window << 1 | line[i + 1]) & 7;
        line[i] = rule >> window & 1;
    }
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 730;
    uint64_t sum = 0;
    for (int i = 0; i < 5000; i++) cells[0][i / 100][i % 100] = next() % 3 == 0;
    for (int i = 0; i < 402; i++) line[i] = next() & 1;
    for (int r = 0; r < repeats; r++) {
        for (int k = 0; k < 3; k++) automaton(length, k ? 30 : 90);
        for (int x = 0; x < 100; x++) cells[r & 1][0][x] = line[4 * x];
        sum = sum * 31 + generation(cells[~r & 1], cells[r & 1], width);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
