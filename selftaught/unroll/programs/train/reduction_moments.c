// Compensated mean, central moments and range of a series of measurements.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 3134;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static double series[2000];
static volatile int count = 2000;

__attribute__((noinline)) static double mean(const double *x, int n) {
    double total = 0, lost = 0;
    for (int i = 0; i < n; i++) {
        double term = x[i] - lost, grown = total + term;
        lost = (grown - total) - term;
        total = grown;
    }
    return total / n;
}

__attribute__((noinline)) static double shape(const double *x, int n, double centre) {
    double m2 = 0, m3 = 0, m4 = 0, low = x[0], high = x[0];
    for (int i = 0; i < n; i++) {
        double d = x[i] - centre, d2 = d * d;
        m2 += d2, m3 += d2 * d, m4 += d2 * d2;
        if (x[i] < low) low = x[i];
        if (x[i] > high) high = x[i];
    }
    return m3 / m2 + m4 * n / (m2 * m2) + high - low;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 610;
    double sum = 0;
    for (int i = 0; i < 2000; i++) series[i] = (next() % 10000) * 0.01;
    for (int r = 0; r < repeats; r++) {
        series[r % 2000] += 1.5;
        sum += shape(series, count, mean(series, count));
    }
    printf("%.17g\n", sum);
    return 0;
}
