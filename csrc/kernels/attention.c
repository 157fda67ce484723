/* Attention on the CPU, a chunk of tokens at a time, with a running softmax.
 *
 * The query heads that share a KV head are rows of one product, row i * group + g, and both
 * products use the loops of gemm. Threads take blocks of those rows. With few rows they take chunks
 * of tokens instead, whose results are merged in order. Neither depends on the number of threads.
 * By blocks, a row also gets the same bits wherever its prompt was cut.
 */
#include "kernels/multiply.h"
#include "kernels/pages.h"

enum {
    CHUNK = 128,
    FEW_ROWS = 16,
    PROMPT_ROWS = 8, /* a prompt that is padded to so many always goes by blocks */
    ROW_STEP = 12,   /* whole tiles on every instruction set */
    BLOCK_ROWS = 96,
    BLOCK_VALUES = BLOCK_ROWS * 128,
};

static int attend(const void *arguments, const pm_sequence *sequence);

/* Gives zeros to the rows after the last sequence. Rows that aren't a prompt's go one at a time, so
 * a drafted token gets the same bits as a decoded one. */
PM_KERNEL(attention, const pm_sequence *const *batch; int64_t layer; int64_t skips_prompt;
          int64_t skip; int64_t causal; const float *q; int64_t q_stride; int64_t rows;
          int64_t heads; int64_t kv_heads; int64_t head_dim; double scale; float *out;
          int64_t window; double cap; const float *bias; int64_t bias_row_stride;
          int64_t bias_head_stride;) {
    if (a->head_dim < 1 || a->head_dim > LARGEST_HEAD || a->kv_heads < 1 || a->heads % a->kv_heads)
        return -EINVAL;
    const pm_sequence *s = *a->batch;
    for (int error; s->cursor[COUNT]; s++) {
        if (s->is_prompt > a->skips_prompt && (error = attend(a, s))) return error;
        for (int64_t i = 0; !s->is_prompt && i < s->cursor[COUNT]; i++) {
            const pm_sequence token = {{s->cursor[START] + i, 1}, s->row + i, .pages = s->pages};
            if ((error = attend(a, &token))) return error;
        }
    }
    const int64_t live = most(0, least(a->rows, s->row - a->skip)), width = a->heads * a->head_dim;
    memset(a->out + live * width, 0, (a->rows - live) * width * sizeof(float));
    return 0;
}

typedef struct {
    const attention_args *a;
    const pm_sequence *sequence;
    int64_t group, depth;
    int64_t rows; /* the live ones of a product */
    int64_t block_rows, chunks;
    int64_t first_chunk;     /* of few rows: the earlier ones have left the window */
    running_softmax *states; /* of few rows: [KV head][chunk][row] */
    float *sums;             /* likewise, `depth` each */
} plan;

/* Some rows of one KV head's product. */
typedef struct {
    int64_t head, row, rows;
    running_softmax *states;
    float *sums;
    int64_t visible[BLOCK_ROWS];
    vf queries[BLOCK_VALUES / LANES];
} block;

INLINE vf *tile_row(vf *tiles, int64_t row, int64_t width) {
    return tiles + row / TILE_ROWS * TILE_ROWS * (width / LANES) + row % TILE_ROWS;
}

/* Where a product row's head starts within its row of q or out. */
static int64_t column_of(const plan *p, int64_t head, int64_t row) {
    return (head * p->group + row % p->group) * p->a->head_dim;
}

static int64_t row_of(const plan *p, int64_t row) { return p->sequence->row + row / p->group; }

static const float *query_of(const plan *p, int64_t head, int64_t row) {
    return row_at(p->a->q + column_of(p, head, row), row_of(p, row), p->a->q_stride);
}

static void begin_block(const plan *p, block *b) {
    const attention_args *a = p->a;
    memset(b->queries, 0, round_up(b->rows, TILE_ROWS) * p->depth * sizeof(float));
    memset(b->sums, 0, round_up(b->rows, 2) * p->depth * sizeof(float));
    for (int64_t row = 0; row < b->rows; row++) {
        const int64_t query = (b->row + row) / p->group;
        const float *q = query_of(p, b->head, b->row + row);
        vf *out = tile_row(b->queries, row, p->depth);
        EACH_VECTOR(a->head_dim, out[i / LANES * TILE_ROWS] = vget(q + i, n));
        b->visible[row] = visible_tokens(p->sequence->cursor, a->skip, a->causal, query);
        b->states[row] = NO_SCORES;
    }
}

/* Adds PANEL columns of tiles times weights to `sums`, or stores them. Only the first `live` of the
 * weights' rows count: a token that was never appended may hold NaN, which no zero would cancel. */
static void multiply(const plan *p, int64_t rows, const vf *tiles, int64_t depth,
                     const char *weights, int64_t live, float *sums, int64_t pitch,
                     bool accumulate) {
    vf panel[LARGEST_HEAD * PANEL_VECTORS];
    const int64_t runs = divide_up(live, HALF_RUN), dead = runs * HALF_RUN - live;
    if (rows > STREAM_ROWS || !p->chunks) {
        pack_panel(PM_FLOAT16, weights, runs, panel);
        memset(panel + live * PANEL_VECTORS, 0, dead * PANEL * sizeof(float));
        multiply_panel(PM_FLOAT16, rows, tiles, depth / LANES * TILE_ROWS, panel,
                       divide_up(live, LANES), sums, pitch, accumulate);
        return;
    }
    if (dead) {
        weights = memcpy(panel, weights, 2 * runs * HALF_RUN * PANEL);
        for (int column = 0; column < PANEL; column++)
            memset(half_at(panel, depth, live, column), 0, 2 * dead);
    }
    stream_rows(PM_FLOAT16, rows, tiles, weights, runs, sums, pitch, accumulate);
}

static void attend_chunk(const plan *p, block *b, int64_t first) {
    _Alignas(CACHE_LINE) float scores[BLOCK_ROWS][CHUNK];
    vf weights[BLOCK_ROWS * CHUNK / LANES];
    const pm_page *page = p->sequence->pages[first / PAGE] + p->a->layer * p->a->kv_heads + b->head;
    const int64_t token = first % PAGE, tokens = least(CHUNK, b->visible[b->rows - 1] - first);
    for (int64_t i = 0; i < tokens; i += PANEL)
        multiply(p, b->rows, b->queries, p->depth, key_at(page, p->depth, token + i, 0), p->depth,
                 &scores[0][i], CHUNK, false);
    for (int64_t row = 0; row < b->rows; row++) {
        const int64_t visible = most(0, least(tokens, b->visible[row] - first));
        if (page->notes->has_outliers)
            mend_scores(page, token, visible, query_of(p, b->head, b->row + row), 0, p->a->head_dim,
                        p->a->scale, scores[row]);
        const float *bias =
            bias_at(p->a->bias, row_of(p, b->row + row), p->a->bias_row_stride,
                    b->head * p->group + (b->row + row) % p->group, p->a->bias_head_stride, first);
        const float correction = weigh_scores(
            &b->states[row], scores[row], passed_tokens(b->visible[row], p->a->window) - first,
            visible, round_up(tokens, HALF_RUN), page->scales + token, p->a->scale, p->a->cap, bias,
            tile_row(weights, row, CHUNK), TILE_ROWS);
        float *sums = b->sums + row * p->depth;
        for (int64_t i = 0; correction != 1 && i < p->depth; i += LANES)
            vstore(sums + i, vload(sums + i) * correction);
    }
    for (int64_t i = 0; b->rows % 2 && i < CHUNK / LANES; i++)
        tile_row(weights, b->rows, CHUNK)[i * TILE_ROWS] = (vf){0};
    for (int64_t dim = 0; dim < p->a->head_dim; dim += PANEL)
        multiply(p, b->rows, weights, CHUNK, value_at(page, token, dim), tokens, b->sums + dim,
                 p->depth, true);
    for (int64_t row = 0; page->notes->has_spoilt && row < b->rows; row++)
        if (passed_tokens(b->visible[row], p->a->window) < first + CHUNK)
            spoil_sums(page, b->visible[row] - first + token, p->a->head_dim,
                       b->sums + row * p->depth);
}

static void write_row(const plan *p, int64_t head, int64_t row, const float *sums, float total) {
    const attention_args *a = p->a;
    float *out = a->out + row_of(p, row) * a->heads * a->head_dim + column_of(p, head, row);
    EACH_VECTOR(a->head_dim, vput(out + i, n, vget(sums + i, n) * (1 / total)));
}

static void attend_block(void *context, int64_t index) {
    const plan *p = context;
    _Alignas(CACHE_LINE) float sums[BLOCK_VALUES];
    running_softmax states[BLOCK_ROWS];
    /* The last rows see the most tokens, so they start first. The first block takes the odd rows.
     */
    const int64_t end = p->rows - index / p->a->kv_heads * p->block_rows;
    block b;
    b.head = index % p->a->kv_heads;
    b.rows = least(p->block_rows, end);
    b.row = end - b.rows;
    b.states = states;
    b.sums = sums;
    begin_block(p, &b);
    const int64_t passed = passed_tokens(b.visible[0], p->a->window);
    for (int64_t first = passed - passed % CHUNK; first < b.visible[b.rows - 1]; first += CHUNK)
        attend_chunk(p, &b, first);
    for (int64_t row = 0; row < b.rows; row++)
        write_row(p, b.head, b.row + row, sums + row * p->depth, states[row].sum);
}

static int attend_chunks(const void *context, int64_t first, int64_t end) {
    const plan *p = context;
    for (int64_t index = first; index < end; index++) {
        block b;
        b.head = index / p->chunks;
        b.rows = p->rows;
        b.row = 0;
        b.states = p->states + index * p->block_rows;
        b.sums = p->sums + index * p->block_rows * p->depth;
        begin_block(p, &b);
        attend_chunk(p, &b, (p->first_chunk + index % p->chunks) * CHUNK);
    }
    return 0;
}

static void merge_chunks(const plan *p, int64_t head, int64_t row) {
    const int64_t first = head * p->chunks * p->block_rows + row,
                  end = first + p->chunks * p->block_rows;
    running_softmax all = NO_SCORES;
    for (int64_t at = first; at < end; at += p->block_rows)
        if (p->states[at].largest > all.largest) all.largest = p->states[at].largest;
    float sums[LARGEST_HEAD];
    memset(sums, 0, p->depth * sizeof(float));
    for (int64_t at = first; at < end; at += p->block_rows) {
        const float factor = exponential(p->states[at].largest - all.largest);
        all.sum += p->states[at].sum * factor;
        for (int64_t i = 0; i < p->depth; i++) sums[i] += p->sums[at * p->depth + i] * factor;
    }
    write_row(p, head, row, sums, all.sum);
}

static int attend_few_rows(plan *p, int64_t tokens) {
    const int64_t first_row = visible_tokens(p->sequence->cursor, p->a->skip, p->a->causal, 0);
    p->first_chunk = passed_tokens(first_row, p->a->window) / CHUNK;
    p->chunks = divide_up(tokens, CHUNK) - p->first_chunk;
    p->block_rows = round_up(p->rows, 2);
    const int64_t heads = p->a->kv_heads, partials = heads * p->chunks * p->block_rows;
    p->sums = pm_scratch(partials * (p->depth * sizeof(float) + sizeof(running_softmax)));
    if (!p->sums) return -ENOMEM;
    p->states = (running_softmax *)(p->sums + partials * p->depth);
    share(heads * p->chunks, 1, least(tokens, CHUNK) * p->depth * (4 + 2 * p->rows), attend_chunks,
          p);
    for (int64_t head = 0; head < heads; head++)
        for (int64_t row = 0; row < p->rows; row++) merge_chunks(p, head, row);
    return 0;
}

static int attend(const void *arguments, const pm_sequence *sequence) {
    const attention_args *a = arguments;
    const int64_t *cursor = sequence->cursor;
    const int64_t live = most(0, least(a->rows, cursor[COUNT] - a->skip));
    plan p = {.a = a, .sequence = sequence, .group = a->heads / a->kv_heads};
    p.depth = round_up(a->head_dim, HALF_RUN);
    p.rows = live * p.group;
    if (p.rows == 0) return 0;
    if (p.rows <= FEW_ROWS && !(sequence->is_prompt && a->rows >= PROMPT_ROWS))
        return attend_few_rows(&p, visible_tokens(cursor, a->skip, a->causal, live - 1));
    /* Smaller blocks repack more often, but a short prompt would leave threads idle without them.
     */
    const int64_t wanted = p.rows * a->kv_heads < 12 * BLOCK_ROWS ? BLOCK_ROWS / 2 : BLOCK_ROWS;
    p.block_rows = least(wanted, BLOCK_VALUES / p.depth / ROW_STEP * ROW_STEP);
    pm_parallel(a->kv_heads * divide_up(p.rows, p.block_rows), attend_block, &p);
    return 0;
}
