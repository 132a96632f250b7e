// Queries over a table of orders: a filtered total, totals by region and the deepest drawdown.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 8428;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static struct order { int64_t cents; int32_t day; uint16_t units; uint8_t region, paid; } orders[1800];
static int64_t by_region[32];
static volatile int count = 1800;

__attribute__((noinline)) static int64_t revenue(int n, int from, int to) {
    int64_t total = 0;
    for (int i = 0; i < n; i++)
        if (orders[i].paid && orders[i].day >= from && orders[i].day < to) total += orders[i].cents * orders[i].units;
    return total;
}

__attribute__((noinline)) static void group(const struct order *o, const struct order *end) {
    for (; o != end; o++) by_region[o->region] += o->cents;
}

__attribute__((noinline)) static int64_t drawdown(int n) {
    int64_t balance = 0, peak = 0, worst = 0;
    for (int i = 0; i < n; i++) {
        balance += orders[i].cents;
        if (balance > peak) peak = balance;
        if (peak - balance > worst) worst = peak - balance;
    }
    return worst;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 1000;
    uint64_t sum = 0;
    for (int i = 0; i < 1800; i++) {
        uint32_t v = next();
        orders[i] = (struct order){(int64_t)(next() % 9000) - 4400, i / 5, v % 9, v / 9 % 32, v % 11 != 0};
    }
    for (int r = 0; r < repeats; r++) {
        orders[r % 1800].cents++;
        group(orders, orders + count);
        sum = sum * 31 + revenue(count, r % 200, r % 200 + 120) + drawdown(count) + by_region[r % 32];
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
