/* Sparse updates of float32 tables. Callers check every size and index first. */
#pragma once

#include <stdint.h>

typedef struct {
    float *data;
    int64_t rows, width;
} Matrix;

/* Bag b is ids[offsets[b]:offsets[b + 1]]. `weights` may be NULL. */
typedef struct {
    int64_t *ids, *offsets;
    float *weights;
    int64_t count, size; /* of bags, and of ids */
} Bags;

/* Whether the offsets rise from 0 to the number of ids. */
int offsets_fit(Bags bags);

/* Whether every id is a row of the table. */
int ids_fit(Bags bags, int64_t rows);

/* Copies the ids from start to stop, except `skip`, less start. Returns how many there are. */
int64_t select_ids(Bags bags, Bags out, int64_t start, int64_t stop, int64_t skip);

/* Adds scale * weight * grads[b] to each of bag b's rows. */
void add(Matrix table, Bags bags, Matrix grads, float scale);

/* One Adagrad step on the rows in `bags`, whose gradient is scale * grads, summed for each row.
 * The table has the columns of `grads` from `first` on. `sums` is shaped like the table or, if
 * `by_row`, has one value a row. Returns 0, with nothing changed, if there is no memory. */
int adagrad(Matrix table, Bags bags, Matrix grads, float *sums, int by_row, int64_t first,
            float scale, float lr, float eps);
