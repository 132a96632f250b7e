// Integers formatted as comma-separated decimals and parsed back.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 8574;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint32_t numbers[400];
static char line[400 * 11 + 1];

__attribute__((noinline)) static char *format(char *out, uint32_t v) {
    char digits[10];
    int n = 0;
    do digits[n++] = (char)('0' + v % 10);
    while (v /= 10);
    while (n > 0) *out++ = digits[--n];
    *out++ = ',';
    return out;
}

__attribute__((noinline)) static uint64_t parse(const char *s) {
    uint64_t total = 0;
    while (*s) {
        uint32_t v = 0;
        for (; *s >= '0' && *s <= '9'; s++) v = v * 10 + (uint32_t)(*s - '0');
        total += v;
        s++;
    }
    return total;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 500;
    uint64_t sum = 0;
    for (int i = 0; i < 400; i++) numbers[i] = next() * 199 >> i % 20;
    for (int r = 0; r < repeats; r++) {
        char *end = line;
        numbers[r % 400] = next();
        for (int i = 0; i < 400; i++) end = format(end, numbers[i]);
        *end = 0;
        sum = sum * 31 + parse(line);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
