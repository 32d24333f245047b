/* The kernel for each instruction set: how it turns bytes into floats, and adds up vectors. */
#include "product.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define UNROLL _Pragma("GCC unroll 8")
#define PREFETCH_BYTES 1024
/* The columns of a tile that are dequantized at a time. */
#define SPAN 1024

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

/* Writes a token's results for a tile, or adds them to those of earlier columns. */
INLINE void store(const Product *p, const Tile *tile, int64_t token, portable_floats x, bool add) {
    float *out = p->out + token * p->rows + tile->row;
    const int64_t count = MIN(TILE, p->rows - tile->row);
    if (!add && count == TILE) *(portable_floats *)out = x;
    else for (int r = 0; r < count; r++) out[r] = add ? out[r] + x[r] : x[r];
}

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
INLINE portable_floats portable_totals(const portable_floats x[TILE]) {
    portable_floats out;
    UNROLL for (int r = 0; r < TILE; r++) out[r] = (x[r][0] + x[r][2]) + (x[r][1] + x[r][3]);
    return out;
}

#define NAME(x) portable_##x
#define TITLE "portable"
#define TARGET
#define LANES 4
#define TOKENS 2
#define INT4_TOKEN NULL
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
TARGET INLINE portable_floats avx2_totals(const avx2_floats x[TILE]) {
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

/* Keeps the compiler from moving an instruction, here to make it alternate between the rows. */
#define IN_ORDER(vector) __asm__ volatile("" : "+x"(vector))

/* One token times int4, which arithmetic bounds rather than memory. So each weight is only masked
   where it lies in its 32-bit word, with 8 added to it, and `x` is prepared to undo both. Step i
   takes byte i of a block's four words: its low half in lanes 0 to 3, and its high half in 4 to 7. */
TARGET static void avx2_int4_token(int64_t first_tile, int64_t last_tile, void *product) {
    const Product *p = product;
    const int64_t blocks = p->width / BLOCK;
    const __m256i halves = _mm256_setr_epi32(15, 15, 15, 15, 240, 240, 240, 240);
    const __m256i eights = _mm256_set1_epi32(0x08888888); /* a word's top weight keeps its sign */
    const avx2_floats places = {1, 1, 1, 1, 0x1p-4, 0x1p-4, 0x1p-4, 0x1p-4};
    struct { __m256 x[4], excess; } inputs[blocks];
    for (int64_t block = 0; block < blocks; block++) {
        avx2_floats excess = {0};
        UNROLL for (int i = 0; i < 4; i++) {
            const float *at = p->x + block * BLOCK + 2 * i;
            const avx2_floats x = {at[0], at[8], at[16], at[24], at[1], at[9], at[17], at[25]};
            inputs[block].x[i] = x * (places / (float)(1 << 8 * i));
            const __m256i added = eights & _mm256_slli_epi32(halves, 8 * i);
            excess += inputs[block].x[i] * _mm256_cvtepi32_ps(added);
        }
        inputs[block].excess = -excess;
    }
    float scratch[TILE * blocks];
    for (int64_t index = first_tile; index < last_tile; index++) {
        const Tile tile = tile_at(p, index * TILE, scratch);
        avx2_floats sums[TILE] = {0}, sum[TILE] = {0};
        for (int64_t block = 0; block < blocks; block++) {
            __builtin_prefetch(tile.ahead + block * TILE * BLOCK / 2);
            __m256i words[TILE];
            UNROLL for (int r = 0; r < TILE; r++) {
                const __m128i bytes = _mm_loadu_si128((const __m128i *)tile.integers[r] + block);
                words[r] = _mm256_broadcastsi128_si256(bytes) ^ eights;
                IN_ORDER(words[r]);
            }
            /* The previous block is scaled only now, so that nothing waits for its sum. */
            UNROLL for (int r = 0; r < TILE; r++) {
                sums[r] += sum[r] * tile.scales[r][block - (block > 0)];
                IN_ORDER(sums[r]);
                sum[r] = inputs[block].excess;
            }
            UNROLL for (int i = 0; i < 4; i++)
                UNROLL for (int r = 0; r < TILE; r++) {
                    const __m256i weights = words[r] & _mm256_slli_epi32(halves, 8 * i);
                    sum[r] += _mm256_cvtepi32_ps(weights) * inputs[block].x[i];
                    IN_ORDER(sum[r]);
                }
        }
        UNROLL for (int r = 0; r < TILE; r++) sums[r] += sum[r] * tile.scales[r][blocks - 1];
        store(p, &tile, 0, avx2_totals(sums), false);
    }
}

#define NAME(x) avx2_##x
#define TITLE "AVX2"
#define LANES 8
#define TOKENS 3
#define INT4_TOKEN avx2_int4_token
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
TARGET INLINE portable_floats avx512_totals(const avx512_floats x[TILE]) {
    portable_floats out;
    UNROLL for (int r = 0; r < TILE; r++) out[r] = _mm512_reduce_add_ps(x[r]);
    return out;
}

#define NAME(x) avx512_##x
#define TITLE "AVX-512"
#define LANES 16
#define TOKENS 4
#define INT4_TOKEN NULL
#include "tiles.h"
#endif

const Kernel *kernel_for(const char *capability) {
#ifdef __x86_64__
    if (!strcmp(capability, "AVX512") && __builtin_cpu_supports("avx512f")) return &avx512_kernel;
    if (!strcmp(capability, "AVX2") && __builtin_cpu_supports("avx2")) return &avx2_kernel;
#endif
    return &portable_kernel;
}
