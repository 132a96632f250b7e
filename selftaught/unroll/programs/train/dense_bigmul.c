// Schoolbook product of multi-word integers, reduced by short division.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 6996;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint32_t a[20], b[20], product[40];
static volatile int limbs = 19;

__attribute__((noinline)) static void multiply(uint32_t *out, const uint32_t *x, const uint32_t *y, int n) {
    for (int i = 0; i < n; i++) out[i] = 0;
    for (int i = 0; i < n; i++) {
        uint64_t carry = 0;
        for (int j = 0; j < n; j++) {
            carry += (uint64_t)x[i] * y[j] + out[i + j];
            out[i + j] = (uint32_t)carry;
            carry >>= 32;
        }
        out[i + n] = (uint32_t)carry;
    }
}

__attribute__((noinline)) static uint32_t divide(uint32_t *x, int n) {
    uint64_t rest = 0;
    do {
        rest = rest << 32 | x[--n];
        x[n] = (uint32_t)(rest / 1000000000);
        rest %= 1000000000;
    } while (n > 0);
    return (uint32_t)rest;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 13000;
    uint64_t sum = 0;
    for (int i = 0; i < 20; i++) a[i] = next(), b[i] = next();
    for (int r = 0; r < repeats; r++) {
        multiply(product, a, b, limbs);
        sum = sum * 31 + divide(product, 2 * limbs);
        a[r % 19] ^= product[7];
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
