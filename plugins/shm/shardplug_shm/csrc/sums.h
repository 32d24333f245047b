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

extern const Sum SUMS[];
extern const int N_SUMS;
