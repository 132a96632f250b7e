// Relaxation of a spring network stored as an edge list.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 4015;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static struct { uint16_t a, b; float stiffness; } springs[3000];
static float px[1000], py[1000], fx[1000], fy[1000];
static volatile int edges = 3000, nodes = 1000;

__attribute__((noinline)) static float forces(int n) {
    float energy = 0;
    for (int e = 0; e < n; e++) {
        int a = springs[e].a, b = springs[e].b;
        float dx = px[b] - px[a], dy = py[b] - py[a], k = springs[e].stiffness;
        fx[a] += k * dx, fy[a] += k * dy;
        fx[b] -= k * dx, fy[b] -= k * dy;
        energy += k * (dx * dx + dy * dy);
    }
    return energy;
}

__attribute__((noinline)) static void move(int n) {
    for (int i = 0; i < n; i++) {
        px[i] += 0.02f * (fx[i] + (float)(i % 37) - px[i]);
        py[i] += 0.02f * (fy[i] + (float)(i / 37) - py[i]);
        fx[i] = fy[i] = 0;
    }
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 660;
    double sum = 0;
    for (int e = 0; e < 3000; e++) {
        springs[e].a = next() % 1000;
        springs[e].b = next() % 1000;
        springs[e].stiffness = 0.1f + (next() % 90) * 0.01f;
    }
    for (int r = 0; r < repeats; r++) {
        sum += forces(edges);
        move(nodes);
    }
    printf("%.17g\n", sum);
    return 0;
}
