#include "kernels.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The loader picks the clone for the CPU at hand. That takes ifunc, which musl lacks. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

#define INLINE static inline __attribute__((always_inline))

/* Rows lie at random in memory, so the time goes in waiting for them. Ask this many ids ahead. */
#define AHEAD 16
#define LINE 64

INLINE float *row_of(Matrix matrix, int64_t row) { return matrix.data + row * matrix.width; }

INLINE void prefetch(const float *row, int64_t width) {
    for (int64_t j = 0; j < width; j += LINE / sizeof(float)) __builtin_prefetch(row + j);
    if (width * sizeof(float) % LINE) __builtin_prefetch(row + width - 1); /* it may straddle */
}

INLINE void add_scaled(float *restrict to, const float *restrict from, float scale, int64_t width) {
    for (int64_t j = 0; j < width; j++) to[j] += scale * from[j];
}

VECTORISED int offsets_fit(Bags bags) {
    int64_t falls = 0;
    for (int64_t b = 0; b < bags.count; b++) falls |= bags.offsets[b] > bags.offsets[b + 1];
    return !falls && bags.offsets[0] == 0 && bags.offsets[bags.count] == bags.size;
}

VECTORISED int ids_fit(Bags bags, int64_t rows) {
    int64_t outside = 0;
    for (int64_t i = 0; i < bags.size; i++) outside |= (bags.ids[i] < 0) | (bags.ids[i] >= rows);
    return !outside;
}

int64_t select_ids(Bags bags, Bags out, int64_t start, int64_t stop, int64_t skip) {
    int64_t kept = out.offsets[0] = 0;
    for (int64_t b = 0, i = 0; b < bags.count; b++) {
        /* Write every id and step past only the wanted ones: a branch would be unpredictable. */
        for (int64_t end = bags.offsets[b + 1]; i < end; i++) {
            int64_t id = bags.ids[i];
            out.ids[kept] = (int64_t)((uint64_t)id - (uint64_t)start);
            if (bags.weights) out.weights[kept] = bags.weights[i];
            kept += (id >= start) & (id < stop) & (id != skip);
        }
        out.offsets[b + 1] = kept;
    }
    return kept;
}

INLINE void add_rows(Matrix table, Bags bags, Matrix grads, float scale, int64_t width) {
    table.width = grads.width = width;
    for (int64_t b = 0, i = 0; b < bags.count; b++) {
        for (int64_t end = bags.offsets[b + 1]; i < end; i++) {
            if (i + AHEAD < bags.size) prefetch(row_of(table, bags.ids[i + AHEAD]), width);
            float weight = bags.weights ? scale * bags.weights[i] : scale;
            add_scaled(row_of(table, bags.ids[i]), row_of(grads, b), weight, width);
        }
    }
}

VECTORISED void add(Matrix table, Bags bags, Matrix grads, float scale) {
    switch (table.width) { /* as constants, the usual widths get unrolled loops */
    case 16: add_rows(table, bags, grads, scale, 16); break;
    case 32: add_rows(table, bags, grads, scale, 32); break;
    case 64: add_rows(table, bags, grads, scale, 64); break;
    case 128: add_rows(table, bags, grads, scale, 128); break;
    default: add_rows(table, bags, grads, scale, table.width);
    }
}

/* One use of a row. */
typedef struct {
    int64_t id, bag;
    float weight;
} Use;

#define DIGIT 10

/* A stable radix sort by id. Returns whichever of the two arrays holds the result. */
static Use *sorted(Use *uses, Use *spare, int64_t size, int64_t rows) {
    for (int shift = 0; shift < 63 && (rows - 1) >> shift; shift += DIGIT) {
        int64_t starts[(1 << DIGIT) + 1] = {0}, mask = (1 << DIGIT) - 1;
        for (int64_t i = 0; i < size; i++) starts[(uses[i].id >> shift & mask) + 1]++;
        for (int64_t digit = 0; digit < mask; digit++) starts[digit + 1] += starts[digit];
        for (int64_t i = 0; i < size; i++) spare[starts[uses[i].id >> shift & mask]++] = uses[i];
        Use *done = spare;
        spare = uses, uses = done;
    }
    return uses;
}

INLINE float mean_square(const float *values, int64_t width) {
    /* The compiler may not reorder a sum, so give it eight. */
    float lanes[8] = {0}, total = 0;
    int64_t j = 0;
    for (; j + 8 <= width; j += 8)
        for (int lane = 0; lane < 8; lane++) lanes[lane] += values[j + lane] * values[j + lane];
    for (; j < width; j++) total += values[j] * values[j];
    for (int lane = 0; lane < 8; lane++) total += lanes[lane];
    return total / width;
}

INLINE void step_each(float *restrict row, float *restrict sums, const float *restrict grad,
                      int64_t width, float lr, float eps) {
    for (int64_t j = 0; j < width; j++) {
        sums[j] += grad[j] * grad[j];
        row[j] -= lr * grad[j] / (sqrtf(sums[j]) + eps);
    }
}

VECTORISED int adagrad(Matrix table, Bags bags, Matrix grads, float *sums, int by_row,
                       int64_t first, float scale, float lr, float eps) {
    int64_t size = bags.size;
    if (!size || !grads.width) return 1;
    Use *memory = malloc(2 * size * sizeof(Use) + grads.width * sizeof(float));
    if (!memory) return 0;
    float *grad = (float *)(memory + 2 * size);
    for (int64_t b = 0, i = 0; b < bags.count; b++)
        for (; i < bags.offsets[b + 1]; i++)
            memory[i] = (Use){bags.ids[i], b, bags.weights ? scale * bags.weights[i] : scale};
    const Use *uses = sorted(memory, memory + size, size, table.rows);

    Matrix state = {sums, table.rows, by_row ? 1 : table.width};
    for (int64_t i = 0; i < size;) {
        int64_t id = uses[i].id;
        memset(grad, 0, grads.width * sizeof(float));
        for (; i < size && uses[i].id == id; i++) {
            if (i + AHEAD < size) {
                prefetch(row_of(table, uses[i + AHEAD].id), table.width);
                prefetch(row_of(state, uses[i + AHEAD].id), state.width);
            }
            add_scaled(grad, row_of(grads, uses[i].bag), uses[i].weight, grads.width);
        }
        if (by_row) {
            sums[id] += mean_square(grad, grads.width);
            add_scaled(row_of(table, id), grad + first, -lr / (sqrtf(sums[id]) + eps), table.width);
        } else {
            step_each(row_of(table, id), row_of(state, id), grad + first, table.width, lr, eps);
        }
    }
    free(memory);
    return 1;
}
