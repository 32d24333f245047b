/* Runs the protocol with threads for ranks, since ThreadSanitizer cannot follow processes. It checks
 * acquire and release as C defines them, so it finds on x86 what would only go wrong on Arm.
 * Slots are tiny and the step counter starts near its end. Usage: threads COLLECTIVES */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "channel.h"

#define CAPACITY 1024
#define MOST_RANKS 5

static long count;

static size_t draw(unsigned *seed) { return rand_r(seed) % 8 ? (size_t)rand_r(seed) % 600 : 0; }
static uint32_t value(long round, int rank, size_t i) { return round * 7919 + rank * 104729 + i; }

static bool keep_waiting(Channel *c, double waited) { return c && waited < 60; }

static void *run_rank(void *argument) {
    Channel *c = argument;
    const Sum *sum = SUMS;
    while (strcmp(sum->name, "int32")) sum++;
    unsigned seed = 1;
    for (long round = 0; round < count; round++) {
        /* Every kind as "rank f sends rank t `length[f][t]` items, from `start[f][t]` on". */
        Kind kind = rand_r(&seed) % 4;
        bool adds = kind == ALL_REDUCE || kind == REDUCE_SCATTER;
        bool splits = kind == REDUCE_SCATTER || kind == ALL_TO_ALL;
        size_t length[MOST_RANKS][MOST_RANKS] = {0}, start[MOST_RANKS][MOST_RANKS] = {0};
        for (int f = 0; f < c->size; f++) {
            for (int t = 0; t < c->size; t++) {
                length[f][t] = adds && f ? length[0][t] : !splits && t ? length[f][0] : draw(&seed);
                start[f][t] = splits && t ? start[f][t - 1] + length[f][t - 1] : 0;
            }
        }
        int me = c->rank, last = c->size - 1;
        size_t sizes[2 * MOST_RANKS], n_in = start[me][last] + length[me][last], n_out = 0;
        for (int r = 0; r < c->size; r++) {
            sizes[r] = 4 * (kind == ALL_GATHER ? length[r][me] : length[me][r]);
            sizes[c->size + r] = 4 * length[r][me];
            n_out = (adds ? 0 : n_out) + length[r][me];
        }
        /* Exact allocations, so that AddressSanitizer sees any overrun. */
        uint32_t *in = n_in ? malloc(4 * n_in) : NULL, *out = n_out ? malloc(4 * n_out) : NULL;
        for (size_t i = 0; i < n_in; i++) in[i] = value(round, me, i);
        char *from = (char *)in, *to = (char *)out;
        Status status = kind == ALL_REDUCE   ? all_reduce(c, 0, sum, from, 4 * n_in)
                        : kind == ALL_GATHER ? all_gather(c, 0, to, from, sizes)
                        : kind == ALL_TO_ALL ? all_to_all(c, 0, to, from, sizes)
                                             : reduce_scatter(c, 0, sum, to, from, sizes);
        assert(status == DONE);
        uint32_t *found = kind == ALL_REDUCE ? in : out, expected[600 * MOST_RANKS] = {0};
        for (size_t f = 0, at = 0; f < (size_t)c->size; at += adds ? 0 : length[f][me], f++) {
            for (size_t i = 0; i < length[f][me]; i++)
                expected[at + i] += value(round, (int)f, start[f][me] + i);
        }
        assert(!n_out || !memcmp(found, expected, 4 * n_out));
        free(in);
        free(out);
    }
    return NULL;
}

int main(int argc, char **argv) {
    assert(argc == 2);
    count = atol(argv[1]) / (MOST_RANKS - 1);
    for (int size = 2; size <= MOST_RANKS; size++) {
        Board *board = aligned_alloc(LINE, mapping_size(size, CAPACITY));
        memset(board, 0, mapping_size(size, CAPACITY));
        Channel channels[MOST_RANKS];
        pthread_t threads[MOST_RANKS];
        for (int rank = 0; rank < size; rank++) {
            channels[rank] = (Channel){.board = board, .capacity = CAPACITY, .rank = rank,
                                       .size = size, .step = UINT32_MAX - 100,
                                       .max_spin_ns = size % 2 * 20000,
                                       .keep_waiting = keep_waiting};
            pthread_create(&threads[rank], NULL, run_rank, &channels[rank]);
        }
        for (int rank = 0; rank < size; rank++) pthread_join(threads[rank], NULL);
        free(board);
    }
    printf("%ld right on each of 2 to %d threads\n", count, MOST_RANKS);
}
