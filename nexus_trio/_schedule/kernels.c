/* Combines several arrays in one pass.
 *
 * Every element is ((x0 op x1) op x2) op ..., divided, and rounded once to the nearest even value.
 * Half-precision values are combined in float32. Integers wrap, and every NaN gets the bits of
 * numpy.nan. Those are the bits that reduction.py gets from numpy where this is not built.
 */

#include "kernels.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_AVX2 1
#include <cpuid.h>
#include <immintrin.h>
#else
#define HAS_AVX2 0
#endif

#define INLINE static inline __attribute__((always_inline))

typedef enum { SUM, PROD, MIN, MAX, AND, OR, XOR, OPERATORS } Operator;
typedef enum {
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64,
    BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, TYPES
} Type;

static const char *const OPERATOR_NAMES[] = {"sum", "prod", "min", "max", "and", "or", "xor"};
static const char *const TYPE_NAMES[] = {
    "float16", "bfloat16", "float32", "float64",
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
};
static const size_t ITEMSIZES[] = {2, 2, 4, 8, 1, 1, 2, 4, 8, 1, 2, 4, 8};

int find_kernel(const char *operator, const char *dtype) {
    for (int kernel = 0; kernel < TYPES * OPERATORS; kernel++) {
        bool has_name = !strcmp(operator, OPERATOR_NAMES[kernel % OPERATORS]) &&
                        !strcmp(dtype, TYPE_NAMES[kernel / OPERATORS]);
        if (has_name && kernel_itemsize(kernel)) return kernel;
    }
    return -1;
}

size_t kernel_itemsize(long long kernel) {
    if (kernel < 0 || kernel >= TYPES * OPERATORS) return 0;
    bool is_bitwise_on_floats = kernel / OPERATORS < BOOL && kernel % OPERATORS >= AND;
    return is_bitwise_on_floats ? 0 : ITEMSIZES[kernel / OPERATORS];
}

/* Half precision */

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float widen_float16(uint32_t half) {
    uint32_t rest = half & 0x7FFF;
    uint32_t bits = rest < 0x400    ? bits_of((float)rest * 0x1p-24f) /* Subnormal. */
                    : rest < 0x7C00 ? (rest << 13) + ((127 - 15) << 23)
                                    : rest << 13 | 0x7F800000;
    return float_of(bits | (half & 0x8000) << 16);
}

/* Drop the lowest `count` bits, rounding to the nearest even. */
INLINE uint32_t round_off(uint32_t bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

INLINE uint16_t narrow_float16(uint32_t bits) {
    uint32_t rest = bits & 0x7FFFFFFF, half;
    if (rest > 0x7F800000) {
        half = 0x7E00 | (rest >> 13 & 0x3FF);
    } else if (rest >= bits_of(65536.0f)) {
        half = 0x7C00;
    } else if (rest >= bits_of(0x1p-14f)) {
        half = round_off(rest - ((127 - 15) << 23), 13);
    } else { /* Beside 0.5 the last place is worth 2**-24, so the addition does the rounding. */
        half = bits_of(float_of(rest) + 0.5f) - bits_of(0.5f);
    }
    return (uint16_t)(half | (bits >> 16 & 0x8000));
}

INLINE uint16_t narrow_bfloat16(uint32_t bits) {
    int is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    return (uint16_t)(is_nan ? (bits >> 16 & 0x8000) | 0x7FC0 : round_off(bits, 16));
}

INLINE float load_half(Type type, const char *array, size_t index) {
    uint16_t half;
    memcpy(&half, array + 2 * index, 2);
    return type == FLOAT16 ? widen_float16(half) : float_of((uint32_t)half << 16);
}

INLINE void store_half(Type type, char *array, size_t index, float value) {
    uint32_t bits = bits_of(value);
    uint16_t half = type == FLOAT16 ? narrow_float16(bits) : narrow_bfloat16(bits);
    memcpy(array + 2 * index, &half, 2);
}

/* The portable loops. They go in blocks, so that each inner loop is simple enough for the compiler
 * to vectorise. T is the type of partial results. */

enum { BLOCK = 256 };

#define EACH for (size_t i = 0; i < length; i++)
#define FOLD(T, result)                                                                            \
    EACH {                                                                                         \
        T a = partial[i], b = load_##T(type, operand, start + i);                                  \
        partial[i] = (T)(result);                                                                  \
    }                                                                                              \
    break

#define FLOAT_CASES(T)                                                                             \
    case SUM: FOLD(T, a + b);                                                                      \
    case PROD: FOLD(T, a * b);                                                                     \
    case MIN: FOLD(T, (a < b) | (a != a) ? a : b);                                                 \
    default: FOLD(T, (a > b) | (a != a) ? a : b);
#define FLOAT_FINISH(T)                                                                            \
    if (operation.divisor != 1) EACH partial[i] /= (T)operation.divisor;                           \
    EACH partial[i] = partial[i] == partial[i] ? partial[i] : (T)NAN;

/* Unsigned arithmetic wraps, and signed arithmetic need not. */
#define INTEGER_CASES(T)                                                                           \
    case SUM: FOLD(T, (uint64_t)a + (uint64_t)b);                                                  \
    case PROD: FOLD(T, (uint64_t)a * (uint64_t)b);                                                 \
    case MIN: FOLD(T, a < b ? a : b);                                                              \
    case MAX: FOLD(T, a > b ? a : b);                                                              \
    case AND: FOLD(T, a & b);                                                                      \
    case OR: FOLD(T, a | b);                                                                       \
    default: FOLD(T, a ^ b);
#define INTEGER_FINISH(T)

#define DEFINE_LOOP(T, FAMILY)                                                                     \
    INLINE T load_##T(Type type, const char *array, size_t index) {                                \
        if (type <= BFLOAT16) return (T)load_half(type, array, index);                             \
        T value;                                                                                   \
        memcpy(&value, array + index * sizeof value, sizeof value);                                \
        return type == BOOL ? (T)(value != 0) : value;                                             \
    }                                                                                              \
    INLINE void fold_##T(Type type, Operator operator, Operation operation, size_t start) {        \
        T partial[BLOCK];                                                                          \
        for (size_t stop = operation.size / ITEMSIZES[type]; start < stop; start += BLOCK) {       \
            size_t length = stop - start < BLOCK ? stop - start : BLOCK;                           \
            EACH partial[i] = load_##T(type, operation.operands[0], start + i);                    \
            for (size_t index = 1; index < operation.count; index++) {                             \
                const char *operand = operation.operands[index];                                   \
                switch (operator) { FAMILY##_CASES(T) }                                            \
            }                                                                                      \
            FAMILY##_FINISH(T)                                                                     \
            if (type <= BFLOAT16) {                                                                \
                EACH store_half(type, operation.total, start + i, (float)partial[i]);              \
            } else {                                                                               \
                EACH memcpy(operation.total + (start + i) * sizeof(T), &partial[i], sizeof(T));    \
            }                                                                                      \
        }                                                                                          \
    }

DEFINE_LOOP(float, FLOAT)
DEFINE_LOOP(double, FLOAT)
DEFINE_LOOP(int8_t, INTEGER)
DEFINE_LOOP(int16_t, INTEGER)
DEFINE_LOOP(int32_t, INTEGER)
DEFINE_LOOP(int64_t, INTEGER)
DEFINE_LOOP(uint8_t, INTEGER)
DEFINE_LOOP(uint16_t, INTEGER)
DEFINE_LOOP(uint32_t, INTEGER)
DEFINE_LOOP(uint64_t, INTEGER)

/* From element `start` on. With a constant type, each case compiles to a loop of its own. */
INLINE void fold(Type type, Operator operator, Operation operation, size_t start) {
    switch (type) {
    case FLOAT16: fold_float(FLOAT16, operator, operation, start); break;
    case BFLOAT16: fold_float(BFLOAT16, operator, operation, start); break;
    case FLOAT32: fold_float(FLOAT32, operator, operation, start); break;
    case FLOAT64: fold_double(FLOAT64, operator, operation, start); break;
    case BOOL: fold_uint8_t(BOOL, operator == SUM ? OR : operator, operation, start); break;
    case INT8: fold_int8_t(INT8, operator, operation, start); break;
    case INT16: fold_int16_t(INT16, operator, operation, start); break;
    case INT32: fold_int32_t(INT32, operator, operation, start); break;
    case INT64: fold_int64_t(INT64, operator, operation, start); break;
    case UINT8: fold_uint8_t(UINT8, operator, operation, start); break;
    case UINT16: fold_uint16_t(UINT16, operator, operation, start); break;
    case UINT32: fold_uint32_t(UINT32, operator, operation, start); break;
    default: fold_uint64_t(UINT64, operator, operation, start); break;
    }
}

/* AVX2 with F16C. The sums that training makes have loops of their own. */

#if HAS_AVX2
#define AVX2 __attribute__((target("avx2,f16c")))

static bool can_use_avx2; /* Set on import, since cpuid is slow in a virtual machine. */

AVX2 INLINE __m256 load8(Type type, const char *array, size_t index) {
    if (type == FLOAT32) return _mm256_loadu_ps((const float *)(array + 4 * index));
    __m128i halves = _mm_loadu_si128((const __m128i *)(array + 2 * index));
    if (type == FLOAT16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

AVX2 INLINE __m128i narrow8_bfloat16(__m256 values) {
    __m256i bits = _mm256_castps_si256(values), high = _mm256_srli_epi32(bits, 16);
    __m256i bias =
        _mm256_add_epi32(_mm256_and_si256(high, _mm256_set1_epi32(1)), _mm256_set1_epi32(0x7FFF));
    __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
    __m256i nan = _mm256_or_si256(_mm256_and_si256(high, _mm256_set1_epi32(0x8000)),
                                  _mm256_set1_epi32(0x7FC0));
    __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    __m256i halves = _mm256_blendv_epi8(rounded, nan, is_nan);
    return _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
}

AVX2 INLINE void store8(Type type, char *array, size_t index, __m256 values) {
    if (type == FLOAT32) {
        _mm256_storeu_ps((float *)(array + 4 * index), values);
        return;
    }
    __m128i halves = type == FLOAT16 ? _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)
                                     : narrow8_bfloat16(values);
    _mm_storeu_si128((__m128i *)(array + 2 * index), halves);
}

/* Returns how many elements it has done. */
AVX2 INLINE size_t add_vectors(Type type, Operation operation) {
    enum { ABREAST = 4, STRIDE = 8 * ABREAST };
    const char **operands = operation.operands;
    size_t at = 0;
    for (; at + STRIDE <= operation.size / ITEMSIZES[type]; at += STRIDE) {
        __m256 partial[ABREAST];
        for (size_t i = 0; i < ABREAST; i++) partial[i] = load8(type, operands[0], at + 8 * i);
        for (size_t index = 1; index < operation.count; index++) {
            for (size_t i = 0; i < ABREAST; i++)
                partial[i] += load8(type, operands[index], at + 8 * i);
        }
        if (operation.divisor != 1) {
            __m256 divisor = _mm256_set1_ps((float)operation.divisor);
            for (size_t i = 0; i < ABREAST; i++) partial[i] /= divisor;
        }
        for (size_t i = 0; i < ABREAST; i++) {
            __m256 is_nan = _mm256_cmp_ps(partial[i], partial[i], _CMP_UNORD_Q);
            __m256 total = _mm256_blendv_ps(partial[i], _mm256_set1_ps(NAN), is_nan);
            store8(type, operation.total, at + 8 * i, total);
        }
    }
    return at;
}

AVX2 static void fold_with_avx2(Type type, Operator operator, Operation operation) {
    size_t done = operator != SUM    ? 0
                  : type == FLOAT32  ? add_vectors(FLOAT32, operation)
                  : type == FLOAT16  ? add_vectors(FLOAT16, operation)
                  : type == BFLOAT16 ? add_vectors(BFLOAT16, operation)
                                     : 0;
    fold(type, operator, operation, done);
}

AVX2 static size_t convert_with_avx2(Type to, char *target, Type from, const char *source,
                                     size_t length) {
    size_t at = 0;
    for (; at + 8 <= length; at += 8) store8(to, target, at, load8(from, source, at));
    return at;
}
#endif

void detect_processor(void) {
#if HAS_AVX2
    unsigned a, b, c, d; /* Older compilers refuse "f16c" in __builtin_cpu_supports. */
    can_use_avx2 = __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
#endif
}

void combine(int kernel, Operation operation, bool portable) {
    Type type = (Type)(kernel / OPERATORS);
    Operator operator = (Operator)(kernel % OPERATORS);
#if HAS_AVX2
    if (can_use_avx2 && !portable) {
        fold_with_avx2(type, operator, operation);
        return;
    }
#endif
    fold(type, operator, operation, 0);
}

static void convert(Type to, char *target, Type from, const char *source, size_t length) {
    size_t at = 0;
#if HAS_AVX2
    if (can_use_avx2) at = convert_with_avx2(to, target, from, source, length);
#endif
    for (; at < length; at++) {
        float value = load_float(from, source, at);
        if (to == FLOAT32) {
            memcpy(target + 4 * at, &value, 4);
        } else {
            store_half(to, target, at, value);
        }
    }
}

void widen(int kernel, char *floats, const char *halves, size_t length) {
    convert(FLOAT32, floats, (Type)(kernel / OPERATORS), halves, length);
}

void narrow(int kernel, char *halves, const char *floats, size_t length) {
    convert((Type)(kernel / OPERATORS), halves, FLOAT32, floats, length);
}
