/* The loops of one kernel. product.c includes this once for each instruction set, having defined
   NAME(x), TARGET, LANES, TOKENS, and the functions NAME(int8) and NAME(int4) that load weights. */

/* TILE rows of the weight, times `count` tokens. The constant arguments let the compiler unroll the
   inner loops and keep the sums in registers. */
TARGET INLINE void NAME(tile)(const Product *p, const Tile *tile, int64_t token, const int count,
                              const bool int4) {
    const int64_t block_bytes = int4 ? BLOCK / 2 : BLOCK;
    const float *x[TOKENS];
    NAME(floats) sums[TOKENS][TILE];
    for (int t = 0; t < count; t++) {
        x[t] = p->x + MIN(token + t, p->tokens - 1) * p->width;
        for (int r = 0; r < TILE; r++) sums[t][r] = (NAME(floats)){0};
    }
    for (int64_t block = 0; block < p->width / BLOCK; block++) {
        /* The processor's own prefetching loses track of rows this short. */
        for (int64_t line = 0; line < TILE * block_bytes; line += 64)
            __builtin_prefetch(tile->ahead + block * TILE * block_bytes + line);
#pragma GCC unroll 4
        for (int r = 0; r < TILE; r++) {
            const uint8_t *bytes = tile->integers[r] + block * block_bytes;
            const float scale = tile->scales[r][block];
            NAME(floats) partial = {0};
#pragma GCC unroll 4
            for (int at = 0; at < BLOCK; at += 2 * LANES) {
                NAME(floats) a, b;
                if (int4) NAME(int4)(bytes + at / 2, &a, &b);
                else a = NAME(int8)(bytes + at), b = NAME(int8)(bytes + at + LANES);
                if (count > 1) a *= scale, b *= scale; /* for one token, the sum is scaled instead */
#pragma GCC unroll 4
                for (int t = 0; t < count; t++) {
                    const NAME(floats) *values = (const NAME(floats) *)(x[t] + block * BLOCK + at);
                    if (count > 1) sums[t][r] += a * values[0], sums[t][r] += b * values[1];
                    else if (at) partial += a * values[0], partial += b * values[1];
                    else partial = a * values[0] + b * values[1];
                }
            }
            if (count == 1) sums[0][r] += partial * scale;
        }
    }
#pragma GCC unroll 4
    for (int t = 0; t < count; t++)
#pragma GCC unroll 4
        for (int r = 0; r < TILE; r++)
            if (token + t < p->tokens && tile->row + r < p->rows)
                p->out[(token + t) * p->rows + tile->row + r] = NAME(total)(sums[t][r]);
}

TARGET static void NAME(run)(int64_t first_tile, int64_t last_tile, void *product) {
    const Product *p = product;
    float scratch[TILE * (p->width / BLOCK)];
    for (int64_t index = first_tile; index < last_tile; index++) {
        const Tile tile = tile_at(p, index * TILE, scratch);
        for (int64_t token = 0; token < p->tokens; token += TOKENS) {
            const bool alone = token + 1 == p->tokens;
            if (alone && p->int4) NAME(tile)(p, &tile, token, 1, true);
            else if (alone) NAME(tile)(p, &tile, token, 1, false);
            else if (p->int4) NAME(tile)(p, &tile, token, TOKENS, true);
            else NAME(tile)(p, &tile, token, TOKENS, false);
        }
    }
}

static const Kernel NAME(kernel) = {TITLE, LANES, NAME(run)};

#undef NAME
#undef TITLE
#undef TARGET
#undef LANES
#undef TOKENS
