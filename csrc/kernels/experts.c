/* A mixture of experts: chooses each token's experts, steers products to them, mixes the results.
 *
 * A pair is a token and one of its experts. A visit is one expert's product with some of its pairs.
 */
#include "kernels/common.h"

enum { SCORED_AT_ONCE = 4, MOST_EXPERTS = 4096 };

static int score_experts(const void *context, int64_t first, int64_t end);
static int choose_experts(const void *context, int64_t first, int64_t end);
static int mix_rows(const void *context, int64_t first, int64_t end);

/* Gives each row its `top` likeliest experts, in that order, and their probabilities. A row of
 * zeros, as padding is, gets -1 for each. `scores` is room for [rows][experts]. */
PM_KERNEL(route, const float *x; int64_t x_stride; int64_t rows; int64_t width; const float *router;
          int64_t experts; int64_t top; int64_t normalises; float *scores; int32_t *chosen;
          float *weights;) {
    if (a->top < 1 || a->top > least(a->experts, MOST_EXPERTS)) return -EINVAL;
    share(a->experts, SCORED_AT_ONCE, 4 * a->rows * a->width, score_experts, a);
    return share(a->rows, 1, 8 * a->top * a->experts, choose_experts, a);
}

/* Each sum has one order, so a row's choice doesn't depend on the other rows. */
static int score_experts(const void *context, int64_t first, int64_t end) {
    const route_args *a = context;
    for (; first < end; first += SCORED_AT_ONCE) {
        const float *router[SCORED_AT_ONCE];
        for (int e = 0; e < SCORED_AT_ONCE; e++)
            router[e] = a->router + least(first + e, end - 1) * a->width;
        for (int64_t row = 0; row < a->rows; row++) {
            const float *x = row_at(a->x, row, a->x_stride);
            vf sums[SCORED_AT_ONCE] = {0};
            EACH_VECTOR(a->width, {
                const vf v = vget(x + i, n);
                unrolled_for (int e = 0; e < SCORED_AT_ONCE; e++)
                    sums[e] = vfma(v, vget(router[e] + i, n), sums[e]);
            });
            for (int e = 0; e < least(SCORED_AT_ONCE, end - first); e++)
                a->scores[row * a->experts + first + e] = vsum(sums[e]);
        }
    }
    return 0;
}

static bool is_zero(const float *x, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (x[i] != 0) return false;
    return true;
}

static void choose_for_row(const route_args *a, int64_t row) {
    const float *scores = a->scores + row * a->experts;
    int32_t chosen[MOST_EXPERTS];
    chosen[0] = 0;
    float *weights = a->weights + row * a->top, all = 0, kept = 0;
    /* An insertion sort of the best so far. Of equals, the lower number wins. */
    for (int64_t expert = 0; expert < a->experts; expert++) {
        int64_t at = least(expert, a->top);
        for (; at > 0 && scores[expert] > scores[chosen[at - 1]]; at--)
            if (at < a->top) chosen[at] = chosen[at - 1];
        if (at < a->top) chosen[at] = expert;
    }
    const float peak = scores[chosen[0]];
    for (int64_t expert = 0; expert < a->experts; expert++) all += expf(scores[expert] - peak);
    for (int64_t i = 0; i < a->top; i++) kept += weights[i] = expf(scores[chosen[i]] - peak);
    const float total = a->normalises && !isnan(all) ? kept : all;
    for (int64_t i = 0; i < a->top; i++) weights[i] /= total;
    const bool is_padding = is_zero(row_at(a->x, row, a->x_stride), a->width);
    for (int64_t i = 0; i < a->top; i++) a->chosen[row * a->top + i] = is_padding ? -1 : chosen[i];
}

static int choose_experts(const void *context, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row++) choose_for_row(context, row);
    return 0;
}

/* Adds up each row's `top` results, times their weights. */
PM_KERNEL(mix, const float *x; const float *weights; int64_t rows; int64_t top; int64_t width;
          float *out;) {
    return share(a->rows, 1, 4 * a->top * a->width, mix_rows, a);
}

static int mix_rows(const void *context, int64_t first, int64_t end) {
    const mix_args *a = context;
    for (int64_t row = first; row < end; row++) {
        const float *x = a->x + row * a->top * a->width, *weights = a->weights + row * a->top;
        EACH_VECTOR(a->width, {
            vf sum = {0};
            for (int64_t j = 0; j < a->top; j++)
                sum = vfma(vget(x + j * a->width + i, n), vsplat(weights[j]), sum);
            vput(a->out + row * a->width + i, n, sum);
        });
    }
    return 0;
}

/* What a step may be told of a visit: its expert, where its pairs start in the sorted order, their
 * count, and that count padded. `compiler/lower/experts.py` numbers them alike. */
enum { EXPERT, FIRST, COUNT, PADDED, VISIT_FIELDS };

typedef struct {
    pm_list waves;
    const int64_t *next; /* the visit with which the next wave starts */
} itinerary;

/* Sorts the pairs by expert, and cuts them into visits of at most `visit_rows` pairs. `sources`
 * gets the row of A of each, and `places` its row of `out`. A pair whose expert is -1 gets zeros.
 *
 * Body i of the `Each` step makes wave_sizes[i] visits. Those sizes fall, and waves are listed in
 * `numbers` until no visit is left. `visits` and `numbers` have room for a visit for each pair. */
PM_KERNEL(plan_visits, const int32_t *chosen; int64_t pairs; int64_t pairs_per_source;
          int64_t experts; int64_t visit_rows; int64_t least_rows; const int64_t *wave_sizes;
          int64_t wave_kinds; int32_t *sources; int32_t *places; int64_t *visits; int64_t *numbers;
          void *itinerary; float *out; int64_t columns;) {
    int64_t *ends = pm_scratch((a->experts + 1) * sizeof *ends), count = 0;
    if (!ends) return -ENOMEM;
    memset(ends, 0, (a->experts + 1) * sizeof *ends);
    /* The choices may lie in memory that a daemon's client can write, so each is read once. */
    int64_t *experts = a->numbers;
    for (int64_t pair = 0; pair < a->pairs; pair++) {
        const int64_t expert = experts[pair] = a->chosen[pair];
        if (expert < -1 || expert >= a->experts) return -EDOM;
        if (expert < 0)
            memset(a->out + pair * a->columns, 0, a->columns * sizeof(float));
        else
            ends[expert + 1]++;
    }
    for (int64_t expert = 0; expert < a->experts; expert++) {
        ends[expert + 1] += ends[expert];
        for (int64_t first = ends[expert]; first < ends[expert + 1]; first += a->visit_rows) {
            const int64_t rows = least(a->visit_rows, ends[expert + 1] - first);
            const int64_t visit[VISIT_FIELDS] = {expert, first, rows, most(rows, a->least_rows)};
            memcpy(a->visits + VISIT_FIELDS * count++, visit, sizeof visit);
        }
    }
    for (int64_t pair = 0; pair < a->pairs; pair++) {
        if (experts[pair] < 0) continue;
        const int64_t at = ends[experts[pair]]++;
        a->sources[at] = pair / a->pairs_per_source;
        a->places[at] = pair;
    }
    itinerary *plan = a->itinerary;
    *plan = (itinerary){{.numbers = a->numbers}, a->visits};
    for (int64_t kind = 0; kind < a->wave_kinds; kind++)
        for (; count >= a->wave_sizes[kind]; count -= a->wave_sizes[kind])
            a->numbers[plan->waves.count++] = kind;
    return count ? -EINVAL : 0;
}

/* A word that gets base + stride * the wave's field number `field`, counted over its visits. A
 * command word keeps its target and its register, and gets that as its value. */
typedef struct {
    uint64_t *word;
    int64_t field, base, stride, is_command;
} aim;

/* Points the steps of a wave at its `visits` visits. */
PM_KERNEL(aim_wave, void *itinerary; int64_t visits; const void *aims; int64_t aim_count;) {
    itinerary *plan = a->itinerary;
    for (const aim *x = a->aims, *end = x + a->aim_count; x < end; x++) {
        const uint64_t value = x->base + x->stride * plan->next[x->field];
        *x->word = x->is_command ? (*x->word & 0xffff00000000ffff) | value << 16 : value;
    }
    plan->next += VISIT_FIELDS * a->visits;
    return 0;
}
