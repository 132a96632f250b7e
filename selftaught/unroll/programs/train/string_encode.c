// Base64 and hexadecimal encoding of a buffer, and a case fold of the result.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 9016;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
static uint8_t raw[1536];
static char text[3072];

__attribute__((noinline)) static int base64(char *out, const uint8_t *in, int n) {
    int used = 0;
    for (int i = 0; i + 2 < n; i += 3) {
        uint32_t v = (uint32_t)in[i] << 16 | in[i + 1] << 8 | in[i + 2];
        for (int shift = 18; shift >= 0; shift -= 6) out[used++] = alphabet[v >> shift & 63];
    }
    return used;
}

__attribute__((noinline)) static void hex(char *out, const uint8_t *in, int n) {
    while (n--) {
        *out++ = "0123456789ABCDEF"[*in >> 4];
        *out++ = "0123456789ABCDEF"[*in++ & 15];
    }
}

__attribute__((noinline)) static uint32_t fold(const char *s, int n) {
    uint32_t total = 0;
    for (int i = 0; i < n; i++) total += (uint8_t)(s[i] >= 'A' && s[i] <= 'Z' ? s[i] + 32 : s[i]);
    return total;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 2200;
    uint64_t sum = 0;
    for (int i = 0; i < 1536; i++) raw[i] = next() & 255;
    for (int r = 0; r < repeats; r++) {
        int n = 600 + next() % 900;
        sum = sum * 31 + fold(text, base64(text, raw + r % 32, n));
        hex(text, raw, n);
        sum += fold(text, 2 * n);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
