/* Ranks that advance in lockstep over one shared mapping.
 *
 * Each rank owns two slots and uses them in turn. In a step it fills its slot, publishes the step's
 * number, waits until every peer has published that number too, and reads their slots. It fills
 * the same slot again two steps later. By then every peer has published the step between, and so
 * has finished reading.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "sums.h"

#define PROTOCOL 2 /* raise it with any change to the mapping or to the steps of a collective */
#define MAX_RANKS 128
#define LINE 128 /* keeps writers apart: CPUs fetch 64-byte lines in pairs, or have wider ones */

typedef enum { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL } Kind;
typedef enum { DONE, MISMATCH, ABANDONED } Status;

/* The head of a slot. All but `step` and `cpu` is written only for a collective's first step. */
typedef struct {
    _Atomic uint32_t step;
    _Atomic int32_t cpu; /* where its owner ran at that step */
    uint32_t kind, dtype;
    size_t sizes[2 * MAX_RANKS]; /* in bytes; `sizes_in` says how many there are */
} Header;

/* The start of the mapping. */
typedef struct {
    _Alignas(LINE) _Atomic uint32_t sleepers;
    _Atomic uint32_t bell; /* the futex that they sleep on */
    _Alignas(LINE) _Atomic int32_t claimed, quitter; /* 1 + the first rank to abandon a wait */
    char reason[1024];
} Board;

typedef struct Channel {
    Board *board;
    size_t capacity; /* of a slot, in bytes */
    int rank, size;
    uint32_t step;
    int64_t spin_ns, max_spin_ns; /* the limit is the same on all ranks */
    /* Called ten times a second during a wait. False abandons it. */
    bool (*keep_waiting)(struct Channel *, double waited);
} Channel;

/* channel.c */
size_t mapping_size(int size, size_t capacity);
Header *header_of(const Channel *, int rank, uint32_t step);
char *data_of(const Channel *, int rank, uint32_t step);
bool has_arrived(const Channel *, int rank);
Status take_step(Channel *);
void abandon(Channel *, const char *reason);

/* collectives.c. Sizes are in bytes, by rank. `dtype` is only compared. */
int sizes_in(const Channel *, Kind);
Status all_reduce(Channel *, uint32_t dtype, const Sum *, char *data, size_t size);
Status reduce_scatter(Channel *, uint32_t dtype, const Sum *, char *out, const char *in,
                      const size_t *sizes);
Status all_gather(Channel *, uint32_t dtype, char *out, const char *in, const size_t *sizes);
/* `sizes` lists what goes to each rank, then what comes from each. */
Status all_to_all(Channel *, uint32_t dtype, char *out, const char *in, const size_t *sizes);
