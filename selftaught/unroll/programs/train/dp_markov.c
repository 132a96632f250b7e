// Viterbi score and forward probability of a sequence under a hidden Markov model.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 8174;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static float move[12][12], emit[8][12], score[12], belief[12];
static volatile int states = 12;

__attribute__((noinline)) static void viterbi(int n, int symbol) {
    float fresh[12];
    for (int j = 0; j < n; j++) {
        float top = -1e30f;
        for (int i = 0; i < n; i++)
            if (score[i] - move[i][j] > top) top = score[i] - move[i][j];
        fresh[j] = top - emit[symbol][j];
    }
    for (int j = 0; j < n; j++) score[j] = fresh[j] - fresh[0];
}

__attribute__((noinline)) static float forward(int symbol) {
    float fresh[12] = {0}, total = 0;
    for (int i = 0; i < 12; i++)
        for (int j = 0; j < 12; j++) fresh[j] += belief[i] * move[i][j];
    for (int j = 0; j < 12; j++) total += fresh[j] *= emit[symbol][j];
    for (int j = 0; j < 12; j++) belief[j] = fresh[j] / total;
    return total;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 53000;
    double sum = 0;
    for (int i = 0; i < 144; i++) move[i / 12][i % 12] = (1 + next() % 99) * 0.01f;
    for (int i = 0; i < 96; i++) emit[i / 12][i % 12] = (1 + next() % 99) * 0.01f;
    belief[0] = 1;
    for (int r = 0; r < repeats; r++) {
        int symbol = next() % 8;
        viterbi(states, symbol);
        sum += forward(symbol) + score[5];
    }
    printf("%.17g\n", sum);
    return 0;
}
