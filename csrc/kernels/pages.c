/* Writes the KV cache, in one pass from the sums of the product that made queries, keys and values.
 */
#include "kernels/pages.h"

#include "kernels/encode.h"
#include "kernels/gather.h"
#include "kernels/moves.h"
#include "kernels/rowwise.h"

static int append_pages(const void *context, int64_t first, int64_t end);

/* The queries show which elements of the keys are outliers. With `one_run` these are all the
 * queries that the keys will meet; otherwise each token's own query stands for the later ones.
 *
 * With `q_out`, the queries and keys are first normalised by any weights, and then rotated if
 * `rotary` isn't 0. The finished queries go there. With `sums` too, nothing has written q, k and v:
 * they are columns of a result that would start at `result`. With `walk`, a prompt's queries are
 * also staged for the NPU. */
PM_KERNEL(kv_append, const pm_sequence *const *batch; int64_t layer; const float *k;
          int64_t k_stride; const float *v; int64_t v_stride; int64_t kv_heads; int64_t head_dim;
          const float *q; int64_t q_stride; int64_t group; int64_t skip; int64_t one_run;
          double scale; float *q_out; const pm_sums *sums; const float *result; const float *q_norm;
          const float *k_norm; double eps; const float *cos; const float *sin; int64_t rotary;
          const void *walk;) {
    if (a->head_dim > LARGEST_HEAD || a->rotary > a->head_dim) return -EINVAL;
    if (a->q_out && (a->one_run || a->skip)) return -EINVAL;
    const int64_t cost = (a->q_out || a->walk ? 32 + 16 * a->group : 16) * a->head_dim;
    for (const pm_sequence *s = *a->batch; s->cursor[COUNT]; s++) {
        kv_append_args own = *a;
        own.batch = &s;
        const int64_t start = s->cursor[START], count = s->cursor[COUNT];
        const int64_t pages = (start + count - 1) / PAGE - start / PAGE + 1;
        share(pages * a->kv_heads, 1, least(count, PAGE) * cost, append_pages, &own);
    }
    return 0;
}

/* Some rows of one or more heads. */
typedef struct {
    const float *base;
    int64_t stride;
} head_rows;

INLINE const float *row_of(head_rows x, int64_t row) { return row_at(x.base, row, x.stride); }

/* Finishes rows of `heads` heads, whose first row in the run is `row`, and says where they lie. */
static head_rows prepare(const kv_append_args *a, head_rows x, int64_t row, int64_t rows,
                         int64_t heads, const float *norm, int64_t rotary, float *out,
                         int64_t pitch) {
    const int64_t width = a->head_dim, half = rotary / 2;
    if (a->sums) gather_block(a->sums, row, rows, x.base - a->result, heads * width, out, pitch);
    x = a->sums ? (head_rows){out, pitch} : (head_rows){row_of(x, row), x.stride};
    if (!a->q_out) return x;
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t column = 0; column < heads * width; column += width) {
            const float *from = row_of(x, i) + column;
            float *to = row_at(out + column, i, pitch);
            if (norm) normalise_row(from, norm, a->eps, width, to);
            turn_row(norm ? to : from, a->cos + (row + i) * half, a->sin + (row + i) * half, half,
                     width, to);
        }
    }
    return (head_rows){out, pitch};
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
static void find_reach(const kv_append_args *a, head_rows queries, int64_t rows, float *reach) {
    memset(reach, 0, a->head_dim * sizeof(float));
    for (int64_t row = 0; row < rows; row++) {
        const float *q = row_of(queries, row);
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

/* Returns the key's largest magnitude. */
static float append_token(const pm_page *page, int64_t token, const float *k, const float *v,
                          int64_t width) {
    uint16_t key[LARGEST_HEAD], value[LARGEST_HEAD];
    const int64_t depth = round_up(width, HALF_RUN);
    const float k_top = magnitude(QUANTIZE, k, width), v_top = magnitude(QUANTIZE, v, width);
    /* The scale of a key that isn't finite turns its scores into NaN. */
    const float k_scale = isinf(k_top) ? NAN : scale_for(SCALE, k_top);
    const float v_scale = scale_for(SCALE, isinf(v_top) ? magnitude(SCALE, v, width) : v_top);
    page->scales[token] = k_scale;
    page->scales[PAGE + token] = v_scale;
    encode(SCALE, k, width, k_scale, key);
    encode(SCALE, v, width, v_scale, value);
    for (int64_t dim = width; dim < depth; dim++) key[dim] = value[dim] = 0;
    if (isinf(v_top)) note_spoilt(page->notes, token, v, width, value);
    write_token(page, depth, token, key, value);
    return k_top;
}

/* Appends a sequence's rows from `first` to `end`, which all fall into one page. */
static void append_rows(const kv_append_args *a, const pm_page *page, int64_t head, int64_t first,
                        int64_t end) {
    _Alignas(CACHE_LINE) float keys[HEAD_ROWS * LARGEST_HEAD], values[HEAD_ROWS * LARGEST_HEAD];
    const pm_sequence *s = *a->batch;
    const int64_t width = a->head_dim, queries = a->group * width;
    const head_rows all_q = {a->q + head * queries, a->q_stride},
                    all_k = {a->k + head * width, a->k_stride},
                    all_v = {a->v + head * width, a->v_stride};
    const int64_t pitch = width * sizeof(float), q_pitch = a->kv_heads * a->group * pitch;
    float reach[LARGEST_HEAD];
    if (a->one_run) find_reach(a, all_q, s->cursor[COUNT] - a->skip, reach);
    float q_top = a->one_run ? magnitude(SCALE, reach, width) : 0;
    int64_t token = (s->cursor[START] + first) % PAGE;
    if (head == 0) *page->unsynced = 1;
    forget_from(page->notes, token, width);
    for (int64_t row = s->row + first; row < s->row + end; row += HEAD_ROWS) {
        const int64_t rows = least(HEAD_ROWS, s->row + end - row);
        float *q_out = a->q_out ? row_at(a->q_out + head * queries, row, q_pitch) : NULL;
        const head_rows q =
            prepare(a, all_q, row, rows, a->group, a->q_norm, a->rotary, q_out, q_pitch);
        const head_rows k = prepare(a, all_k, row, rows, 1, a->k_norm, a->rotary, keys, pitch);
        const head_rows v = prepare(a, all_v, row, rows, 1, NULL, 0, values, pitch);
        for (int64_t i = 0; a->walk && s->is_prompt == 1 && i < a->group; i++)
            stage_queries(a->walk, head * a->group + i, row, rows);
        for (int64_t i = 0; i < rows; i++, token++) {
            const float k_top = append_token(page, token, row_of(k, i), row_of(v, i), width);
            if (!a->one_run) q_top = magnitude(SCALE, row_of(q, i), queries);
            if (!page->notes->has_outliers && !may_have_outliers(k_top, q_top, a->scale)) continue;
            if (!a->one_run) find_reach(a, (head_rows){row_of(q, i), 0}, 1, reach);
            note_outliers(page, token, row_of(k, i), reach, width, a->scale);
        }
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
