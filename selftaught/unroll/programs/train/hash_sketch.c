// MinHash signatures and a Bloom filter over a stream of identifiers.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 7391;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint32_t salt[96], signature[96];
static uint8_t filter[2048];
static volatile int hashes = 96, probes = 7;

__attribute__((noinline)) static void observe(uint32_t id, int n) {
    for (int k = 0; k < n; k++) {
        uint32_t h = (id ^ salt[k]) * 0x2c1b3c6d;
        h ^= h >> 13;
        if (h < signature[k]) signature[k] = h;
    }
}

__attribute__((noinline)) static int test_and_set(uint32_t id, int n) {
    uint32_t h = id * 0x297a2d39, step = h >> 17 | 1;
    int seen = 1;
    for (int k = 0; k < n; k++, h += step) {
        seen &= filter[h >> 3 & 2047] >> (h & 7);
        filter[h >> 3 & 2047] |= 1 << (h & 7);
    }
    return seen;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 130;
    uint64_t sum = 0;
    for (int k = 0; k < 96; k++) salt[k] = next() * 251;
    for (int r = 0; r < repeats; r++) {
        for (int k = 0; k < 96; k++) signature[k] = UINT32_MAX;
        for (int i = 0; i < 2048; i++) filter[i] = 0;
        for (int i = 0; i < 500; i++) {
            uint32_t id = next() % 4000;
            if (!test_and_set(id, probes)) observe(id, hashes);
        }
        for (int k = 0; k < 96; k++) sum = sum * 31 + signature[k];
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
