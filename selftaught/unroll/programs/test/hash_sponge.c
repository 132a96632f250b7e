// A toy add-rotate-xor sponge that absorbs blocks of 64-bit words, with a lane-wise whitening pass.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 4487;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint64_t message[512];
static volatile int rounds = 10, words = 512;

static uint64_t rotate(uint64_t x, int k) { return x << k | x >> (64 - k); }

__attribute__((noinline)) static uint64_t absorb(const uint64_t *in, int n, int depth) {
    uint64_t a = 1, b = 2, c = 3, d = 4;
    for (int i = 0; i < n; i += 4) {
        a ^= in[i], b ^= in[i + 1], c ^= in[i + 2], d ^= in[i + 3];
        for (int k = 0; k < depth; k++) {
            a += b + (uint64_t)k, c += d;
            b = rotate(b, 11) ^ c, d = rotate(d, 29) ^ a;
            a = rotate(a, 37), c = rotate(c, 19);
        }
    }
    return a ^ b ^ c ^ d;
}

__attribute__((noinline)) static void whiten(uint64_t *x, int n, uint64_t key) {
    for (int i = 0; i < n; i++) {
        uint64_t v = (x[i] + key) * 0x9e3779b97f4a7c15;
        v = (v ^ v >> 29) * 0xd1342543de82ef95;
        x[i] = v ^ v >> 32;
    }
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 2600;
    uint64_t sum = 0;
    for (int i = 0; i < 512; i++) message[i] = next();
    for (int r = 0; r < repeats; r++) {
        sum = sum * 31 + absorb(message, words, rounds);
        whiten(message, words, sum);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
