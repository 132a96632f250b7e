// Softened gravity between particles, whose positions are then turned by a 4 by 4 matrix.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 9314;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static float pos[600][4], turn[4][4] = {{.8f, -.6f, 0, 0}, {.6f, .8f, 0, 0}, {0, 0, .6f, .8f}, {0, 0, -.8f, .6f}};
static volatile int count = 600;

__attribute__((noinline)) static float pull(const float *p, int n) {
    float fx = 0, fy = 0, fz = 0;
    for (int j = 0; j < n; j++) {
        float dx = pos[j][0] - p[0], dy = pos[j][1] - p[1], dz = pos[j][2] - p[2];
        float d2 = dx * dx + dy * dy + dz * dz + 0.05f, w = 1 / (d2 * sqrtf(d2));
        fx += w * dx;
        fy += w * dy;
        fz += w * dz;
    }
    return fx * fx + fy * fy + fz * fz;
}

__attribute__((noinline)) static void transform(float (*m)[4], int n) {
    for (int i = 0; i < n; i++) {
        float x = pos[i][0], y = pos[i][1], z = pos[i][2], w = pos[i][3];
        for (int k = 0; k < 4; k++) pos[i][k] = m[k][0] * x + m[k][1] * y + m[k][2] * z + m[k][3] * w;
    }
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 1500;
    double sum = 0;
    for (int i = 0; i < 2400; i++) pos[i / 4][i % 4] = (next() % 1000) * 0.004f - 2;
    for (int r = 0; r < repeats; r++) {
        turn[0][1] = -turn[0][1], turn[1][0] = -turn[1][0];
        transform(turn, count);
        sum += pull(pos[r % 600], count);
    }
    printf("%.17g\n", sum);
    return 0;
}
