/* The kernel for each instruction set: how it turns bytes into floats, and adds up a vector. */
#include "product.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#ifndef PREFETCH_BYTES
#define PREFETCH_BYTES 2048
#endif

typedef struct {
    int64_t row;
    const uint8_t *integers[TILE];
    const float *scales[TILE]; /* one for each block */
    const uint8_t *ahead;      /* the integers to prefetch meanwhile */
} Tile;

INLINE float from_bfloat16(uint16_t bits) {
    union { uint32_t bits; float value; } wide = {(uint32_t)bits << 16};
    return wide.value;
}

/* The tile that starts at `row`. Past the end of the weight, it repeats the last row. */
INLINE Tile tile_at(const Product *p, int64_t row, float *restrict scratch) {
    const int64_t blocks = p->width / BLOCK, row_bytes = p->int4 ? p->width / 2 : p->width;
    const int64_t count = MIN(TILE, p->rows - row);
    const uint16_t *halves = (const uint16_t *)p->scales + row * p->groups;
    const float *floats = (const float *)p->scales + row * p->groups, *scales = scratch;
    if (p->groups < blocks) {
        const int64_t repeats = blocks / p->groups;
        for (int64_t i = 0; i < count * p->groups; i++)
            for (int64_t j = 0; j < repeats; j++)
                scratch[i * repeats + j] = p->bfloat16_scales ? from_bfloat16(halves[i]) : floats[i];
    } else if (p->bfloat16_scales) {
        for (int64_t i = 0; i < count * blocks; i++) scratch[i] = from_bfloat16(halves[i]);
    } else {
        scales = floats;
    }
    const int64_t scale_bytes = TILE * p->groups * (p->bfloat16_scales ? 2 : 4);
    for (int64_t line = 0; line < scale_bytes; line += 64)
        __builtin_prefetch((const char *)p->scales + (row / TILE + 4) * scale_bytes + line);
    Tile tile = {.row = row, .ahead = p->integers + (row + TILE) * row_bytes + PREFETCH_BYTES};
    for (int r = 0; r < TILE; r++) {
        tile.integers[r] = p->integers + (row + MIN(r, count - 1)) * row_bytes;
        tile.scales[r] = scales + MIN(r, count - 1) * blocks;
    }
    return tile;
}

void deinterleave(const float *x, float *out, int64_t count, int lanes) {
    for (int64_t start = 0; start < count; start += 2 * lanes)
        for (int i = 0; i < lanes; i++) {
            out[start + i] = x[start + 2 * i];
            out[start + lanes + i] = x[start + 2 * i + 1];
        }
}

/* Any CPU. The compiler maps these vectors to NEON or SSE, or to plain arithmetic. */
typedef float portable_floats __attribute__((vector_size(16), aligned(4)));
typedef int32_t portable_ints __attribute__((vector_size(16)));

INLINE portable_ints portable_widen(const uint8_t *bytes) {
    const int8_t *x = (const int8_t *)bytes;
    return (portable_ints){x[0], x[1], x[2], x[3]};
}
INLINE portable_floats portable_int8(const uint8_t *bytes) {
    return __builtin_convertvector(portable_widen(bytes), portable_floats);
}
INLINE void portable_int4(const uint8_t *bytes, portable_floats *even, portable_floats *odd) {
    const portable_ints pairs = portable_widen(bytes);
    *even = __builtin_convertvector(((pairs & 15) ^ 8) - 8, portable_floats);
    *odd = __builtin_convertvector(pairs >> 4, portable_floats);
}
INLINE float portable_total(portable_floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }

#define NAME(x) portable_##x
#define TITLE "portable"
#define TARGET
#define LANES 4
#define TOKENS 2
#include "tiles.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma")))
typedef float avx2_floats __attribute__((vector_size(32), aligned(4)));

TARGET INLINE __m256i avx2_widen(const uint8_t *bytes) {
    return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
}
TARGET INLINE avx2_floats avx2_int8(const uint8_t *bytes) {
    return _mm256_cvtepi32_ps(avx2_widen(bytes));
}
TARGET INLINE void avx2_int4(const uint8_t *bytes, avx2_floats *even, avx2_floats *odd) {
    const __m256i pairs = avx2_widen(bytes);
    *even = _mm256_cvtepi32_ps(_mm256_srai_epi32(_mm256_slli_epi32(pairs, 28), 28));
    *odd = _mm256_cvtepi32_ps(_mm256_srai_epi32(pairs, 4));
}
TARGET INLINE float avx2_total(avx2_floats x) {
    return portable_total(_mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1));
}

#define NAME(x) avx2_##x
#define TITLE "AVX2"
#define LANES 8
#define TOKENS 2
#include "tiles.h"

#define TARGET __attribute__((target("avx512f")))
typedef float avx512_floats __attribute__((vector_size(64), aligned(4)));

TARGET INLINE __m512i avx512_widen(const uint8_t *bytes) {
    return _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)bytes));
}
TARGET INLINE avx512_floats avx512_int8(const uint8_t *bytes) {
    return _mm512_cvtepi32_ps(avx512_widen(bytes));
}
TARGET INLINE void avx512_int4(const uint8_t *bytes, avx512_floats *even, avx512_floats *odd) {
    /* A permutation reads the low four bits of each lane, so it serves as a look-up. */
    const __m512 values = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1);
    const __m512i pairs = avx512_widen(bytes);
    *even = _mm512_permutexvar_ps(pairs, values);
    *odd = _mm512_permutexvar_ps(_mm512_srli_epi32(pairs, 4), values);
}
TARGET INLINE float avx512_total(avx512_floats x) { return _mm512_reduce_add_ps(x); }

#define NAME(x) avx512_##x
#define TITLE "AVX-512"
#define LANES 16
#define TOKENS 4
#include "tiles.h"
#endif

const Kernel *kernel_for(const char *capability) {
#ifdef __x86_64__
    if (!strcmp(capability, "AVX512") && __builtin_cpu_supports("avx512f")) return &avx512_kernel;
    if (!strcmp(capability, "AVX2") && __builtin_cpu_supports("avx2")) return &avx2_kernel;
#endif
    return &portable_kernel;
}
