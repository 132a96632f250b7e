// Breadth-first search over adjacency lists, and a count of the edges that stay within a level.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint32_t state = 3584;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 8; }

static uint16_t from[12000], to[12000], queue[1500];
static int first[1501];
static int16_t depth[1500];

__attribute__((noinline)) static int search(int source) {
    int head = 0, tail = 0;
    for (int v = 0; v < 1500; v++) depth[v] = -1;
    depth[source] = 0;
    queue[tail++] = (uint16_t)source;
    while (head < tail) {
        int v = queue[head++];
        for (int e = first[v]; e < first[v + 1]; e++)
            if (depth[to[e]] < 0) {
                depth[to[e]] = (int16_t)(depth[v] + 1);
                queue[tail++] = to[e];
            }
    }
    return tail;
}

__attribute__((noinline)) static int level_edges(int edges) {
    int n = 0;
    for (int e = 0; e < edges; e++) n += depth[from[e]] == depth[to[e]];
    return n;
}

int main(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 180;
    uint64_t sum = 0;
    for (int v = 0; v < 1500; v++) {
        first[v + 1] = first[v] + 3 + (int)(next() % 6);
        for (int e = first[v]; e < first[v + 1]; e++) from[e] = (uint16_t)v, to[e] = next() % 1500;
    }
    for (int r = 0; r < repeats; r++) {
        sum = sum * 31 + search(next() % 1500);
        sum += level_edges(first[1500]);
    }
    printf("%llu\n", (unsigned long long)sum);
    return 0;
}
