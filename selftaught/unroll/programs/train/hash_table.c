// Insertions and look-ups of short keys in an open-addressing table with linear probing.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 6909;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t keys[4200];
static uint32_t slots[1024];

__attribute__((noinline)) static uint32_t hash(const uint8_t *p, int n) {
    uint32_t h = 0x3c6ef372;
    while (n-- > 0) h = (h ^ *p++) * 0x01000193;
    return (h ^ h >> 15) | 1u << 31;
}

__attribute__((noinline)) static unsigned probe(uint32_t h) {
    unsigned at = h % 1024;
    while (slots[at] != 0 && slots[at] != h) at = (at + 1) % 1024;
    return at;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 110;
    uint64_t sum = 0;
    for (int i = 0; i < 4200; i++) keys[i] = 'a' + next() % 26;
    for (int r = 0; r < repeats; r++) {
        for (int i = 0; i < 1024; i++) slots[i] = 0;
        for (int i = 0; i < 1400; i++) {
            int k = next() % 4096;
            uint32_t h = hash(keys + k, 4 + k % 24);
            unsigned at = probe(h);
            if (i < 900) slots[at] = h;
            sum = sum * 31 + at;
        }
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
