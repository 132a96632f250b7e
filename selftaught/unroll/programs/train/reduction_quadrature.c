// Midpoint integrals of polynomials by Horner's rule, and the area of a polygon.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 8769;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static double coefficient[16], vx[701], vy[701];
static volatile int corners = 700;

__attribute__((noinline)) static double integrate(int degree, int steps) {
    double total = 0, h = 1.0 / steps;
    for (int i = 0; i < steps; i++) {
        double x = (i + 0.5) * h, p = coefficient[degree];
        int k = degree;
        do p = p * x + coefficient[--k];
        while (k > 0);
        total += p;
    }
    return total * h;
}

__attribute__((noinline)) static double area(int n) {
    double twice = 0;
    for (int i = 0, j = n - 1; i < n; j = i++) twice += vx[j] * vy[i] - vx[i] * vy[j];
    return twice / 2;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 3800;
    double sum = 0;
    for (int k = 0; k < 16; k++) coefficient[k] = (next() % 200) * 0.01 - 1;
    for (int i = 0; i < 701; i++) vx[i] = (next() % 100) * 0.01, vy[i] = (next() % 100) * 0.01;
    for (int r = 0; r < repeats; r++) {
        vx[r % 700] += 0.001;
        sum += integrate(4 + r % 11, 150 + r % 7) + area(corners);
    }
    printf("%.17g\n", sum);
    return 0;
}
