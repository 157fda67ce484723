/* The KV cache, and the running softmax that attention on the CPU and on the NPU share.
 *
 * A page holds one KV head's keys and values as packed fp16 weights, so the NPU reads it in place.
 */
#pragma once

#include <float.h>

#include "kernels/common.h"

enum { PAGE = 256, LARGEST_HEAD = 512, HALF_GROUP = 16, HALF_RUN = 32 };

/* With D the head's size rounded up to HALF_RUN. */
typedef struct {
    void *keys;    /* [K = D][N = PAGE] */
    void *values;  /* [K = PAGE][N = D] */
    float *scales; /* [2][PAGE]: the power of two of each token's key, then of its value */
} pm_page;

/* A cursor says which tokens this run appends. */
enum { START, COUNT };

INLINE char *half_at(void *weights, int64_t depth, int64_t k, int64_t column) {
    const int64_t block = column / HALF_GROUP * depth + k - k % HALF_RUN;
    return row_at(weights, block * HALF_GROUP + column % HALF_GROUP * HALF_RUN + k % HALF_RUN, 2);
}

INLINE char *key_at(const pm_page *page, int64_t depth, int64_t token, int64_t dim) {
    return half_at(page->keys, depth, dim, token);
}

INLINE char *value_at(const pm_page *page, int64_t token, int64_t dim) {
    return half_at(page->values, PAGE, token, dim);
}

/* How many tokens query row `row` sees. A row past the live ones sees none. */
INLINE int64_t visible_tokens(const int64_t *cursor, int64_t skip, bool causal, int64_t row) {
    if (skip + row >= cursor[COUNT]) return 0;
    return cursor[START] + (causal ? skip + row + 1 : cursor[COUNT]);
}

/* Of one row's scores so far: their largest, and the sum of e^(score - largest). */
typedef struct {
    float largest, sum;
} running_softmax;

#define NO_SCORES ((running_softmax){-FLT_MAX, 0})

INLINE float exponential(float x) { return vexp(vsplat(x))[0]; }

/* Turns `visible` raw scores into weights for the stored values, and zeroes the rest up to `count`.
 * `scales` points at the first token's key scale. Returns the factor that earlier sums need. */
INLINE float weigh_scores(running_softmax *state, float *scores, int64_t visible, int64_t count,
                          const float *scales, float factor, vf *weights, int64_t stride) {
    const int64_t vectors = divide_up(visible, LANES);
    vf largest = vsplat(state->largest), sum = {0};
    for (int64_t i = 0; i < vectors; i++) {
        vf v = vload(scores + i * LANES) * (vload(scales + i * LANES) * factor);
        if (i == visible / LANES)
            v = vselect(vlane_numbers() < (int)(visible % LANES), v, vsplat(-INFINITY));
        vstore(scores + i * LANES, v);
        largest = vmax(largest, v);
    }
    const float peak = vlargest(largest), correction = exponential(state->largest - peak);
    for (int64_t i = 0; i < vectors; i++) {
        const vf v = vexp(vload(scores + i * LANES) - peak);
        sum += v;
        weights[i * stride] = v * vload(scales + PAGE + i * LANES);
    }
    /* The scales of hidden tokens may be anything. */
    if (visible % LANES) {
        vf *last = &weights[(vectors - 1) * stride];
        *last = vselect(vlane_numbers() < (int)(visible % LANES), *last, (vf){0});
    }
    for (int64_t i = vectors; i < count / LANES; i++) weights[i * stride] = (vf){0};
    *state = (running_softmax){peak, state->sum * correction + vsum(sum)};
    return correction;
}
