// JSON escaping of a text, with counts of its words and UTF-8 code points.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 1908;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t text[3001], escaped[6001];

__attribute__((noinline)) static size_t escape(uint8_t *out, const uint8_t *s) {
    size_t n = 0;
    for (; *s; s++) {
        if (*s == '"' || *s == '\\') out[n++] = '\\', out[n++] = *s;
        else if (*s == '\n') out[n++] = '\\', out[n++] = 'n';
        else out[n++] = *s;
    }
    return n;
}

__attribute__((noinline)) static unsigned count_words(const uint8_t *s, size_t n) {
    unsigned words = 0, inside = 0;
    for (size_t i = 0; i < n; i++) {
        unsigned letter = s[i] > ' ';
        words += letter && !inside;
        inside = letter;
    }
    return words;
}

__attribute__((noinline)) static size_t code_points(const uint8_t *s, size_t n) {
    size_t count = 0;
    while (n--) count += (*s++ & 0xc0) != 0x80;
    return count;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 780;
    uint64_t sum = 0;
    for (int i = 0; i < 3000; i++) text[i] = next() % 5 ? 'a' + next() % 26 : (uint8_t)"     \n\"\\"[next() % 8];
    for (int i = 0; i < 2990; i += 2 + next() % 60) text[i] = 0xc3, text[i + 1] = 0xa9;
    for (int r = 0; r < repeats; r++) {
        size_t n = escape(escaped, text + next() % 500);
        sum = sum * 31 + n + count_words(escaped, n) * 7 + code_points(escaped, n);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
