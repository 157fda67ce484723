/* Small things that several kernels need: sizes of types, and sharing a range among threads. */
#pragma once

#include <errno.h>

#include "pumice.h"
#include "simd/simd.h"

enum { ATOM = 16, CACHE_LINE = 64 };

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

INLINE void prefetch(const char *p, int bytes) {
    for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(p + i);
}

/* For bytes that are read once, and so needn't push anything out of the larger caches. */
INLINE void prefetch_once(const char *p, int bytes) {
    for (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(p + i, 0, 0);
}

INLINE void *row_at(const void *x, int64_t row, int64_t stride) { return (char *)x + row * stride; }

/* In device memory. The host spends a byte on an int4. */
INLINE int bits_of(int64_t type) {
    if (type == PM_INT4) return 4;
    if (type == PM_INT8) return 8;
    return type == PM_INT16 || type == PM_FLOAT16 || type == PM_BFLOAT16 ? 16 : 32;
}

INLINE int size_of(int64_t type) { return type == PM_INT4 ? 1 : bits_of(type) / 8; }

/* As `size_of`, and also for the types that the NPU lacks. */
INLINE int item_size(int64_t type) {
    if (type == PM_BOOL || type == PM_UINT8) return 1;
    return type == PM_UINT16 ? 2 : type == PM_INT64 ? 8 : size_of(type);
}

INLINE bool is_float(int64_t type) {
    return type == PM_FLOAT16 || type == PM_BFLOAT16 || type == PM_FLOAT32 || type == PM_TF32;
}

/* Packed weights come in groups of columns, in which each column has a run of values at a time. */
INLINE int group_of(int64_t type) { return type == PM_INT4 ? 64 : type == PM_INT8 ? 32 : 16; }
INLINE int run_of(int64_t type) { return type == PM_TF32 || type == PM_FLOAT32 ? 16 : 32; }
INLINE int run_bytes(int64_t type) { return run_of(type) * bits_of(type) / 8; }

/* Calls work(context, first, end) on ranges that cover [0, count) and start on multiples of `step`.
 * `cost` is roughly the bytes that one index moves: a job too small to share runs on the caller.
 * Returns 0, or a non-zero result of `work`. */
typedef int (*range_work)(const void *context, int64_t first, int64_t end);
int PM_NAME(pm_share)(int64_t count, int64_t step, int64_t cost, range_work work,
                      const void *context);
#define share PM_NAME(pm_share)
