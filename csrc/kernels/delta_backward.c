/* The gated delta rule, backward, in the terms of delta.h. dX is the gradient of X.
 *
 * A head goes back along its trail, a span at a time. It first finds the span's other states again,
 * which stay in the cache. One thread takes all the heads that share a key head, in order.
 */
#include "kernels/delta.h"

typedef struct {
    delta_inputs in;
    const float *trail, *d_out, *d_final;
    float *d_qkv, *d_g, *d_beta, *d_initial;
} backward_job;

typedef struct {
    delta_chunk c;
    dense past_states, past_u; /* of the span's chunks, one below the other */
    dense d_state, d_out, d_q, d_k;
    dense z;               /* the gradient of beta (V - start K S) */
    dense p, d_p, d_a;     /* d_a holds -dA */
    dense state_t, u_t;
    float d_beta[CHUNK], d_g[CHUNK];
} workspace;

static void take(workspace *w, dense_pool *pool, const delta_inputs *in) {
    delta_take(&w->c, pool, in);
    w->d_state = dense_take(pool, in->key_dim, in->value_dim);
    w->state_t = dense_take(pool, in->value_dim, in->key_dim);
    w->u_t = dense_take(pool, in->value_dim, CHUNK);
    w->d_out = dense_take(pool, CHUNK, in->value_dim);
    w->z = dense_take(pool, CHUNK, in->value_dim);
    w->d_q = dense_take(pool, CHUNK, in->key_dim);
    w->d_k = dense_take(pool, CHUNK, in->key_dim);
    w->p = dense_take(pool, CHUNK, CHUNK);
    w->d_p = dense_take(pool, CHUNK, CHUNK);
    w->d_a = dense_take(pool, CHUNK, CHUNK);
    w->past_states = dense_take(pool, SPAN_CHUNKS * w->c.state.rows, in->value_dim);
    w->past_u = dense_take(pool, SPAN_TOKENS, in->value_dim);
}

/* Points the chunk's S and U at their places among those of its span. */
static void select_chunk(workspace *w, int64_t token) {
    const int64_t chunk = token % SPAN_TOKENS / CHUNK;
    w->c.state.values = dense_row(w->past_states, chunk * w->c.state.rows);
    w->c.u.values = dense_row(w->past_u, chunk * CHUNK);
}

/* Finds S and U for a span's chunks, the last of which starts at token `last`. */
static void replay(workspace *w, const backward_job *job, int64_t index, int64_t last) {
    const delta_inputs *in = &job->in;
    const int64_t first = last - last % SPAN_TOKENS, width = in->value_dim;
    delta_chunk *c = &w->c;
    select_chunk(w, first);
    dense_load(c->state, job->trail + trail_state(in, index, first), width, in->key_dim, width);
    for (int64_t token = first;; token += CHUNK) {
        select_chunk(w, token);
        dense_load(c->u, job->trail + trail_u(in, index, token), width, CHUNK, width);
        if (token == last) return;
        const delta_place at = delta_locate(in, index, token);
        const size_t size = dense_size(c->state);
        c->state.values = memcpy(c->state.values + size, c->state.values, size * sizeof(float));
        delta_load_keys(c, in, &at);
        delta_advance(c);
    }
}

static float row_dot(dense x, dense y, int64_t row) {
    return dot(dense_row(x, row), dense_row(y, row), x.columns);
}

static void add_row(dense out, float factor, dense x, int64_t row) {
    float *sums = dense_row(out, row);
    for (int64_t i = 0; i < x.columns; i += LANES)
        vstore(sums + i, vfma(vload(dense_row(x, row) + i), vsplat(factor), vload(sums + i)));
}

/* dU = P' dOut + end K dS, and Z = (I + A)'^-1 dU. */
static void find_z(workspace *w) {
    delta_chunk *c = &w->c;
    dense_product(c->values, 0, dense_scale(c->keys, c->k, c->end), w->d_state);
    dense_transpose(c->square, delta_scores(w->p, c));
    triangular_product(UPPER_A, c->values, 1, c->square, w->d_out);
    triangular_product(UPPER_A, w->z, 0, dense_transpose(c->square, c->inverse), c->values);
}

/* Starts dK and dg with what reaches the next state. A decay that spans some tokens adds its own
 * gradient, times itself, to the dg of each of them: sums with no cancellation. */
static void through_next_state(workspace *w) {
    delta_chunk *c = &w->c;
    dense_product(w->d_k, 0, c->u, dense_transpose(w->state_t, w->d_state));
    dense_scale(w->d_k, w->d_k, c->end);
    float sum = 0;
    for (int64_t row = 0; row < c->state.rows; row++) sum += row_dot(c->state, w->d_state, row);
    sum *= c->start[CHUNK - 1];
    for (int i = 0; i < CHUNK; i++) {
        w->d_g[i] = sum;
        sum += row_dot(c->k, w->d_k, i);
    }
}

/* Starts dQ and dbeta, and adds to dK and dg, with what was read from the state. */
static void through_state(workspace *w) {
    delta_chunk *c = &w->c;
    dense_transpose(w->state_t, c->state);
    dense_product(w->d_q, 0, w->d_out, w->state_t);
    dense_scale(w->d_q, w->d_q, c->start);
    dense_product(c->keys, 0, w->z, w->state_t);
    float sum = 0;
    for (int i = CHUNK - 1; i >= 0; i--) {
        const float recalled = c->start[i] * row_dot(c->k, c->keys, i);
        w->d_beta[i] = row_dot(w->z, c->v, i) - recalled;
        add_row(w->d_k, -c->beta[i] * c->start[i], c->keys, i);
        sum += row_dot(c->q, w->d_q, i) - c->beta[i] * recalled;
        w->d_g[i] += sum;
    }
}

/* Adds what passes between the chunk's own tokens, by way of P and A. */
static void through_pairs(workspace *w) {
    delta_chunk *c = &w->c;
    dense_transpose(w->u_t, c->u);
    triangular_product(LOWER_OUT, w->d_p, 0, w->d_out, w->u_t);
    triangular_product(LOWER_OUT, w->d_a, 0, w->z, w->u_t);
    for (int i = 0; i < CHUNK; i++) {
        float *d_p = dense_row(w->d_p, i), *d_a = dense_row(w->d_a, i), sum = 0;
        const float *decay = dense_row(c->decay, i), *p = dense_row(w->p, i);
        for (int j = 0; j < i; j++) {
            const float share_of_beta = -d_a[j] * dense_row(c->overlap, i)[j];
            w->d_beta[i] += share_of_beta;
            sum += d_p[j] * p[j] + c->beta[i] * share_of_beta;
            w->d_g[j + 1] += sum;
            /* This becomes the gradient of K K', made symmetric. */
            dense_row(c->square, i)[j] = -d_a[j] * c->beta[i] * decay[j];
            dense_row(c->square, j)[i] = dense_row(c->square, i)[j];
        }
        dense_row(c->square, i)[i] = 0;
        for (int j = 0; j < CHUNK; j += LANES) vstore(d_p + j, vload(d_p + j) * vload(decay + j));
    }
    dense_product(w->d_k, 1, c->square, c->k);
    triangular_product(LOWER_A, w->d_q, 1, w->d_p, c->k);
    triangular_product(UPPER_A, w->d_k, 1, dense_transpose(c->square, w->d_p), c->q);
}

/* dS = start[last] dS + (start Q)' dOut - (start K)' dV. Turns Z into dV. */
static void retreat(workspace *w) {
    delta_chunk *c = &w->c;
    float negated[CHUNK];
    for (int i = 0; i < CHUNK; i++) negated[i] = -c->start[i];
    dense_transpose(c->keys_t, dense_scale(c->keys, c->q, c->start));
    dense_product(w->d_state, c->start[CHUNK - 1], c->keys_t, w->d_out);
    dense_scale(w->z, w->z, c->beta);
    dense_product(w->d_state, 1, c->k_t, dense_scale(c->values, w->z, negated));
}

/* Carries a row's gradient back through its normalisation to a squared length of 1 / `gain`. */
static void store_normalised(float *out, bool adds, dense d_x, dense x, int64_t row, float factor,
                             float gain, int64_t width) {
    const float along = gain * row_dot(d_x, x, row);
    const float *gradient = dense_row(d_x, row), *unit = dense_row(x, row);
    EACH_VECTOR(width, {
        const vf result = factor * (vget(gradient + i, n) - along * vget(unit + i, n));
        vput(out + i, n, adds ? vget(out + i, n) + result : result);
    });
}

static void store(const workspace *w, const backward_job *job, const delta_place *at, bool adds) {
    const delta_chunk *c = &w->c;
    const int64_t depth = job->in.key_dim;
    dense_store(job->d_qkv + at->v, at->qkv_pitch, at->count, job->in.value_dim, w->z);
    for (int64_t i = 0; i < at->count; i++) {
        float *row = job->d_qkv + i * at->qkv_pitch;
        store_normalised(row + at->q, adds, w->d_q, c->q, i, c->q_factors[i], depth, depth);
        store_normalised(row + at->k, adds, w->d_k, c->k, i, c->k_factors[i], 1, depth);
        job->d_g[at->gate + i * job->in.heads] = w->d_g[i];
        job->d_beta[at->gate + i * job->in.heads] = w->d_beta[i];
    }
}

static void backward_head(workspace *w, const backward_job *job, int64_t index, bool adds) {
    const delta_inputs *in = &job->in;
    const int64_t state = delta_locate(in, index, 0).state, width = in->value_dim;
    dense_load(w->d_state, job->d_final ? job->d_final + state : NULL, width, in->key_dim, width);
    for (int64_t token = round_up(in->tokens, CHUNK) - CHUNK; token >= 0; token -= CHUNK) {
        const delta_place at = delta_locate(in, index, token);
        if (token + CHUNK >= in->tokens || (token + CHUNK) % SPAN_TOKENS == 0)
            replay(w, job, index, token);
        select_chunk(w, token);
        delta_load(&w->c, in, &at);
        dense_load(w->d_out, job->d_out + at.out, at.out_pitch, at.count, width);
        find_z(w);
        through_next_state(w);
        through_state(w);
        through_pairs(w);
        retreat(w);
        store(w, job, &at, adds);
    }
    dense_store(job->d_initial + state, width, in->key_dim, width, w->d_state);
}

static int backward_groups(const void *context, int64_t first, int64_t end) {
    const backward_job *job = context;
    workspace w;
    dense_pool pool = {0};
    take(&w, &pool, &job->in);
    pool = (dense_pool){pm_scratch(pool.used * sizeof(float)), 0};
    if (!pool.base) return -ENOMEM;
    take(&w, &pool, &job->in);
    const int64_t group = job->in.heads / job->in.key_heads;
    for (int64_t index = first * group; index < end * group; index++)
        backward_head(&w, job, index, index % group != 0);
    return 0;
}

/* Each gradient has the shape of what it is named after. No `d_final` means zeros. */
PM_KERNEL(delta_rule_backward, const float *qkv; const float *g; const float *beta;
          const float *trail; const float *d_out; const float *d_final; float *d_qkv; float *d_g;
          float *d_beta; float *d_initial; int64_t batch; int64_t tokens; int64_t key_heads;
          int64_t heads; int64_t key_dim; int64_t value_dim;) {
    const delta_inputs in = {a->qkv,       a->g,     a->beta,    NULL,        a->tokens,
                             a->key_heads, a->heads, a->key_dim, a->value_dim};
    if (!delta_valid(&in)) return -EINVAL;
    const backward_job job = {in,       a->trail, a->d_out,  a->d_final,
                              a->d_qkv, a->d_g,   a->d_beta, a->d_initial};
    const int64_t cost = 4 * (CHUNK + a->tokens) * a->key_dim * a->value_dim;
    return share(a->batch * a->key_heads, 1, cost, backward_groups, &job);
}
