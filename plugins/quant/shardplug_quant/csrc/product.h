/* out = x @ weight.T, read straight from the integers and scales. All sums are in float32. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The weights that one step of the inner loop takes. A group is a whole number of blocks. */
#define BLOCK 32
/* The weight's rows that are worked on together. */
#define TILE 4

typedef struct {
    const float *x;          /* [tokens, width] */
    const uint8_t *integers; /* [rows, width], or [rows, width / 2] */
    const void *scales;      /* [rows, groups] */
    float *out;              /* [tokens, rows] */
    int64_t tokens, rows, width, groups;
    bool int4, bfloat16_scales;
} Product;

typedef struct {
    const char *name;
    int lanes;
    /* Computes a range of tiles. For int4, `x` must have been through `deinterleave`. */
    void (*run)(int64_t first_tile, int64_t last_tile, void *product);
    /* NULL, or a faster `run` for int4 and one token, which takes `x` as it is. */
    void (*int4_token)(int64_t first_tile, int64_t last_tile, void *product);
} Kernel;

/* The kernel for one of torch's names for a CPU, such as "AVX2". Any other gets the portable one. */
const Kernel *kernel_for(const char *capability);

/* A vector of bytes holds two vectors of int4 weights, the even ones and the odd ones. This puts
   `x` in the same order, which is cheaper than interleaving every row of the weight. */
void deinterleave(const float *x, float *out, int64_t count, int lanes);
