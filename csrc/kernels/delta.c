/* The gated delta rule, forward: by chunks as delta.h has it, or by tokens if there are few. */
#include "kernels/delta.h"

/* So few tokens go by steps, as they would leave most of a chunk empty. */
enum { FEW_TOKENS = CHUNK / 2 };

/* Smaller decays count as zero, which keeps slow subnormal numbers out of the products. */
static const float LEAST_DECAY = 1e-18f;

bool delta_valid(const delta_inputs *in) {
    const bool sized = in->tokens >= 0 && in->key_dim > 0 && in->value_dim > 0;
    return sized && in->heads > 0 && in->key_heads > 0 && in->heads % in->key_heads == 0;
}

delta_place delta_locate(const delta_inputs *in, int64_t index, int64_t token) {
    const int64_t head = index % in->heads, row = index / in->heads * in->tokens + token;
    const int64_t keys = in->key_heads * in->key_dim, values = in->heads * in->value_dim;
    delta_place at = {.count = least(CHUNK, in->tokens - token), .qkv_pitch = 2 * keys + values};
    at.q = row * at.qkv_pitch + head / (in->heads / in->key_heads) * in->key_dim;
    at.k = at.q + keys;
    at.v = row * at.qkv_pitch + 2 * keys + head * in->value_dim;
    at.gate = row * in->heads + head;
    at.out = at.gate * in->value_dim;
    at.out_pitch = values;
    at.state = index * in->key_dim * in->value_dim;
    return at;
}

void delta_take(delta_chunk *c, dense_pool *pool, const delta_inputs *in) {
    c->q = dense_take(pool, CHUNK, in->key_dim);
    c->k = dense_take(pool, CHUNK, in->key_dim);
    c->keys = dense_take(pool, CHUNK, in->key_dim);
    c->k_t = dense_take(pool, in->key_dim, CHUNK);
    c->keys_t = dense_take(pool, in->key_dim, CHUNK);
    c->v = dense_take(pool, CHUNK, in->value_dim);
    c->u = dense_take(pool, CHUNK, in->value_dim);
    c->values = dense_take(pool, CHUNK, in->value_dim);
    c->decay = dense_take(pool, CHUNK, CHUNK);
    c->overlap = dense_take(pool, CHUNK, CHUNK);
    c->inverse = dense_take(pool, CHUNK, CHUNK);
    c->square = dense_take(pool, CHUNK, CHUNK);
    c->state = dense_take(pool, in->key_dim, in->value_dim);
}

INLINE vf flushed(vf decay) { return vselect(decay < LEAST_DECAY, (vf){0}, decay); }

static void load_gates(delta_chunk *c, const delta_inputs *in, const delta_place *at) {
    dense_load(c->decay, NULL, 0, 0, 0);
    vf start = vsplat(1);
    for (int i = 0; i < CHUNK; i++) {
        const int64_t gate = at->gate + i * in->heads;
        const vf step = flushed(vsplat(i < at->count ? expf(in->g[gate]) : 1));
        c->beta[i] = i < at->count ? in->beta[gate] : 0;
        start = flushed(start * step);
        c->start[i] = start[0];
        float *row = dense_row(c->decay, i);
        for (int j = 0; j < i; j += LANES)
            vstore(row + j, flushed(vload(dense_row(c->decay, i - 1) + j) * step));
        row[i] = 1;
    }
    memcpy(c->end, dense_row(c->decay, CHUNK - 1), sizeof c->end);
}

/* D (x K'), which is zero above the diagonal. */
static dense decayed_products(dense out, dense x, const delta_chunk *c) {
    triangular_product(LOWER_OUT, out, 0, x, c->k_t);
    for (int i = 0; i < CHUNK; i++) {
        float *row = dense_row(out, i);
        for (int j = 0; j < CHUNK; j += LANES)
            vstore(row + j, vload(row + j) * vload(dense_row(c->decay, i) + j));
    }
    return out;
}

/* By forward substitution, a row at a time. */
static void invert(delta_chunk *c) {
    for (int i = 0; i < CHUNK; i++) {
        vf sums[CHUNK / LANES] = {{0}};
        for (int j = 0; j < i; j++) {
            const vf factor = vsplat(-c->beta[i] * dense_row(c->overlap, i)[j]);
            const float *earlier = dense_row(c->inverse, j);
            unrolled_for (int part = 0; part < CHUNK / LANES; part++)
                sums[part] = vfma(vload(earlier + part * LANES), factor, sums[part]);
        }
        memcpy(dense_row(c->inverse, i), sums, sizeof sums);
        dense_row(c->inverse, i)[i] = 1;
    }
}

void delta_load_keys(delta_chunk *c, const delta_inputs *in, const delta_place *at) {
    dense_load(c->k, in->qkv + at->k, at->qkv_pitch, at->count, in->key_dim);
    for (int i = 0; i < CHUNK; i++) c->k_factors[i] = key_factor(dense_row(c->k, i), in->key_dim);
    dense_transpose(c->k_t, dense_scale(c->k, c->k, c->k_factors));
    load_gates(c, in, at);
}

void delta_load(delta_chunk *c, const delta_inputs *in, const delta_place *at) {
    dense_load(c->q, in->qkv + at->q, at->qkv_pitch, at->count, in->key_dim);
    dense_load(c->v, in->qkv + at->v, at->qkv_pitch, at->count, in->value_dim);
    for (int i = 0; i < CHUNK; i++) c->q_factors[i] = query_factor(dense_row(c->q, i), in->key_dim);
    dense_scale(c->q, c->q, c->q_factors);
    delta_load_keys(c, in, at);
    decayed_products(c->overlap, c->k, c);
    invert(c);
}

static void find_u(delta_chunk *c) {
    dense_product(c->values, 0, c->k, c->state);
    for (int row = 0; row < CHUNK; row++) {
        float *recalled = dense_row(c->values, row);
        const float *v = dense_row(c->v, row), beta = c->beta[row], start = c->start[row];
        for (int64_t i = 0; i < c->v.columns; i += LANES)
            vstore(recalled + i, beta * (vload(v + i) - start * vload(recalled + i)));
    }
    triangular_product(LOWER_A, c->u, 0, c->inverse, c->values);
}

dense delta_scores(dense out, const delta_chunk *c) { return decayed_products(out, c->q, c); }

void delta_advance(delta_chunk *c) {
    dense_product(c->state, c->start[CHUNK - 1], c->k_t, dense_scale(c->values, c->u, c->end));
}

typedef struct {
    delta_inputs in;
    float *out, *final;
    bool by_steps;
    float *trail;
} forward_job;

static int by_chunks(const forward_job *job, int64_t index) {
    const delta_inputs *in = &job->in;
    delta_chunk c;
    dense_pool pool = {0};
    delta_take(&c, &pool, in);
    pool = (dense_pool){pm_scratch(pool.used * sizeof(float)), 0};
    if (!pool.base) return -ENOMEM;
    delta_take(&c, &pool, in);

    const int64_t state = delta_locate(in, index, 0).state, width = in->value_dim;
    dense_load(c.state, in->initial ? in->initial + state : NULL, width, in->key_dim, width);
    for (int64_t token = 0; token < in->tokens; token += CHUNK) {
        const delta_place at = delta_locate(in, index, token);
        delta_load(&c, in, &at);
        find_u(&c);
        if (job->trail && token % SPAN_TOKENS == 0)
            dense_store(job->trail + trail_state(in, index, token), width, in->key_dim, width,
                        c.state);
        if (job->trail)
            dense_store(job->trail + trail_u(in, index, token), width, CHUNK, width, c.u);
        dense_product(c.values, 0, dense_scale(c.keys, c.q, c.start), c.state);
        triangular_product(LOWER_A, c.values, 1, delta_scores(c.square, &c), c.u);
        dense_store(job->out + at.out, at.out_pitch, at.count, width, c.values);
        delta_advance(&c);
    }
    dense_store(job->final + state, width, in->key_dim, width, c.state);
    return 0;
}

static int forward_heads(const void *context, int64_t first, int64_t end) {
    const forward_job *job = context;
    int result = 0;
    for (int64_t index = first; index < end && !result; index++)
        result = job->by_steps ? delta_by_steps(&job->in, index, job->out, job->final)
                               : by_chunks(job, index);
    return result;
}

static int run_heads(const forward_job *job, int64_t batch) {
    const delta_inputs *in = &job->in;
    if (!delta_valid(in)) return -EINVAL;
    const int64_t cost = (8 + in->tokens) * in->key_dim * in->value_dim;
    return share(batch * in->heads, 1, cost, forward_heads, job);
}

int delta_forward(const delta_inputs *in, int64_t batch, bool by_steps, float *out, float *final) {
    return run_heads(&(forward_job){*in, out, final, by_steps, NULL}, batch);
}

/* `out` is [batch, tokens, heads, value_dim]. `final` may be `initial`. `trail` is optional. */
PM_KERNEL(delta_rule, const float *qkv; const float *g; const float *beta; const float *initial;
          float *out; float *final; float *trail; int64_t batch; int64_t tokens; int64_t key_heads;
          int64_t heads; int64_t key_dim; int64_t value_dim;) {
    const delta_inputs in = {a->qkv,       a->g,     a->beta,    a->initial,  a->tokens,
                             a->key_heads, a->heads, a->key_dim, a->value_dim};
    const bool by_steps = a->initial && a->tokens <= FEW_TOKENS && !a->trail;
    return run_heads(&(forward_job){in, a->out, a->final, by_steps, a->trail}, a->batch);
}
