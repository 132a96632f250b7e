// Cheapest order for merging adjacent piles, and the longest rising subsequence of their sizes.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 4924;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static int64_t cost[40][40], prefix[41];
static int pile[160], rising[160];
static volatile int piles = 40, values = 160;

__attribute__((noinline)) static int64_t merge_cost(int n) {
    for (int i = 0; i < n; i++) prefix[i + 1] = prefix[i] + pile[i];
    for (int span = 1; span < n; span++)
        for (int i = 0, j = span; j < n; i++, j++) {
            int64_t least = INT64_MAX;
            for (int k = i; k < j; k++)
                if (cost[i][k] + cost[k + 1][j] < least) least = cost[i][k] + cost[k + 1][j];
            cost[i][j] = least + prefix[j + 1] - prefix[i];
        }
    return cost[0][n - 1];
}

__attribute__((noinline)) static int longest_rise(int n) {
    int longest = 0;
    for (int i = 0; i < n; i++) {
        int before = 0;
        for (int j = 0; j < i; j++)
            if (pile[j] < pile[i] && rising[j] > before) before = rising[j];
        rising[i] = before + 1;
        if (rising[i] > longest) longest = rising[i];
    }
    return longest;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 340;
    uint64_t sum = 0;
    for (int i = 0; i < 160; i++) pile[i] = next() % 1000;
    for (int r = 0; r < repeats; r++) {
        pile[r * 7L % 160] = next() % 1000;
        sum = sum * 31 + merge_cost(piles) + longest_rise(values);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
