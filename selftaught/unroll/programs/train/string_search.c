// Occurrences of short patterns in a text, by a skip table and by a bit-parallel matcher.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 8413;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t text[6000];
static volatile int length = 6000;

__attribute__((noinline)) static int skip_search(const uint8_t *pattern, int m, int n) {
    uint8_t skip[16];
    int found = 0;
    for (int c = 0; c < 16; c++) skip[c] = (uint8_t)m;
    for (int i = 0; i < m - 1; i++) skip[pattern[i] & 15] = (uint8_t)(m - 1 - i);
    for (int at = 0; at + m <= n; at += skip[text[at + m - 1] & 15]) {
        int k = m - 1;
        while (k >= 0 && text[at + k] == pattern[k]) k--;
        found += k < 0;
    }
    return found;
}

__attribute__((noinline)) static int bit_search(const uint8_t *pattern, int m, int n) {
    uint32_t mask[16] = {0}, live = 0;
    int found = 0;
    for (int i = 0; i < m; i++) mask[pattern[i] & 15] |= 1u << i;
    for (int i = 0; i < n; i++) {
        live = (live << 1 | 1) & mask[text[i] & 15];
        found += live >> (m - 1) & 1;
    }
    return found;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 440;
    uint64_t sum = 0;
    for (int i = 0; i < 6000; i++) text[i] = 'a' + next() % 6;
    for (int r = 0; r < repeats; r++) {
        const uint8_t *pattern = text + next() % 5900;
        sum = sum * 31 + skip_search(pattern, 4 + r % 14, length) + bit_search(pattern, 3 + r % 5, length);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
