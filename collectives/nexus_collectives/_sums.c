/* Sums of several arrays in one pass, for the dtypes at which numpy is slow or reads too often.
 *
 * Every element is ((x0 + x1) + x2) + ... in float32, divided, and rounded once to the nearest even
 * value. Those are the bits that _reduction.py gets from numpy where this module is not built.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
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

enum { LEAST_WITHOUT_GIL = 16384 }; /* Elements. For fewer, taking the GIL back costs more. */

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } Kind;

typedef struct {
    const char **terms;
    Py_ssize_t count;
    char *total; /* It may be one of the terms. */
    size_t length;
    float divisor;
} Sum;

/* The portable loop */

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

INLINE float load(Kind kind, const char *array, size_t index) {
    uint32_t bits;
    uint16_t half;
    if (kind == FLOAT32) {
        memcpy(&bits, array + 4 * index, 4);
        return float_of(bits);
    }
    memcpy(&half, array + 2 * index, 2);
    return kind == FLOAT16 ? widen_float16(half) : float_of((uint32_t)half << 16);
}

INLINE void store(Kind kind, char *array, size_t index, float value) {
    if (kind == FLOAT32) {
        memcpy(array + 4 * index, &value, 4);
        return;
    }
    uint16_t half =
        kind == FLOAT16 ? narrow_float16(bits_of(value)) : narrow_bfloat16(bits_of(value));
    memcpy(array + 2 * index, &half, 2);
}

/* In blocks, so that each inner loop is simple enough for the compiler to vectorise. */
INLINE void add_blocks(Kind kind, Sum sum, size_t start) {
    enum { BLOCK = 256 };
    float partial[BLOCK];
    for (; start < sum.length; start += BLOCK) {
        size_t size = sum.length - start < BLOCK ? sum.length - start : BLOCK;
        for (size_t i = 0; i < size; i++) partial[i] = load(kind, sum.terms[0], start + i);
        for (Py_ssize_t term = 1; term < sum.count; term++) {
            for (size_t i = 0; i < size; i++) partial[i] += load(kind, sum.terms[term], start + i);
        }
        if (sum.divisor != 1) {
            for (size_t i = 0; i < size; i++) partial[i] /= sum.divisor;
        }
        for (size_t i = 0; i < size; i++) store(kind, sum.total, start + i, partial[i]);
    }
}

static void add_portably(Kind kind, Sum sum, size_t start) {
    switch (kind) { /* With a constant kind, each case compiles to a loop of its own. */
    case FLOAT32: add_blocks(FLOAT32, sum, start); break;
    case FLOAT16: add_blocks(FLOAT16, sum, start); break;
    case BFLOAT16: add_blocks(BFLOAT16, sum, start); break;
    }
}

/* AVX2 with F16C */

#if HAS_AVX2
#define AVX2 __attribute__((target("avx2,f16c")))

AVX2 INLINE __m256 load8(Kind kind, const char *array, size_t index) {
    if (kind == FLOAT32) return _mm256_loadu_ps((const float *)(array + 4 * index));
    __m128i halves = _mm_loadu_si128((const __m128i *)(array + 2 * index));
    if (kind == FLOAT16) return _mm256_cvtph_ps(halves);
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

AVX2 INLINE void store8(Kind kind, char *array, size_t index, __m256 values) {
    if (kind == FLOAT32) {
        _mm256_storeu_ps((float *)(array + 4 * index), values);
        return;
    }
    __m128i halves = kind == FLOAT16 ? _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)
                                     : narrow8_bfloat16(values);
    _mm_storeu_si128((__m128i *)(array + 2 * index), halves);
}

/* Returns how many elements it has done. */
AVX2 INLINE size_t add_vectors(Kind kind, Sum sum) {
    enum { ABREAST = 4, STRIDE = 8 * ABREAST };
    size_t at = 0;
    for (; at + STRIDE <= sum.length; at += STRIDE) {
        __m256 partial[ABREAST];
        for (size_t i = 0; i < ABREAST; i++) partial[i] = load8(kind, sum.terms[0], at + 8 * i);
        for (Py_ssize_t term = 1; term < sum.count; term++) {
            for (size_t i = 0; i < ABREAST; i++)
                partial[i] += load8(kind, sum.terms[term], at + 8 * i);
        }
        if (sum.divisor != 1) {
            for (size_t i = 0; i < ABREAST; i++) partial[i] /= _mm256_set1_ps(sum.divisor);
        }
        for (size_t i = 0; i < ABREAST; i++) store8(kind, sum.total, at + 8 * i, partial[i]);
    }
    return at;
}

AVX2 static size_t add_with_avx2(Kind kind, Sum sum) {
    switch (kind) {
    case FLOAT32: return add_vectors(FLOAT32, sum);
    case FLOAT16: return add_vectors(FLOAT16, sum);
    default: return add_vectors(BFLOAT16, sum);
    }
}

static int can_use_avx2; /* Set on import, since cpuid is slow in a virtual machine. */

static int has_avx2_and_f16c(void) {
    unsigned a, b, c, d; /* Older compilers refuse "f16c" in __builtin_cpu_supports. */
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

static void add_all(Kind kind, Sum sum, int portable) {
    size_t done = 0;
#if HAS_AVX2
    if (can_use_avx2 && !portable) done = add_with_avx2(kind, sum);
#endif
    add_portably(kind, sum, done);
}

/* The module */

/* Returns the `Kind` of a numpy dtype, or -1 with an exception set. The buffer protocol cannot
 * tell it, since that has no format for bfloat16. */
static int kind_of(PyObject *dtype) {
    static const char *const codes[] = {[FLOAT32] = "f", [FLOAT16] = "e", [BFLOAT16] = "E"};
    int found = -1;
    PyObject *code = PyObject_GetAttrString(dtype, "char");
    PyObject *is_native = code ? PyObject_GetAttrString(dtype, "isnative") : NULL;
    for (int kind = FLOAT32; is_native == Py_True && kind <= BFLOAT16; kind++) {
        if (PyUnicode_Check(code) && !PyUnicode_CompareWithASCIIString(code, codes[kind]))
            found = kind;
    }
    if (found < 0 && !PyErr_Occurred()) PyErr_Format(PyExc_TypeError, "cannot add %S", dtype);
    Py_XDECREF(code);
    Py_XDECREF(is_native);
    return found;
}

/* Returns -1 with an exception set, unless `term` has this dtype. */
static int check_dtype(PyObject *term, PyObject *dtype) {
    PyObject *found = PyObject_GetAttrString(term, "dtype");
    int same = found ? PyObject_RichCompareBool(found, dtype, Py_EQ) : -1;
    if (same == 0) PyErr_Format(PyExc_TypeError, "a term is %S, and the total %S", found, dtype);
    Py_XDECREF(found);
    return same > 0 ? 0 : -1;
}

static PyObject *add(PyObject *module, PyObject *args) {
    int portable = 0;
    PyObject *terms, *array, *result = NULL;
    Py_buffer total;
    Sum sum;
    if (!PyArg_ParseTuple(args, "O!Of|p", &PyList_Type, &terms, &array, &sum.divisor, &portable))
        return NULL;
    PyObject *dtype = PyObject_GetAttrString(array, "dtype");
    int kind = dtype ? kind_of(dtype) : -1;
    if (kind < 0 || PyObject_GetBuffer(array, &total, PyBUF_WRITABLE) < 0) {
        Py_XDECREF(dtype);
        return NULL;
    }
    Py_ssize_t itemsize = kind == FLOAT32 ? 4 : 2, held = 0;
    sum.count = PyList_Size(terms);
    sum.total = total.buf;
    sum.length = (size_t)(total.len / itemsize);
    sum.terms = PyMem_New(const char *, (size_t)sum.count);
    Py_buffer *views = PyMem_New(Py_buffer, (size_t)sum.count);
    if (sum.terms == NULL || views == NULL) {
        PyErr_NoMemory();
        goto end;
    }
    if (sum.count == 0) {
        PyErr_SetString(PyExc_ValueError, "a sum needs a term");
        goto end;
    }
    while (held < sum.count) {
        PyObject *term = PyList_GetItem(terms, held);
        if (term == NULL || check_dtype(term, dtype) < 0) goto end;
        if (PyObject_GetBuffer(term, &views[held], PyBUF_SIMPLE) < 0) goto end;
        sum.terms[held] = views[held].buf;
        if (views[held++].len != total.len) {
            PyErr_SetString(PyExc_ValueError, "a term and the total differ in length");
            goto end;
        }
    }
    PyThreadState *thread = sum.length < LEAST_WITHOUT_GIL ? NULL : PyEval_SaveThread();
    add_all((Kind)kind, sum, portable);
    if (thread != NULL) PyEval_RestoreThread(thread);
    result = Py_NewRef(Py_None);
end:
    while (held--) PyBuffer_Release(&views[held]);
    PyBuffer_Release(&total);
    Py_DECREF(dtype);
    PyMem_Free(views);
    PyMem_Free(sum.terms);
    return result;
}

static PyMethodDef methods[] = {{"add", add, METH_VARARGS, "See _sums.pyi."}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_sums", .m_methods = methods};

PyMODINIT_FUNC PyInit__sums(void) {
#if HAS_AVX2
    can_use_avx2 = has_avx2_and_f16c();
#endif
    return PyModuleDef_Init(&definition);
}
