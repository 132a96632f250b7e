// Cholesky factorisation of a small covariance matrix, then a forward substitution.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 8666;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static double cov[28][28], low[28][28], y[28];
static volatile int order = 28;

__attribute__((noinline)) static void factor(int n) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j <= i; j++) {
            double s = cov[i][j];
            for (int k = 0; k < j; k++) s -= low[i][k] * low[j][k];
            low[i][j] = i == j ? sqrt(s) : s / low[j][j];
        }
}

__attribute__((noinline)) static double whiten(int n, int shift) {
    double norm = 0;
    for (int i = 0; i < n; i++) y[i] = i - shift;
    for (int j = 0; j < n; j++) {
        double v = y[j] / low[j][j];
        for (int i = j + 1; i < n; i++) y[i] -= v * low[i][j];
        norm += v * v;
    }
    return norm;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 980;
    double sum = 0;
    for (int i = 0; i < 28; i++)
        for (int j = 0; j <= i; j++) cov[i][j] = i == j ? 30 : (next() % 100) * 0.01;
    for (int r = 0; r < repeats; r++) {
        cov[r % 28][r % 28] += 0.01;
        factor(order);
        for (int s = 0; s < 8; s++) sum += whiten(order, s);
    }
    printf("%.17g\n", sum);
    return 0;
}
