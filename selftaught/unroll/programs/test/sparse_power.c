// Power iteration on a compressed-row matrix with short rows of mixed lengths.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 8235;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static int start[601], column[9600];
static double value[9600], x[600], y[600];
static volatile int rows = 600;

__attribute__((noinline)) static void apply(int n) {
    for (int i = 0; i < n; i++) {
        double s = 0;
        for (int k = start[i]; k < start[i + 1]; k++) s += value[k] * x[column[k]];
        y[i] = s;
    }
}

__attribute__((noinline)) static double normalise(int n) {
    double total = 0;
    for (int i = 0; i < n; i++) total += y[i];
    for (int i = 0; i < n; i++) x[i] = y[i] / total;
    return total;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 1300;
    double sum = 0;
    for (int i = 0; i < 600; i++) {
        start[i + 1] = start[i] + 3 + (int)(next() % 13);
        for (int k = start[i]; k < start[i + 1]; k++) column[k] = next() % 600, value[k] = (next() % 99 + 1) * 0.01;
        x[i] = 1;
    }
    for (int r = 0; r < repeats; r++) {
        x[r % 600] += 0.01;
        apply(rows);
        sum += normalise(rows);
    }
    printf("%.17g\n", sum);
    return 0;
}
