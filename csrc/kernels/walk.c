/* The CPU's part of attention whose products run on the NPU, for one block of queries.
 *
 * The NPU multiplies the queries by a page's keys, `softmax_page` turns those scores into weights,
 * and the NPU multiplies the weights by the page's values. Each such product waits in a slot, until
 * `merge_pages` adds up several. Row g * rows + i of a KV head's matrices is query row i of head g
 * within its group.
 */
#include "kernels/encode.h"
#include "kernels/moves.h"
#include "kernels/pages.h"

/* What compiler/lower/itinerary.py writes before a run. Pages count from the first that is seen. */
typedef struct {
    pm_list stops;
    int64_t cursor[2];
    const int64_t *pages; /* for each stop, the page that it is about */
    const int64_t *slots; /* for each page */
} itinerary;

/* What a row of a slot's product, and the sum of the earlier ones, must be multiplied by. */
typedef struct {
    float correction, weight_scale;
} factors;

static int stage_rows(const void *context, int64_t first, int64_t end);
static int softmax_rows(const void *context, int64_t first, int64_t end);
static int merge_rows(const void *context, int64_t first, int64_t end);

/* The pages' steps serve every block of every program, and learn from `current` whose turn it is.
 * With `stages` it also writes the queries for the NPU. Pieces, pages and factors are by slot, if
 * they have one, and then by KV head. */
PM_KERNEL(begin_walk, const void **current; const void *itinerary; int64_t stages; const float *q;
          int64_t q_stride; float *out; int64_t out_stride; int64_t rows; int64_t kv_heads;
          int64_t group; int64_t head_dim; int64_t causal; int64_t window; double scale; double cap;
          float *q_scales; void *states; const pm_piece *queries; const pm_piece *scores;
          const pm_piece *weights; const pm_piece *products; const pm_page **pages; void *factors;
          const float *bias; int64_t bias_row_stride; int64_t bias_head_stride;) {
    if (a->head_dim > LARGEST_HEAD) return -EINVAL;
    *a->current = a;
    const int64_t live = ((const itinerary *)a->itinerary)->cursor[COUNT];
    return share(a->stages ? live : 0, HEAD_ROWS, 8 * a->kv_heads * a->group * a->head_dim,
                 stage_rows, a);
}

typedef begin_walk_args walk;

static const float *query_of(const walk *w, int64_t head, int64_t row) {
    return row_at(w->q + head * w->head_dim, row, w->q_stride);
}

void stage_queries(const void *arguments, int64_t head, int64_t row, int64_t rows) {
    const walk *w = arguments;
    _Alignas(CACHE_LINE) uint16_t halves[HEAD_ROWS][LARGEST_HEAD + CACHE_LINE / 2];
    const int64_t width = w->head_dim, depth = round_up(width, HALF_RUN);
    for (int64_t i = 0; i < rows; i++) {
        const float *q = query_of(w, head, row + i);
        const int64_t at = head * w->rows + row + i;
        const float top = magnitude(QUANTIZE, q, width);
        const float scale = scale_for(SCALE, isinf(top) ? magnitude(SCALE, q, width) : top);
        running_softmax *state = (running_softmax *)w->states + at;
        *state = NO_SCORES;
        if (isinf(top)) state->sum = NAN; /* a board makes finite scores of such a query */
        w->q_scales[at] = scale;
        encode(SCALE, q, width, scale, halves[i]);
        memset(halves[i] + width, 0, 2 * (depth - width));
    }
    const atom_block to = {&w->queries[head / w->group].atoms, head % w->group * w->rows + row,
                           rows, 0, depth * 2 / ATOM};
    write_atoms(&to, halves, sizeof *halves);
}

static int stage_rows(const void *context, int64_t first, int64_t end) {
    const walk *w = context;
    for (int64_t row = first; row < end; row += HEAD_ROWS)
        for (int64_t head = 0; head < w->kv_heads * w->group; head++)
            stage_queries(w, head, row, least(HEAD_ROWS, end - row));
    return 0;
}

/* Threads take a few query rows of one head at a time. */
static int64_t blocks_of(int64_t rows) { return divide_up(rows, HEAD_ROWS); }

/* For `count` KV heads, every `step`-th from `head` on. `page` is that of KV head 0. */
PM_KERNEL(softmax_page, const walk *const *current; const pm_page *page; int64_t slot; int64_t head;
          int64_t step; int64_t count;) {
    const walk *w = *a->current;
    for (int64_t i = 0, head = a->head; i < a->count; i++, head += a->step)
        w->pages[a->slot * w->kv_heads + head] = a->page + head;
    return share(a->count * w->group * blocks_of(w->rows), 1, 16 * HEAD_ROWS * PAGE, softmax_rows,
                 a);
}

static factors softmax_row(const walk *w, const pm_page *page, int64_t head, int64_t row,
                           float *scores, uint16_t *out) {
    const itinerary *way = w->itinerary;
    const int64_t number = way->pages[way->stops.at], at = head * w->rows + row;
    running_softmax *state = (running_softmax *)w->states + at;
    const int64_t tokens = visible_tokens(way->cursor, 0, w->causal, row);
    const int64_t visible = most(0, least(PAGE, tokens - number * PAGE)),
                  count = round_up(visible, LANES);
    memset(out + count, 0, 2 * (PAGE - count));
    if (!visible) return (factors){1, 0};
    const float *q = query_of(w, head, row);
    if (page->notes->has_outliers)
        mend_scores(page, 0, count, q, w->q_scales[at], w->head_dim, w->scale, scores);
    const int64_t passed = passed_tokens(tokens, w->window) - number * PAGE;
    const float *bias =
        bias_at(w->bias, row, w->bias_row_stride, head, w->bias_head_stride, number * PAGE);
    const float correction =
        weigh_scores(state, scores, passed, visible, count, page->scales,
                     w->q_scales[at] * w->scale, w->cap, bias, (vf *)scores, 1);
    const float weight_scale = scale_for(SCALE, magnitude(SCALE, scores, count));
    encode(SCALE, scores, count, weight_scale, out);
    return (factors){correction, weight_scale};
}

static int softmax_rows(const void *context, int64_t first, int64_t end) {
    const softmax_page_args *a = context;
    const walk *w = *a->current;
    const itinerary *way = w->itinerary;
    _Alignas(CACHE_LINE) float scores[HEAD_ROWS][PAGE + CACHE_LINE / 4];
    _Alignas(CACHE_LINE) uint16_t weights[HEAD_ROWS][PAGE];
    const int64_t blocks = blocks_of(w->rows), before = way->pages[way->stops.at] * PAGE;
    for (int64_t index = first; index < end; index++) {
        const int64_t row = index % blocks * HEAD_ROWS, member = index / blocks % w->group;
        const int64_t kv_head = a->head + index / blocks / w->group * a->step;
        const int64_t head = kv_head * w->group + member, place = a->slot * w->kv_heads + kv_head;
        const int64_t rows = least(HEAD_ROWS, way->cursor[COUNT] - row);
        if (rows <= 0) continue;
        const int64_t seen = visible_tokens(way->cursor, 0, w->causal, row + rows - 1) - before;
        const atom_block from = {&w->scores[place].atoms, member * w->rows + row, rows, 0,
                                 round_up(most(0, least(PAGE, seen)), LANES) * 4 / ATOM};
        const atom_block to = {&w->weights[place].atoms, from.row, rows, 0, PAGE * 2 / ATOM};
        factors *found = (factors *)w->factors + place * w->group * w->rows + from.row;
        read_atoms(&from, scores, sizeof *scores);
        for (int64_t i = 0; i < rows; i++)
            found[i] = softmax_row(w, a->page + kv_head, head, row + i, scores[i], weights[i]);
        write_atoms(&to, weights, sizeof *weights);
    }
    return 0;
}

/* Adds the products of `count` pages, from this stop's on, to the live rows of `out`. The bits
 * don't depend on how the pages are grouped. */
PM_KERNEL(merge_pages, const walk *const *current; int64_t count;) {
    const walk *w = *a->current;
    const int64_t live = ((const itinerary *)w->itinerary)->cursor[COUNT];
    return share(w->kv_heads * w->group * blocks_of(live), 1,
                 12 * HEAD_ROWS * a->count * w->head_dim, merge_rows, a);
}

static void merge_page(const walk *w, int64_t number, int64_t head, int64_t row, int64_t rows) {
    _Alignas(CACHE_LINE) float products[HEAD_ROWS][LARGEST_HEAD + CACHE_LINE / 4];
    const itinerary *way = w->itinerary;
    const int64_t place = way->slots[number] * w->kv_heads + head / w->group, width = w->head_dim;
    const atom_block from = {&w->products[place].atoms, head % w->group * w->rows + row, rows, 0,
                             divide_up(width * 4, ATOM)};
    const factors *f = (const factors *)w->factors + place * w->group * w->rows + from.row;
    const running_softmax *states = (const running_softmax *)w->states + head * w->rows + row;
    const bool is_last = number == (way->cursor[START] + way->cursor[COUNT] - 1) / PAGE;
    read_atoms(&from, products, sizeof *products);
    for (int64_t r = 0; r < rows; r++) {
        const int64_t seen = visible_tokens(way->cursor, 0, w->causal, row + r);
        if (passed_tokens(seen, w->window) < (number + 1) * PAGE)
            spoil_sums(w->pages[place], seen - number * PAGE, width, products[r]);
        float *out = row_at(w->out + head * width, row + r, w->out_stride);
        const float inverse = is_last ? 1 / states[r].sum : 1;
        const factors own = f[r];
        if (number == 0) memset(out, 0, width * sizeof(float));
        EACH_VECTOR(width, {
            const vf sum =
                vget(out + i, n) * own.correction + vget(products[r] + i, n) * own.weight_scale;
            vput(out + i, n, sum * inverse);
        });
    }
}

static int merge_rows(const void *context, int64_t first, int64_t end) {
    const merge_pages_args *a = context;
    const walk *w = *a->current;
    const itinerary *way = w->itinerary;
    const int64_t live = way->cursor[COUNT], blocks = blocks_of(live);
    for (int64_t index = first; index < end; index++) {
        const int64_t row = index % blocks * HEAD_ROWS;
        for (int64_t i = 0; i < a->count; i++)
            merge_page(w, way->pages[way->stops.at] + i, index / blocks, row,
                       least(HEAD_ROWS, live - row));
    }
    return 0;
}
