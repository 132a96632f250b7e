// Price of an American put on a binomial tree, and the time-warping distance of two price paths.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 5578;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static double worth[129], spot[129];
static float path[2][48];
static volatile int levels = 128, days = 48;

__attribute__((noinline)) static double put(int n, double strike) {
    for (int i = 0; i <= n; i++) spot[i] = i ? spot[i - 1] * 1.0201 : 28, worth[i] = fmax(strike - spot[i], 0);
    while (n-- > 0)
        for (int i = 0; i <= n; i++) {
            double hold = 0.4995 * (worth[i] + worth[i + 1]), now = strike - (spot[i] *= 1.01);
            worth[i] = hold > now ? hold : now;
        }
    return worth[0];
}

__attribute__((noinline)) static float warp(const float *a, const float *b, int n) {
    float row[49] = {0};
    for (int j = 1; j <= n; j++) row[j] = 1e9f;
    for (int i = 0; i < n; i++) {
        float corner = row[0];
        row[0] = 1e9f;
        for (int j = 1; j <= n; j++) {
            float least = corner < row[j] ? corner : row[j];
            corner = row[j];
            row[j] = fabsf(a[i] - b[j - 1]) + (least < row[j - 1] ? least : row[j - 1]);
        }
    }
    return row[n];
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 710;
    double sum = 0;
    for (int i = 0; i < 96; i++) path[i / 48][i % 48] = 90 + next() % 20;
    for (int r = 0; r < repeats; r++) {
        path[r & 1][r / 2 % 48] = 90 + next() % 20;
        sum += put(levels, 90 + r % 20) + warp(path[0], path[1], days);
    }
    printf("%.17g\n", sum);
    return 0;
}
