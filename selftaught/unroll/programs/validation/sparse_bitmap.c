// Set bits of a sparse bitmap turned into indices, which drive a gather and walks along linked lists.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 8479;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint64_t bitmap[64];
static int64_t amount[4096];
static uint16_t picked[4096], successor[4096];

__attribute__((noinline)) static int unpack(void) {
    int n = 0;
    for (int w = 0; w < 64; w++)
        for (uint64_t bits = bitmap[w]; bits; bits &= bits - 1) picked[n++] = w * 64 + __builtin_ctzll(bits);
    return n;
}

__attribute__((noinline)) static int64_t gather(int n) {
    int64_t total = 0;
    for (int i = 0; i < n; i++) total += amount[picked[i]];
    return total;
}

__attribute__((noinline)) static int64_t walk(int node, int steps) {
    int64_t best = 0;
    while (steps-- > 0 && node != 0) {
        if (amount[node] > best) best = amount[node];
        node = successor[node];
    }
    return best;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 4200;
    uint64_t sum = 0;
    for (int i = 0; i < 4096; i++) {
        amount[i] = next();
        successor[i] = next() % 4096;
        bitmap[i / 64] |= (uint64_t)(next() % 5 == 0) << i % 64;
    }
    for (int r = 0; r < repeats; r++) {
        bitmap[r % 64] = bitmap[r % 64] << 1 | bitmap[r % 64] >> 63;
        int n = unpack();
        sum = sum * 31 + gather(n);
        for (int i = 0; i < n; i += 80) sum += walk(picked[i], 10 + i % 19);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
