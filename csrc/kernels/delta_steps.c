/* The gated delta rule a token at a time, and the whole recurrent part of a layer in inference.
 *
 * Unlike chunks, steps give the same bits wherever a sequence is cut. Columns of the state never
 * meet, so a strip of them takes all the tokens while it stays in the first-level cache.
 */
#include "kernels/causal_conv.h"
#include "kernels/delta.h"
#include "kernels/pages.h"

enum { VECTORS = 4, STRIP = VECTORS * LANES };

typedef struct {
    const float *q, *k, *v;
    float *out;
    float q_factor, k_factor, decay, beta;
} token;

static void step(const token *t, vf (*strip)[VECTORS], int64_t depth, int64_t left, int64_t width) {
    const float *q = t->q, *k = t->k, decay = t->decay;
    vf u[VECTORS] = {{0}}, sums[VECTORS] = {{0}}, edge[VECTORS] = {{0}};
    for (int64_t row = 0; row < depth; row++)
        unrolled_for (int i = 0; i < VECTORS; i++) u[i] = vfma(strip[row][i], vsplat(k[row]), u[i]);
    memcpy(edge, t->v + left, width * sizeof(float));
    unrolled_for (int i = 0; i < VECTORS; i++)
        u[i] = t->beta * t->k_factor * (edge[i] - decay * t->k_factor * u[i]);
    for (int64_t row = 0; row < depth; row++) {
        const vf key = vsplat(k[row]), query = vsplat(q[row]);
        unrolled_for (int i = 0; i < VECTORS; i++) {
            strip[row][i] = vfma(u[i], key, decay * strip[row][i]);
            sums[i] = vfma(strip[row][i], query, sums[i]);
        }
    }
    unrolled_for (int i = 0; i < VECTORS; i++) edge[i] = sums[i] * t->q_factor;
    memcpy(t->out + left, edge, width * sizeof(float));
}

INLINE float *in_strips(float *strips, int64_t depth, int64_t row, int64_t column) {
    return strips + (column / STRIP * depth + row) * STRIP + column % STRIP;
}

int delta_by_steps(const delta_inputs *in, int64_t index, float *out, float *final) {
    const int64_t depth = in->key_dim, width = in->value_dim, size = depth * round_up(width, STRIP);
    float *strips = pm_scratch(size * sizeof(float) + in->tokens * sizeof(token));
    if (!strips) return -ENOMEM;
    token *tokens = (token *)(strips + size);
    for (int64_t i = 0; i < in->tokens; i++) {
        const delta_place at = delta_locate(in, index, i);
        token *t = tokens + i;
        *t = (token){in->qkv + at.q, in->qkv + at.k, in->qkv + at.v, .out = out + at.out};
        t->q_factor = query_factor(t->q, depth);
        t->k_factor = key_factor(t->k, depth);
        t->decay = expf(in->g[at.gate]);
        t->beta = in->beta[at.gate];
    }
    const int64_t state = delta_locate(in, index, 0).state;
    if (width % STRIP) memset(strips, 0, size * sizeof(float));
    for (int64_t row = 0; row < depth; row++) {
        const float *line = in->initial + state + row * width;
        EACH_VECTOR(width, vstore(in_strips(strips, depth, row, i), vget(line + i, n)));
    }
    for (int64_t left = 0; left < width; left += STRIP)
        for (int64_t i = 0; i < in->tokens; i++)
            step(tokens + i, (void *)(strips + left * depth), depth, left,
                 least(STRIP, width - left));
    for (int64_t row = 0; row < depth; row++) {
        float *line = final + state + row * width;
        EACH_VECTOR(width, vput(line + i, n, vload(in_strips(strips, depth, row, i))));
    }
    return 0;
}

static int advance(const void *arguments, const pm_sequence *s);

static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

/* A row of x has the convolution's channels, and from `gates` on the logits of beta and then of the
 * step size for each head. `rate` is what a unit step decays by. From `offset` floats on, a state
 * holds the convolution's history and then each head's S; `before` is only read. `work` has room
 * for the channels and the gates of each row. */
PM_KERNEL(delta_layer, const float *x; int64_t x_stride; int64_t gates; const float *weight;
          const float *rate; const float *step_bias; const pm_sequence *const *batch;
          int64_t offset; float *work; float *out; int64_t rows; int64_t taps; int64_t key_heads;
          int64_t heads; int64_t key_dim; int64_t value_dim;) {
    const pm_sequence *s = *a->batch;
    for (int error; s->cursor[COUNT]; s++)
        if ((error = advance(a, s))) return error;
    const int64_t values = a->heads * a->value_dim;
    memset(a->out + s->row * values, 0, (a->rows - s->row) * values * sizeof(float));
    return 0;
}

static int advance(const void *arguments, const pm_sequence *s) {
    const delta_layer_args *a = arguments;
    const float *x = row_at(a->x, s->row, a->x_stride);
    const int64_t tokens = s->cursor[COUNT], heads = a->heads, values = heads * a->value_dim;
    const int64_t channels = 2 * a->key_heads * a->key_dim + values, past = a->taps - 1;
    const float *before = s->before + a->offset;
    float *after = s->after + a->offset, *g = a->work + tokens * channels;
    float *beta = g + tokens * heads;

    const int result = convolve(&(convolution){x, a->weight, before, a->work, a->x_stride, 1,
                                               tokens, channels, a->taps});
    if (result) return result;
    for (int64_t row = tokens; row < tokens + past; row++) {
        const float *kept =
            row < past ? before + row * channels : row_at(x, row - past, a->x_stride);
        memcpy(after + (row - tokens) * channels, kept, channels * sizeof(float));
    }
    for (int64_t row = 0; row < tokens; row++) {
        const float *logits = (float *)row_at(x, row, a->x_stride) + a->gates;
        for (int64_t i = 0; i < heads; i++) {
            beta[row * heads + i] = 1 / (1 + expf(-logits[i]));
            g[row * heads + i] = -a->rate[i] * softplus(logits[heads + i] + a->step_bias[i]);
        }
    }
    const delta_inputs in = {a->work,      g,     beta,       before + past * channels, tokens,
                             a->key_heads, heads, a->key_dim, a->value_dim};
    return delta_forward(&in, 1, true, a->out + s->row * values, after + past * channels);
}
