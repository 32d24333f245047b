#include "sums.h"

#include <stdint.h>
#include <string.h>

/* The loader picks the clone for the CPU at hand. That takes ifunc, which musl lacks. */
#ifndef CLONED
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define CLONED __attribute__((target_clones("avx2", "default")))
#else
#define CLONED
#endif
#endif

/* Without this, an `out` that is also a term would send the loop down its scalar path. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define INLINE static inline __attribute__((always_inline))

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The conversions work out every case and then select one, so that they vectorise. */

INLINE float from_bfloat16(uint16_t half) { return float_of((uint32_t)half << 16); }

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uint16_t)(value != value ? 0x7fc0 : nearest_even);
}

#define REBIAS ((uint32_t)(127 - 15) << 23)

INLINE float from_float16(uint16_t half) {
    int32_t size = half & 0x7fff;
    uint32_t normal = ((uint32_t)size << 13) + (size >= 0x7c00 ? 2 * REBIAS : REBIAS);
    uint32_t subnormal = bits_of((float)size * 0x1p-24f);
    return float_of((size < 0x400 ? subnormal : normal) | (uint32_t)(half & 0x8000) << 16);
}

INLINE uint16_t to_float16(float value) {
    uint32_t bits = bits_of(value), size = bits & 0x7fffffff;
    uint32_t normal = (size - REBIAS + 0xfff + (size >> 13 & 1)) >> 13;
    /* Floats just above 0.5 are spaced like subnormal halves, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t half = size < bits_of(0x1p-14f) ? subnormal : normal;
    half = size >= bits_of(0x1p16f) ? 0x7c00 : half;
    half = size > 0x7f800000 ? 0x7e00 : half;
    return (uint16_t)(half | (bits >> 16 & 0x8000));
}

#define SAME(x) (x)
#define TRUTH(x) ((x) != 0)
#define BLOCK 512 /* elements whose running totals stay in the first-level cache */

#define DEFINE_SUM(name, Stored, Total, widen, narrow)                                            \
    CLONED static void sum_##name(char *out, const char *const *terms, int n_terms,               \
                                  size_t count) {                                                 \
        typedef Stored Item __attribute__((aligned(1), may_alias));                               \
        Item *result = (Item *)out;                                                               \
        const Item *first = (const Item *)terms[0], *last = (const Item *)terms[n_terms - 1];     \
        if (n_terms == 2) {                                                                       \
            INDEPENDENT for (size_t i = 0; i < count; i++)                                        \
                result[i] = (Stored)narrow(widen(first[i]) + widen(last[i]));                     \
            return;                                                                               \
        }                                                                                         \
        for (size_t at = 0; at < count; at += BLOCK) {                                            \
            Total total[BLOCK];                                                                   \
            size_t n = count - at < BLOCK ? count - at : BLOCK;                                   \
            for (size_t i = 0; i < n; i++) total[i] = widen(first[at + i]);                       \
            for (int t = 1; t < n_terms - 1; t++) {                                               \
                const Item *term = (const Item *)terms[t] + at;                                   \
                for (size_t i = 0; i < n; i++) total[i] += widen(term[i]);                        \
            }                                                                                     \
            INDEPENDENT for (size_t i = 0; i < n; i++)                                            \
                result[at + i] = (Stored)narrow(total[i] + widen(last[at + i]));                  \
        }                                                                                         \
    }

DEFINE_SUM(float64, double, double, SAME, SAME)
DEFINE_SUM(float32, float, float, SAME, SAME)
DEFINE_SUM(float16, uint16_t, float, from_float16, to_float16)
DEFINE_SUM(bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)
/* Unsigned sums wrap, and have the same bits as signed ones. */
DEFINE_SUM(int64, uint64_t, uint64_t, SAME, SAME)
DEFINE_SUM(int32, uint32_t, uint32_t, SAME, SAME)
DEFINE_SUM(int16, uint16_t, uint16_t, SAME, SAME)
DEFINE_SUM(int8, uint8_t, uint8_t, SAME, SAME)
DEFINE_SUM(boolean, uint8_t, uint16_t, SAME, TRUTH)

const Sum SUMS[] = {
    {"float64", 8, sum_float64},   {"float32", 4, sum_float32}, {"float16", 2, sum_float16},
    {"bfloat16", 2, sum_bfloat16}, {"int64", 8, sum_int64},     {"int32", 4, sum_int32},
    {"int16", 2, sum_int16},       {"int8", 1, sum_int8},       {"bool", 1, sum_boolean},
};
const int N_SUMS = sizeof SUMS / sizeof *SUMS;

/* The control bits for rounding and for flushing subnormals, which are zero by default. <fenv.h>
 * could reset them too, but takes longer than a small sum. */
#if defined(__x86_64__)
#define MODE_BITS 0xe040u
static uint64_t get_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__aarch64__)
#define MODE_BITS 0x3c00000u
static uint64_t get_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#define MODE_BITS 0u
static uint64_t get_mode(void) { return 0; }
static void set_mode(uint64_t mode) { (void)mode; }
#endif

void add_up(const Sum *sum, char *out, const char *const *terms, int n_terms, size_t size) {
    uint64_t mode = get_mode();
    if (mode & MODE_BITS) set_mode(mode & ~(uint64_t)MODE_BITS);
    sum->add(out, terms, n_terms, size / sum->width);
    if (mode & MODE_BITS) set_mode(mode);
}
