/* The KV cache, and the running softmax that attention on the CPU and on the NPU share.
 *
 * A page holds one KV head's keys and values as packed fp16 weights, so the NPU reads it in place.
 */
#pragma once

#include <float.h>

#include "kernels/common.h"

#define note_outliers PM_NAME(pm_note_outliers)
#define mend_scores PM_NAME(pm_mend_scores)
#define stage_queries PM_NAME(pm_stage_queries)

enum { PAGE = 256, LARGEST_HEAD = 512, HALF_GROUP = 16, HALF_RUN = 32 };

/* So many rows of one head stay in the first-level cache between the steps of a pass. */
enum { HEAD_ROWS = 16 };

/* Rounding changes a term of a scaled score by 2^-10 of it at most, so smaller ones are safe. */
enum { OUTLYING_TERM = 8 };

/* What fp16 can't carry of one page. It is all zeros, and never written, for ordinary tokens.
 *
 * An outlier is an element of a key that may add so much to a score that its rounding to fp16, or
 * that of the query's element, shows in the softmax. The biases of Qwen2.5 make such elements. The
 * page keeps them whole, so that the CPU can take their rounding errors out of the scores.
 *
 * A value that is NaN or infinite is stored as zero, because the product also reads the tokens that
 * a query can't see. The CPU then gives NaN to the queries that do see it.
 */
typedef struct {
    int32_t has_outliers, has_spoilt;
    int16_t spoilt[LARGEST_HEAD]; /* PAGE less the first token whose value isn't finite, or 0 */
    float largest[LARGEST_HEAD];  /* of each dimension's outliers, or 0 if it has none */
    float worst[LARGEST_HEAD];    /* of their rounding errors */
    float outliers[][PAGE];       /* [D]: in units of the key's scale, and 0 for other tokens */
} page_notes;

/* With D the head's size rounded up to HALF_RUN. */
typedef struct {
    void *keys;    /* [K = D][N = PAGE] */
    void *values;  /* [K = PAGE][N = D] */
    float *scales; /* [2][PAGE]: the power of two of each token's key, then of its value */
    page_notes *notes;
    int64_t *unsynced; /* whether the NPU may not see a write yet; a layer's heads share it */
} pm_page;

/* A cursor says which tokens this run appends. */
enum { START, COUNT };

/* One sequence of a batch, which is an array of them. One with no tokens ends it. */
typedef struct {
    int64_t cursor[2];
    int64_t row;                 /* the first of the run's rows that is this sequence's */
    int64_t is_prompt;           /* 2 for a short one, whose attention never goes to the NPU */
    const pm_page *const *pages; /* for each PAGE tokens: [layer][KV head] */
    const float *before;         /* the state of its recurrent layers, which is only read */
    float *after;
} pm_sequence;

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

/* How many of those tokens have left its window. A window of 0 has no end. */
INLINE int64_t passed_tokens(int64_t visible, int64_t window) {
    return window ? most(0, visible - window) : 0;
}

/* Keeps the outliers of a token's key, whose scale is already in the page. `reach` has the largest
 * magnitude that queries are known to have in each dimension. `factor` multiplies the scores. */
void note_outliers(const pm_page *page, int64_t token, const float *key, const float *reach,
                   int64_t head_dim, float factor);

/* Whether a key can have outliers, given its largest magnitude and that of the queries. */
INLINE bool may_have_outliers(float key, float query, float factor) {
    return key * (key > query ? key : query) * fabsf(factor) > OUTLYING_TERM;
}

/* Takes the outliers' rounding errors out of `count` raw scores, from `token` on. The product was
 * made with q / q_scale in fp16, or with q itself if `q_scale` is 0. */
void mend_scores(const pm_page *page, int64_t token, int64_t count, const float *q, float q_scale,
                 int64_t head_dim, float factor, float *scores);

/* Writes up to HEAD_ROWS rows of one head's queries for the NPU, by `begin_walk`'s arguments, and
 * starts their softmax. */
void stage_queries(const void *walk, int64_t head, int64_t row, int64_t rows);

/* Puts NaN where one of the page's first `visible` tokens has a value that isn't finite. */
INLINE void spoil_sums(const pm_page *page, int64_t visible, int64_t head_dim, float *sums) {
    if (!page->notes->has_spoilt || visible <= 0) return;
    for (int64_t dim = 0; dim < head_dim; dim++)
        if (page->notes->spoilt[dim] > PAGE - least(visible, PAGE)) sums[dim] = NAN;
}

/* What to add to one head's scores of a query, from `token` on. A stride may be 0. */
INLINE const float *bias_at(const float *bias, int64_t row, int64_t row_stride, int64_t head,
                            int64_t head_stride, int64_t token) {
    return bias ? row_at(row_at(bias + token, row, row_stride), head, head_stride) : NULL;
}

/* Of one row's scores so far: their largest, and the sum of e^(score - largest). */
typedef struct {
    float largest, sum;
} running_softmax;

#define NO_SCORES ((running_softmax){-FLT_MAX, 0})

INLINE float exponential(float x) { return vexp(vsplat(x))[0]; }

/* Turns `visible` raw scores into weights for the stored values, and zeroes the rest up to `count`.
 * The first `passed` get no weight either. `scales` points at the first token's key scale. A `cap`
 * other than 0 bounds the scores softly, and then any `bias` is added to them. Returns the factor
 * that earlier sums need. */
INLINE float weigh_scores(running_softmax *state, float *scores, int64_t passed, int64_t visible,
                          int64_t count, const float *scales, float factor, float cap,
                          const float *bias, vf *weights, int64_t stride) {
    const int64_t vectors = divide_up(visible, LANES);
    vf largest = vsplat(state->largest), sum = {0};
    /* Most scores need neither a cap nor a mask. */
    const int64_t plain = cap || bias || passed > 0 ? 0 : visible / LANES;
    for (int64_t i = 0; i < plain * LANES; i += LANES) {
        const vf v = vload(scores + i) * (vload(scales + i) * factor);
        vstore(scores + i, v);
        largest = vmax(largest, v);
    }
    for (int64_t i = plain; i < vectors; i++) {
        vf v = vload(scores + i * LANES) * (vload(scales + i * LANES) * factor);
        if (cap) v = vtanh(v * (1 / cap)) * cap;
        if (bias) v += vget(bias + i * LANES, least(LANES, visible - i * LANES));
        if (i * LANES < passed)
            v = vselect(vlane_numbers() < (int)least(LANES, passed - i * LANES), vsplat(-INFINITY),
                        v);
        if (i == visible / LANES)
            v = vselect(vlane_numbers() < (int)(visible % LANES), v, vsplat(-INFINITY));
        vstore(scores + i * LANES, v);
        largest = vmax(largest, v);
    }
    const float peak = vlargest(largest), correction = exponential(state->largest - peak);
    for (int64_t i = 0; i < vectors; i++) {
        const vf v = vexp_bounded(vload(scores + i * LANES) - peak);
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
