// Best value of a 0/1 knapsack, and the number of ways to make change.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 8805;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static int32_t best[1501];
static uint32_t ways[1501];
static volatile int capacity = 1500;

__attribute__((noinline)) static void add_item(int limit, int weight, int value) {
    for (int c = limit; c >= weight; c--)
        if (best[c - weight] + value > best[c]) best[c] = best[c - weight] + value;
}

__attribute__((noinline)) static void add_coin(int limit, int coin) {
    for (int c = coin; c <= limit; c++) ways[c] += ways[c - coin];
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 110;
    uint64_t sum = 0;
    for (int r = 0; r < repeats; r++) {
        int limit = capacity;
        for (int c = 0; c <= limit; c++) best[c] = 0, ways[c] = c == 0;
        for (int i = 0; i < 30; i++) {
            int weight = 5 + next() % 150;
            add_item(limit, weight, 1 + next() % 500);
            add_coin(limit, weight);
        }
        sum = sum * 31 + best[limit] + ways[limit];
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
