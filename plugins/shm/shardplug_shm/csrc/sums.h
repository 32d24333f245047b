/* Elementwise sums of several ranks' terms. */
#pragma once

#include <stddef.h>

/* Adds `terms[0]`, `terms[1]`, ... in that order; there are at least two. `out` may be one of them,
 * but must not overlap any in part. No pointer needs to be aligned. */
typedef void sum_function(char *out, const char *const *terms, int n_terms, size_t count);

typedef struct {
    const char *name;
    size_t width;
    sum_function *add;
} Sum;

/* `sum->add`, with the same rounding and the same subnormals whatever mode this thread is in. */
void add_up(const Sum *sum, char *out, const char *const *terms, int n_terms, size_t size);

extern const Sum SUMS[];
extern const int N_SUMS;
