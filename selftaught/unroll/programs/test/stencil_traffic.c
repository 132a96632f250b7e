// Traffic density on a ring road: limited upwind fluxes, then implicit smoothing by two sweeps.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 1992;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static double density[904], flux[904];
static volatile int cells = 900;

__attribute__((noinline)) static void fluxes(int n) {
    for (int i = 1; i <= n + 1; i++) {
        double back = density[i] - density[i - 1], ahead = density[i + 1] - density[i], slope = 0;
        if (back * ahead > 0) slope = fabs(back) < fabs(ahead) ? back : ahead;
        double edge = density[i] + 0.5 * slope;
        flux[i] = edge * (1 - edge);
    }
}

__attribute__((noinline)) static void advance(int n) {
    for (int i = 2; i <= n + 1; i++) density[i] -= 0.3 * (flux[i] - flux[i - 1]);
    density[0] = density[n], density[1] = density[n + 1], density[n + 2] = density[2];
}

__attribute__((noinline)) static void smooth(int n) {
    for (int i = 2; i <= n + 1; i++) density[i] = 0.98 * density[i] + 0.02 * density[i - 1];
    for (int i = n + 1; i >= 2; i--) density[i] = 0.98 * density[i] + 0.02 * density[i + 1];
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 2700;
    double sum = 0;
    for (int i = 0; i < 904; i++) density[i] = 0.05 + (next() % 400) * 0.001;
    for (int r = 0; r < repeats; r++) {
        density[next() % 900] = 0.45;
        fluxes(cells);
        advance(cells);
        if (r % 4 == 0) smooth(cells);
    }
    for (int i = 0; i < 904; i++) sum += density[i] * i;
    printf("%.17g\n", sum);
    return 0;
}
