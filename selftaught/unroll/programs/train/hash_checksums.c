// Three checksums of network packets: a table-driven CRC, a bitwise CRC and a pair of running sums.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 5543;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint8_t data[4096];
static uint32_t table[256];

__attribute__((noinline)) static uint32_t crc32(const uint8_t *p, size_t n) {
    uint32_t c = ~0u;
    for (size_t i = 0; i < n; i++) c = c >> 8 ^ table[(c ^ p[i]) & 255];
    return ~c;
}

__attribute__((noinline)) static uint32_t crc_bits(uint32_t c, int bits) {
    do c = c & 1 ? c >> 1 ^ 0x82f63b78 : c >> 1;
    while (--bits);
    return c;
}

__attribute__((noinline)) static uint32_t running_sums(const uint8_t *p, size_t n) {
    uint32_t a = 1, b = 0;
    for (const uint8_t *end = p + n; p < end; p++) a += *p, b += a;
    return b % 65521 << 16 | a % 65521;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 5700;
    uint64_t sum = 0;
    for (uint32_t i = 0; i < 256; i++) table[i] = crc_bits(i, 8);
    for (int i = 0; i < 4096; i++) data[i] = next() & 255;
    for (int r = 0; r < repeats; r++) {
        const uint8_t *packet = data + next() % 2048;
        size_t n = 200 + next() % 1300;
        sum = sum * 31 + crc32(packet, n / 4) + running_sums(packet, n);
        for (int i = 0; i < 12; i++) sum += crc_bits(packet[i], 11 + r % 19);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
