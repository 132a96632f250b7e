// Content-defined chunking by a rolling hash, with a modular fingerprint of each chunk.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 5073;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t data[16384];
static uint64_t gear[256];

__attribute__((noinline)) static int boundary(const uint8_t *p, int limit) {
    uint64_t h = 0;
    for (int i = 0; i < limit; i++) {
        h = (h << 1) + gear[p[i]];
        if ((h & 0xff0000) == 0) return i + 1;
    }
    return limit;
}

__attribute__((noinline)) static uint32_t fingerprint(const uint8_t *p, int n) {
    uint64_t h = 0;
    for (int i = 0; i + 3 < n; i += 4) h = (h * 48271 + (p[i] | p[i + 1] << 8) + p[i + 2] * p[i + 3]) % 2147483629;
    return (uint32_t)h;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 170;
    uint64_t sum = 0;
    for (int i = 0; i < 256; i++) gear[i] = (uint64_t)next() * 0x9e3779b97f4a7c15;
    for (int i = 0; i < 16384; i++) data[i] = next() & 255;
    for (int r = 0; r < repeats; r++) {
        data[next() % 16384] ^= 0x55;
        for (int at = 0, n; at < 16384; at += n) {
            n = boundary(data + at, 16384 - at);
            sum = sum * 31 + fingerprint(data + at, n);
        }
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
