/* Small fp32 matrices that stay in one core's caches. Both sides are multiples of PANEL. */
#pragma once

#include "kernels/multiply.h"

typedef struct {
    float *values;
    int64_t rows, columns;
} dense;

/* A spare cache line keeps a column's elements from sharing a few sets of the cache. */
INLINE int64_t dense_pitch(dense m) { return m.columns + PANEL; }
INLINE int64_t dense_size(dense m) { return m.rows * dense_pitch(m); }
INLINE float *dense_row(dense m, int64_t row) { return m.values + row * dense_pitch(m); }

/* Memory that matrices are cut from. Without a base, it only measures them. */
typedef struct {
    float *base;
    int64_t used;
} dense_pool;

INLINE dense dense_take(dense_pool *pool, int64_t rows, int64_t columns) {
    const dense m = {pool->base ? pool->base + pool->used : NULL, round_up(rows, PANEL),
                     round_up(columns, PANEL)};
    pool->used += dense_size(m);
    return m;
}

#define dense_load PM_NAME(pm_dense_load)
#define dense_store PM_NAME(pm_dense_store)
#define dense_product PM_NAME(pm_dense_product)
#define triangular_product PM_NAME(pm_triangular_product)
#define dense_transpose PM_NAME(pm_dense_transpose)
#define dense_scale PM_NAME(pm_dense_scale)
#define dot PM_NAME(pm_dot)

/* Copies rows that are `pitch` floats apart, and pads with zeros. A NULL source is all zeros. */
void dense_load(dense out, const float *x, int64_t pitch, int64_t rows, int64_t columns);
void dense_store(float *out, int64_t pitch, int64_t rows, int64_t columns, dense x);

/* out = keep * out + a @ b. With a `keep` of zero, `out` is not read. */
void dense_product(dense out, float keep, dense a, dense b);

/* The same, where a square matrix lets nearly half of the work be skipped. With LOWER_OUT, which
 * keeps nothing, the results above the diagonal are either right or zero. */
typedef enum { LOWER_A, UPPER_A, LOWER_OUT } triangle;
void triangular_product(triangle kind, dense out, float keep, dense a, dense b);

/* Returns `out`. */
dense dense_transpose(dense out, dense x);

/* Multiplies each row by its factor, and returns `out`, which may be x. */
dense dense_scale(dense out, dense x, const float *factors);

float dot(const float *x, const float *y, int64_t count);
