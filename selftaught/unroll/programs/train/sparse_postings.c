// Intersection of sorted posting lists, decoded from gaps, with scores scattered to documents.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 2031;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t gaps[16][700];
static uint32_t left[700], right[700], score[6000];

__attribute__((noinline)) static void decode(uint32_t *out, const uint8_t *in, int n) {
    uint32_t doc = 0;
    for (int i = 0; i < n; i++) out[i] = doc += in[i];
}

__attribute__((noinline)) static uint32_t intersect(const uint32_t *a, int na, const uint32_t *b, int nb) {
    uint32_t total = 0;
    int i = 0, j = 0;
    while (i < na && j < nb) {
        if (a[i] < b[j]) i++;
        else if (a[i] > b[j]) j++;
        else total += score[a[i++]], j++;
    }
    return total;
}

__attribute__((noinline)) static void credit(const uint32_t *docs, int n, uint32_t weight) {
    for (int i = 0; i < n; i++) score[docs[i]] += weight;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 1300;
    uint64_t sum = 0;
    for (int i = 0; i < 16 * 700; i++) gaps[i / 700][i % 700] = 1 + next() % 8;
    for (int r = 0; r < repeats; r++) {
        int na = 400 + next() % 300, nb = 400 + next() % 300;
        decode(left, gaps[r % 16], na);
        decode(right, gaps[next() % 16], nb);
        credit(left, na, 3);
        credit(right, nb, 5);
        sum = sum * 31 + intersect(left, na, right, nb);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
