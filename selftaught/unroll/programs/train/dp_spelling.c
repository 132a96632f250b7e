// Edit distance and longest common run between a word and each entry of a dictionary.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 5922;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static char words[120][24];
static int lengths[120];

__attribute__((noinline)) static int distance(const char *a, int n, const char *b, int m) {
    int row[25];
    for (int j = 0; j <= m; j++) row[j] = j;
    for (int i = 0; i < n; i++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= m; j++) {
            int swap = diagonal + (a[i] != b[j - 1]), gap = 1 + (row[j] < row[j - 1] ? row[j] : row[j - 1]);
            diagonal = row[j];
            row[j] = swap < gap ? swap : gap;
        }
    }
    return row[m];
}

__attribute__((noinline)) static int common_run(const char *a, int n, const char *b, int m) {
    uint8_t run[25] = {0}, longest = 0;
    for (int i = 0; i < n; i++)
        for (int j = m; j > 0; j--) {
            run[j] = a[i] == b[j - 1] ? run[j - 1] + 1 : 0;
            if (run[j] > longest) longest = run[j];
        }
    return longest;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 6600;
    uint64_t sum = 0;
    for (int i = 0; i < 120 * 24; i++) words[i / 24][i % 24] = 'a' + next() % 9;
    for (int i = 0; i < 120; i++) lengths[i] = 4 + next() % 20;
    for (int r = 0; r < repeats; r++) {
        int a = next() % 120, b = r % 120;
        sum = sum * 31 + distance(words[a], lengths[a], words[b], lengths[b]);
        sum += common_run(words[a], lengths[a], words[b], lengths[b]);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
