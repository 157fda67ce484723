/* Writes the KV cache, and does the CPU's part of attention whose products run on the NPU.
 *
 * There a product row is g * rows + i, for query row i of head g within a KV head's group.
 */
#include "kernels/pages.h"

#include "kernels/encode.h"
#include "kernels/moves.h"

enum { BLOCK_ROWS = 16 };

static int append_tokens(const void *context, int64_t first, int64_t end);
static int softmax_rows(const void *context, int64_t first, int64_t end);
static int attend_rows(const void *context, int64_t first, int64_t end);

PM_KERNEL(kv_append, const pm_page *const *pages; const int64_t *cursor; const float *k;
          int64_t k_stride; const float *v; int64_t v_stride; int64_t kv_heads; int64_t head_dim;) {
    if (a->head_dim > LARGEST_HEAD) return -EINVAL;
    return share(a->cursor[COUNT], HALF_RUN, 16 * a->kv_heads * a->head_dim, append_tokens, a);
}

/* Returns the scale. */
static float to_halves(const float *x, int64_t count, uint16_t *out) {
    const float scale = scale_for(SCALE, magnitude(SCALE, x, count));
    encode(SCALE, x, count, scale, out);
    return scale;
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

static int append_tokens(const void *context, int64_t first, int64_t end) {
    const kv_append_args *a = context;
    uint16_t key[LARGEST_HEAD] = {0}, value[LARGEST_HEAD] = {0};
    for (int64_t head = 0; head < a->kv_heads; head++) {
        const float *k = a->k + head * a->head_dim, *v = a->v + head * a->head_dim;
        for (int64_t row = first; row < end; row++) {
            const int64_t position = a->cursor[START] + row, token = position % PAGE;
            const pm_page *page = *a->pages + position / PAGE * a->kv_heads + head;
            page->scales[token] = to_halves(row_at(k, row, a->k_stride), a->head_dim, key);
            page->scales[PAGE + token] = to_halves(row_at(v, row, a->v_stride), a->head_dim, value);
            write_token(page, round_up(a->head_dim, HALF_RUN), token, key, value);
        }
    }
    return 0;
}

PM_KERNEL(kv_clear, const pm_page *const *pages; int64_t kv_heads; int64_t head_dim; int64_t page;
          int64_t first;) {
    static const uint16_t zeros[LARGEST_HEAD];
    if (a->head_dim > LARGEST_HEAD || a->first < 0 || a->first > PAGE) return -EINVAL;
    const int64_t depth = round_up(a->head_dim, HALF_RUN), whole = round_up(a->first, HALF_RUN);
    for (int64_t head = 0; head < a->kv_heads; head++) {
        const pm_page *page = *a->pages + a->page * a->kv_heads + head;
        for (int64_t token = a->first; token < whole; token++)
            write_token(page, depth, token, zeros, zeros);
        memset(key_at(page, depth, whole, 0), 0, 2 * (PAGE - whole) * depth);
        for (int64_t dim = 0; dim < depth; dim += HALF_GROUP)
            memset(value_at(page, whole, dim), 0, 2 * (PAGE - whole) * HALF_GROUP);
        for (int64_t token = a->first; token < PAGE; token++)
            page->scales[token] = page->scales[PAGE + token] = 0;
    }
    return 0;
}

/* What softmax_page leaves for attend_page and for the next page. */
typedef struct {
    running_softmax softmax;
    float correction;   /* of the output so far */
    float weight_scale; /* of this page's product */
} row_state;

PM_KERNEL(softmax_page, const pm_page *const *pages; const int64_t *cursor; int64_t skip;
          int64_t causal; int64_t page; int64_t head; int64_t kv_heads; int64_t rows; int64_t group;
          int64_t padded_rows; double scale; const float *q_scales; const pm_piece *scores;
          const pm_piece *weights; float *state;) {
    return share(a->padded_rows, BLOCK_ROWS, 16 * PAGE, softmax_rows, a);
}

static void softmax_row(const softmax_page_args *a, int64_t row, float *scores, uint16_t *out) {
    row_state *state = (row_state *)a->state + row;
    const running_softmax before = a->page ? state->softmax : NO_SCORES;
    *state = (row_state){before, .correction = 1};
    const bool is_padding = row >= a->group * a->rows;
    const int64_t tokens =
        is_padding ? 0 : visible_tokens(a->cursor, a->skip, a->causal, row % a->rows);
    const int64_t visible = most(0, least(PAGE, tokens - a->page * PAGE)),
                  count = round_up(visible, LANES);
    memset(out + count, 0, 2 * (PAGE - count));
    if (!visible) return;
    const pm_page *page = *a->pages + a->page * a->kv_heads + a->head;
    state->correction = weigh_scores(&state->softmax, scores, visible, count, page->scales,
                                     a->q_scales[row] * a->scale, (vf *)scores, 1);
    state->weight_scale = to_halves(scores, count, out);
}

static int softmax_rows(const void *context, int64_t first, int64_t end) {
    const softmax_page_args *a = context;
    _Alignas(CACHE_LINE) float scores[BLOCK_ROWS][PAGE + CACHE_LINE / 4];
    _Alignas(CACHE_LINE) uint16_t weights[BLOCK_ROWS][PAGE];
    const int64_t tokens =
        most(0, least(PAGE, a->cursor[START] + a->cursor[COUNT] - a->page * PAGE));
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

PM_KERNEL(attend_page, const int64_t *cursor; int64_t skip; int64_t page; int64_t rows;
          int64_t group; int64_t head_dim; const pm_piece *products; float *state; float *out;
          int64_t out_stride;) {
    if (a->head_dim > LARGEST_HEAD) return -EINVAL;
    return share(a->group * a->rows, BLOCK_ROWS, 12 * a->head_dim, attend_rows, a);
}

static void attend_row(const attend_page_args *a, int64_t row, const float *product) {
    const row_state state = ((const row_state *)a->state)[row];
    float *out =
        (float *)row_at(a->out, row % a->rows, a->out_stride) + row / a->rows * a->head_dim;
    const bool live = a->skip + row % a->rows < a->cursor[COUNT];
    if (!live || a->page == 0) memset(out, 0, a->head_dim * sizeof(float));
    if (!live) return;
    const bool last = a->page == (a->cursor[START] + a->cursor[COUNT] - 1) / PAGE;
    const float inverse = last ? 1 / state.softmax.sum : 1;
    EACH_VECTOR(a->head_dim, {
        const vf sum =
            vget(out + i, n) * state.correction + vget(product + i, n) * state.weight_scale;
        vput(out + i, n, sum * inverse);
    });
}

static int attend_rows(const void *context, int64_t first, int64_t end) {
    const attend_page_args *a = context;
    _Alignas(CACHE_LINE) float products[BLOCK_ROWS][LARGEST_HEAD + CACHE_LINE / 4];
    for (int64_t row = first; row < end; row += BLOCK_ROWS) {
        const atom_block from = {&a->products->atoms, row, least(BLOCK_ROWS, end - row), 0,
                                 divide_up(a->head_dim * 4, ATOM)};
        read_atoms(&from, products, sizeof products[0]);
        for (int64_t i = 0; i < from.rows; i++) attend_row(a, row + i, products[i]);
    }
    return 0;
}
