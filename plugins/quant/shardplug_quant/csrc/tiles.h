/* The loops of one kernel. product.c includes this once for each instruction set, having defined
   the macros that are undefined below, and the functions NAME(int8), NAME(int4) and NAME(totals).
   Constant arguments let the compiler unroll the inner loops, and keep the sums in registers. */

#define VECTORS (BLOCK / LANES)

/* The integers in one block of a row. */
TARGET INLINE void NAME(load)(const uint8_t *row, int64_t block, const bool int4,
                              NAME(floats) weights[VECTORS]) {
    UNROLL for (int i = 0; i < VECTORS; i += 2) {
        const int64_t column = block * BLOCK + i * LANES;
        if (int4) NAME(int4)(row + (column >> 1), &weights[i], &weights[i + 1]);
        else weights[i] = NAME(int8)(row + column), weights[i + 1] = NAME(int8)(row + column + LANES);
    }
}

/* One token times a tile, straight from the integers. Each block's sum is scaled, not its weights. */
TARGET INLINE void NAME(one_token)(const Product *p, const Tile *tile, const bool int4) {
    const int64_t block_bytes = int4 ? BLOCK / 2 : BLOCK;
    NAME(floats) sums[TILE] = {0}, weights[VECTORS];
    for (int64_t block = 0; block < p->width / BLOCK; block++) {
        const NAME(floats) *x = (const NAME(floats) *)(p->x + block * BLOCK);
        /* The processor's own prefetching loses track of rows this short. */
        for (int64_t line = 0; line < TILE * block_bytes; line += 64)
            __builtin_prefetch(tile->ahead + block * TILE * block_bytes + line);
        UNROLL for (int r = 0; r < TILE; r++) {
            NAME(load)(tile->integers[r], block, int4, weights);
            NAME(floats) sum = weights[0] * x[0];
            UNROLL for (int i = 1; i < VECTORS; i++) sum += weights[i] * x[i];
            sums[r] += sum * tile->scales[r][block];
        }
    }
    store(p, tile, 0, NAME(totals)(sums), false);
}

/* `count` tokens times some columns of a tile, whose weights are in `dense`. */
TARGET INLINE void NAME(multiply)(const Product *p, const Tile *tile, const NAME(floats) *dense,
                                  int64_t first, int64_t last, int64_t token, const int count) {
    const float *x[TOKENS];
    NAME(floats) sums[TOKENS][TILE] = {0};
    UNROLL for (int t = 0; t < count; t++) x[t] = p->x + MIN(token + t, p->tokens - 1) * p->width;
    const uint8_t *ahead = tile->ahead + (first * TILE >> p->int4);
    const int64_t step = LANES * TILE >> p->int4;
    for (int64_t column = first; column < last; column += LANES, dense += TILE, ahead += step) {
        __builtin_prefetch(ahead);
        UNROLL for (int r = 0; r < TILE; r++)
            UNROLL for (int t = 0; t < count; t++)
                sums[t][r] += dense[r] * *(const NAME(floats) *)(x[t] + column);
    }
    UNROLL for (int t = 0; t < count; t++)
        if (token + t < p->tokens) store(p, tile, token + t, NAME(totals)(sums[t]), first > 0);
}

/* For more tokens, a tile is dequantized once, as many columns at a time as stay in the cache. */
TARGET INLINE void NAME(many_tokens)(const Product *p, const Tile *tile, const bool int4) {
    NAME(floats) dense[SPAN / LANES * TILE] __attribute__((aligned(64))), weights[VECTORS];
    for (int64_t first = 0; first < p->width; first += SPAN) {
        const int64_t last = MIN(first + SPAN, p->width);
        NAME(floats) *out = dense;
        for (int64_t block = first / BLOCK; block < last / BLOCK; block++, out += VECTORS * TILE)
            UNROLL for (int r = 0; r < TILE; r++) {
                const float scale = tile->scales[r][block];
                NAME(load)(tile->integers[r], block, int4, weights);
                UNROLL for (int i = 0; i < VECTORS; i++) out[i * TILE + r] = weights[i] * scale;
            }
        for (int64_t token = 0, count; token < p->tokens; token += count) {
            /* One token would take as long as two, so none is left alone. */
            const int64_t left = p->tokens - token;
            count = left <= 2 || left == TOKENS + 1 ? 2 : TOKENS;
            if (count == 2) NAME(multiply)(p, tile, dense, first, last, token, 2);
            else NAME(multiply)(p, tile, dense, first, last, token, TOKENS);
        }
    }
}

TARGET static void NAME(run)(int64_t first_tile, int64_t last_tile, void *product) {
    const Product *p = product;
    float scratch[TILE * (p->width / BLOCK)];
    for (int64_t index = first_tile; index < last_tile; index++) {
        const Tile tile = tile_at(p, index * TILE, scratch);
        if (p->tokens == 1 && p->int4) NAME(one_token)(p, &tile, true);
        else if (p->tokens == 1) NAME(one_token)(p, &tile, false);
        else if (p->int4) NAME(many_tokens)(p, &tile, true);
        else NAME(many_tokens)(p, &tile, false);
    }
}

static const Kernel NAME(kernel) = {TITLE, LANES, NAME(run), INT4_TOKEN};

#undef NAME
#undef TITLE
#undef TARGET
#undef LANES
#undef TOKENS
#undef INT4_TOKEN
