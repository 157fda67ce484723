/* Writes the KV cache, and does the CPU's part of attention whose products run on the NPU.
 *
 * There a product row is g * rows + i, for query row i of head g within a KV head's group.
 */
#include "kernels/pages.h"

#include "kernels/encode.h"
#include "kernels/moves.h"

enum { BLOCK_ROWS = 16 };

static int append_pages(const void *context, int64_t first, int64_t end);
static int softmax_rows(const void *context, int64_t first, int64_t end);
static int attend_rows(const void *context, int64_t first, int64_t end);

/* The queries show which elements of the keys are outliers. With `one_run` these are all the
 * queries that the keys will meet; otherwise each token's own query stands for the later ones. */
PM_KERNEL(kv_append, const pm_sequence *const *batch; int64_t layer; const float *k;
          int64_t k_stride; const float *v; int64_t v_stride; int64_t kv_heads; int64_t head_dim;
          const float *q; int64_t q_stride; int64_t group; int64_t skip; int64_t one_run;
          double scale;) {
    if (a->head_dim > LARGEST_HEAD) return -EINVAL;
    for (const pm_sequence *s = *a->batch; s->cursor[COUNT]; s++) {
        kv_append_args own = *a;
        own.batch = &s;
        own.q = (const float *)row_at(a->q, s->row, a->q_stride);
        own.k = (const float *)row_at(a->k, s->row, a->k_stride);
        own.v = (const float *)row_at(a->v, s->row, a->v_stride);
        const int64_t start = s->cursor[START], count = s->cursor[COUNT];
        const int64_t pages = (start + count - 1) / PAGE - start / PAGE + 1;
        share(pages * a->kv_heads, 1, 16 * least(count, PAGE) * a->head_dim, append_pages, &own);
    }
    return 0;
}

static void write_token(const pm_page *page, int64_t depth, int64_t token, const uint16_t *key,
                        const uint16_t *value) {
    for (int64_t dim = 0; dim < depth; dim += HALF_RUN)
        memcpy(key_at(page, depth, token, dim), key + dim, 2 * HALF_RUN);
    for (int64_t dim = 0; dim < depth; dim += HALF_GROUP) {
        uint16_t *out = (uint16_t *)value_at(page, token, dim);
        unrolled_for (int i = 0; i < HALF_GROUP; i++) out[i * HALF_RUN] = value[dim + i];
    }
}

/* The largest finite magnitude in each dimension, over some rows of a KV head's queries. */
static void find_reach(const kv_append_args *a, int64_t head, int64_t first, int64_t end,
                       float *reach) {
    memset(reach, 0, a->head_dim * sizeof(float));
    for (int64_t row = first; row < end; row++) {
        const float *q = row_at(a->q + head * a->group * a->head_dim, row, a->q_stride);
        for (int64_t member = 0; member < a->group; member++, q += a->head_dim)
            EACH_VECTOR(a->head_dim, {
                const vf v = vabs(vget(q + i, n));
                vput(reach + i, n, vmax(vget(reach + i, n), vselect(v < INFINITY, v, (vf){0})));
            });
    }
}

/* Drops the notes on tokens that are about to be written again. */
static void forget_from(page_notes *notes, int64_t token, int64_t head_dim) {
    if (token == 0 && notes->has_outliers) notes->has_outliers = false;
    if (!notes->has_spoilt) return;
    notes->has_spoilt = false;
    for (int64_t dim = 0; dim < head_dim; dim++) {
        if (notes->spoilt[dim] <= PAGE - token) notes->spoilt[dim] = 0;
        notes->has_spoilt |= notes->spoilt[dim] > 0;
    }
}

static void note_spoilt(page_notes *notes, int64_t token, const float *v, int64_t head_dim,
                        uint16_t *value) {
    notes->has_spoilt = true;
    for (int64_t dim = 0; dim < head_dim; dim++) {
        if (isfinite(v[dim])) continue;
        value[dim] = 0;
        notes->spoilt[dim] = most(notes->spoilt[dim], PAGE - token);
    }
}

/* Appends the run's rows from `first` to `end`, which all fall into one page. */
static void append_rows(const kv_append_args *a, const pm_page *page, int64_t head, int64_t first,
                        int64_t end) {
    const int64_t width = a->head_dim, queries = a->group * width;
    uint16_t key[LARGEST_HEAD] = {0}, value[LARGEST_HEAD] = {0};
    float reach[LARGEST_HEAD];
    const int64_t *cursor = (*a->batch)->cursor;
    if (a->one_run) find_reach(a, head, 0, cursor[COUNT] - a->skip, reach);
    float q_top = a->one_run ? magnitude(SCALE, reach, width) : 0;
    int64_t token = (cursor[START] + first) % PAGE;
    if (head == 0) *page->unsynced = 1;
    forget_from(page->notes, token, width);
    for (int64_t row = first; row < end; row++, token++) {
        const float *k = row_at(a->k + head * width, row, a->k_stride);
        const float *v = row_at(a->v + head * width, row, a->v_stride);
        const float k_top = magnitude(QUANTIZE, k, width), v_top = magnitude(QUANTIZE, v, width);
        /* The scale of a key that isn't finite turns its scores into NaN. */
        const float k_scale = isinf(k_top) ? NAN : scale_for(SCALE, k_top);
        const float v_scale = scale_for(SCALE, isinf(v_top) ? magnitude(SCALE, v, width) : v_top);
        page->scales[token] = k_scale;
        page->scales[PAGE + token] = v_scale;
        encode(SCALE, k, width, k_scale, key);
        encode(SCALE, v, width, v_scale, value);
        if (isinf(v_top)) note_spoilt(page->notes, token, v, width, value);
        write_token(page, round_up(width, HALF_RUN), token, key, value);

        if (!a->one_run)
            q_top = magnitude(SCALE, row_at(a->q + head * queries, row, a->q_stride), queries);
        if (!page->notes->has_outliers && !may_have_outliers(k_top, q_top, a->scale)) continue;
        if (!a->one_run) find_reach(a, head, row, row + 1, reach);
        note_outliers(page, token, k, reach, width, a->scale);
    }
}

static int append_pages(const void *context, int64_t first, int64_t end) {
    const kv_append_args *a = context;
    const pm_sequence *s = *a->batch;
    const int64_t start = s->cursor[START];
    for (int64_t index = first; index < end; index++) {
        const int64_t page = start / PAGE + index / a->kv_heads, head = index % a->kv_heads;
        append_rows(a, s->pages[page] + a->layer * a->kv_heads + head, head,
                    most(0, page * PAGE - start),
                    least(s->cursor[COUNT], (page + 1) * PAGE - start));
    }
    return 0;
}

/* Copies `count` heads' pages. Of their notes it touches only what is in use. */
PM_KERNEL(kv_copy, const pm_page *pages; const pm_page *out; int64_t count; int64_t head_dim;) {
    if (a->head_dim > LARGEST_HEAD) return -EINVAL;
    const int64_t bytes = 2 * PAGE * round_up(a->head_dim, HALF_RUN);
    for (const pm_page *from = a->pages, *to = a->out; to < a->out + a->count; from++, to++) {
        const page_notes *notes = from->notes;
        *to->unsynced = 1;
        memmove(to->keys, from->keys, bytes);
        memmove(to->values, from->values, bytes);
        memmove(to->scales, from->scales, 2 * PAGE * sizeof(float));
        if (notes->has_outliers || notes->has_spoilt || to->notes->has_outliers ||
            to->notes->has_spoilt)
            memmove(to->notes, notes, sizeof *notes);
        for (int64_t dim = 0; notes->has_outliers && dim < a->head_dim; dim++)
            if (notes->largest[dim] > 0)
                memmove(to->notes->outliers[dim], notes->outliers[dim], sizeof *notes->outliers);
    }
    return 0;
}

/* What softmax_page leaves for attend_page and for the next page. */
typedef struct {
    running_softmax softmax;
    float correction;   /* of the output so far */
    float weight_scale; /* of this page's product */
} row_state;

/* As `point_at_rows` writes it. */
typedef struct {
    const float *base;
    int64_t stride;
} query_rows;

/* `page` is that of KV head `head`, and `number` says which of its sequence's pages it is. */
PM_KERNEL(softmax_page, const pm_page *page; const int64_t *number; const int64_t *cursor;
          int64_t skip; int64_t causal; int64_t head; int64_t rows; int64_t group;
          int64_t padded_rows; double scale; const float *q_scales; const pm_piece *scores;
          const pm_piece *weights; float *state; const query_rows *q; int64_t head_dim;
          int64_t window; double cap;) {
    return share(a->padded_rows, BLOCK_ROWS, 16 * PAGE, softmax_rows, a);
}

static const float *query_of(const softmax_page_args *a, int64_t row) {
    const int64_t head = a->head * a->group + row / a->rows;
    return row_at(a->q->base + head * a->head_dim, row % a->rows, a->q->stride);
}

static void softmax_row(const softmax_page_args *a, int64_t row, float *scores, uint16_t *out) {
    row_state *state = (row_state *)a->state + row;
    const running_softmax before = *a->number ? state->softmax : NO_SCORES;
    *state = (row_state){before, .correction = 1};
    const bool is_padding = row >= a->group * a->rows;
    const int64_t tokens =
        is_padding ? 0 : visible_tokens(a->cursor, a->skip, a->causal, row % a->rows);
    const int64_t visible = most(0, least(PAGE, tokens - *a->number * PAGE)),
                  count = round_up(visible, LANES);
    memset(out + count, 0, 2 * (PAGE - count));
    if (!visible) return;
    const pm_page *page = a->page;
    if (page->notes->has_outliers)
        mend_scores(page, 0, count, query_of(a, row), a->q_scales[row], a->head_dim, a->scale,
                    scores);
    const int64_t passed = passed_tokens(tokens, a->window) - *a->number * PAGE;
    state->correction = weigh_scores(&state->softmax, scores, passed, visible, count, page->scales,
                                     a->q_scales[row] * a->scale, a->cap, (vf *)scores, 1);
    state->weight_scale = scale_for(SCALE, magnitude(SCALE, scores, count));
    encode(SCALE, scores, count, state->weight_scale, out);
    /* A board makes finite scores of a query that isn't finite. */
    if (*a->number == 0 && isinf(magnitude(QUANTIZE, query_of(a, row), a->head_dim)))
        state->softmax.sum = NAN;
}

static int softmax_rows(const void *context, int64_t first, int64_t end) {
    const softmax_page_args *a = context;
    _Alignas(CACHE_LINE) float scores[BLOCK_ROWS][PAGE + CACHE_LINE / 4];
    _Alignas(CACHE_LINE) uint16_t weights[BLOCK_ROWS][PAGE];
    const int64_t tokens =
        most(0, least(PAGE, a->cursor[START] + a->cursor[COUNT] - *a->number * PAGE));
    for (int64_t row = first; row < end; row += BLOCK_ROWS) {
        const int64_t rows = least(BLOCK_ROWS, end - row);
        const atom_block from = {&a->scores->atoms, row, rows, 0,
                                 round_up(tokens, LANES) * 4 / ATOM};
        const atom_block to = {&a->weights->atoms, row, rows, 0, PAGE * 2 / ATOM};
        read_atoms(&from, scores, sizeof scores[0]);
        for (int64_t i = 0; i < rows; i++) softmax_row(a, row + i, scores[i], weights[i]);
        write_atoms(&to, weights, sizeof weights[0]);
    }
    return 0;
}

PM_KERNEL(attend_page, const pm_page *page; const int64_t *number; const int64_t *cursor;
          int64_t skip; int64_t causal; int64_t rows; int64_t group; int64_t head_dim;
          const pm_piece *products; float *state; float *out; int64_t out_stride; int64_t window;) {
    if (a->head_dim > LARGEST_HEAD) return -EINVAL;
    return share(a->group * a->rows, BLOCK_ROWS, 12 * a->head_dim, attend_rows, a);
}

static void attend_row(const attend_page_args *a, int64_t row, const float *product) {
    const row_state state = ((const row_state *)a->state)[row];
    float *out =
        (float *)row_at(a->out, row % a->rows, a->out_stride) + row / a->rows * a->head_dim;
    const bool live = a->skip + row % a->rows < a->cursor[COUNT];
    if (!live || *a->number == 0) memset(out, 0, a->head_dim * sizeof(float));
    if (!live) return;
    const bool last = *a->number == (a->cursor[START] + a->cursor[COUNT] - 1) / PAGE;
    const float inverse = last ? 1 / state.softmax.sum : 1;
    EACH_VECTOR(a->head_dim, {
        const vf sum =
            vget(out + i, n) * state.correction + vget(product + i, n) * state.weight_scale;
        vput(out + i, n, sum * inverse);
    });
}

static int attend_rows(const void *context, int64_t first, int64_t end) {
    const attend_page_args *a = context;
    const pm_page *page = a->page;
    _Alignas(CACHE_LINE) float products[BLOCK_ROWS][LARGEST_HEAD + CACHE_LINE / 4];
    for (int64_t row = first; row < end; row += BLOCK_ROWS) {
        const atom_block from = {&a->products->atoms, row, least(BLOCK_ROWS, end - row), 0,
                                 divide_up(a->head_dim * 4, ATOM)};
        read_atoms(&from, products, sizeof products[0]);
        for (int64_t i = 0; page->notes->has_spoilt && i < from.rows; i++) {
            const int64_t seen = visible_tokens(a->cursor, a->skip, a->causal, (row + i) % a->rows);
            if (passed_tokens(seen, a->window) < (*a->number + 1) * PAGE)
                spoil_sums(page, seen - *a->number * PAGE, a->head_dim, products[i]);
        }
        for (int64_t i = 0; i < from.rows; i++) attend_row(a, row + i, products[i]);
    }
    return 0;
}
