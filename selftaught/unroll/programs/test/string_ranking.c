// Insertion sort of suffixes that share long prefixes, and move-to-front coding of a text.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 1679;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t text[1100], recent[24];
static int order[40];

__attribute__((noinline)) static void sort_suffixes(int base, int n) {
    for (int i = 0; i < n; i++) {
        int j = i;
        for (; j > 0; j--) {
            const uint8_t *a = text + order[j - 1], *b = text + base + 6 * i;
            while (*a && *a == *b) a++, b++;
            if (*a <= *b) break;
            order[j] = order[j - 1];
        }
        order[j] = base + 6 * i;
    }
}

__attribute__((noinline)) static uint32_t move_to_front(const uint8_t *s, int n) {
    uint32_t total = 0;
    for (int i = 0; i < n; i++) {
        uint8_t held = recent[0], rank = 0;
        while (held != s[i]) {
            uint8_t other = recent[++rank];
            recent[rank] = held;
            held = other;
        }
        recent[0] = held;
        total += rank;
    }
    return total;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 1000;
    uint64_t sum = 0;
    for (int i = 0; i < 24; i++) recent[i] = 'a' + i;
    for (int i = 0; i < 1099; i++) text[i] = 'a' + (next() % 16 ? i % 6 * 4u : next() % 24);
    for (int r = 0; r < repeats; r++) {
        sort_suffixes(next() % 800, 30 + r % 10);
        sum = sum * 31 + order[r % 30] + move_to_front(text + r % 600, 400 + r % 9);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
