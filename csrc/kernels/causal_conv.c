/* SiLU of a causal depthwise convolution along the tokens, forward and backward.
 *
 * x is [batch, tokens, channels]. Weights are [taps, channels], the last for the token itself.
 */
#include "kernels/causal_conv.h"
#include "kernels/rowwise.h"

enum { MOST_TAPS = 16, BAND = 256 };

/* Channels of the rows under the taps. Those before the first token are NULL if they are zeros. */
typedef struct {
    const float *rows[MOST_TAPS], *weight;
    int64_t first, taps, channels;
} window;

/* `x` is the token's row. `history` holds the taps - 1 rows before the first token, or is NULL. */
INLINE window window_at(const float *x, int64_t pitch, int64_t token, const float *history,
                        const float *weight, int64_t taps, int64_t channels) {
    window w = {{0}, weight, history ? 0 : most(0, taps - 1 - token), taps, channels};
    for (int64_t tap = w.first; tap < taps; tap++) {
        const int64_t back = taps - 1 - tap;
        w.rows[tap] = back <= token ? x - back * pitch : history + (token + tap) * channels;
    }
    return w;
}

INLINE vf convolved(const window *w, int64_t channel, int n) {
    vf sum = {0};
    for (int64_t tap = w->first; tap < w->taps; tap++) {
        const vf weight = vget(w->weight + tap * w->channels + channel, n);
        sum = vfma(vget(w->rows[tap] + channel, n), weight, sum);
    }
    return sum;
}

static int forward_rows(const void *context, int64_t first, int64_t end);
static int backward_bands(const void *context, int64_t first, int64_t end);

/* `history` is [batch, taps - 1, channels], or NULL for zeros. */
PM_KERNEL(causal_conv, const float *x; int64_t x_stride; const float *weight; const float *history;
          float *out; int64_t batch; int64_t tokens; int64_t channels; int64_t taps;) {
    return convolve(&(convolution){a->x, a->weight, a->history, a->out, a->x_stride, a->batch,
                                   a->tokens, a->channels, a->taps});
}

int convolve(const convolution *c) {
    if (c->taps < 1 || c->taps > MOST_TAPS) return -EINVAL;
    return share(c->batch * c->tokens, 1, 24 * c->channels, forward_rows, c);
}

static int forward_rows(const void *context, int64_t first, int64_t end) {
    const convolution a = *(const convolution *)context;
    for (int64_t row = first; row < end; row++) {
        const int64_t past = row / a.tokens * (a.taps - 1) * a.channels;
        const float *history = a.history ? a.history + past : NULL;
        const window w = window_at(row_at(a.x, row, a.x_stride), a.x_stride / 4, row % a.tokens,
                                   history, a.weight, a.taps, a.channels);
        float *out = a.out + row * a.channels;
        EACH_VECTOR(a.channels, vput(out + i, n, silu(convolved(&w, i, n))));
    }
    return 0;
}

/* Without history, for a dense x. A thread has all the rows of its channels, and so their sums. */
PM_KERNEL(causal_conv_backward, const float *x; const float *weight; const float *d_out; float *d_x;
          float *d_weight; int64_t batch; int64_t tokens; int64_t channels; int64_t taps;) {
    if (a->taps < 1 || a->taps > MOST_TAPS) return -EINVAL;
    memset(a->d_weight, 0, a->taps * a->channels * sizeof(float));
    return share(a->channels, BAND, 32 * a->batch * a->tokens, backward_bands, a);
}

static int backward_bands(const void *context, int64_t first, int64_t end) {
    const causal_conv_backward_args a = *(const causal_conv_backward_args *)context;
    for (int64_t row = 0; row < a.batch * a.tokens; row++) {
        const int64_t place = row * a.channels + first;
        const window w = window_at(a.x + place, a.channels, row % a.tokens, NULL, a.weight + first,
                                   a.taps, a.channels);
        memset(a.d_x + place, 0, (end - first) * sizeof(float));
        EACH_VECTOR(end - first, {
            const vf d_sum = vget(a.d_out + place + i, n) * silu_slope(convolved(&w, i, n));
            for (int64_t tap = w.first; tap < a.taps; tap++) {
                float *d_x = a.d_x + (w.rows[tap] - a.x) + i;
                float *d_weight = a.d_weight + tap * a.channels + first + i;
                vput(d_x, n, vfma(d_sum, vget(w.weight + tap * a.channels + i, n), vget(d_x, n)));
                vput(d_weight, n, vfma(d_sum, vget(w.rows[tap] + i, n), vget(d_weight, n)));
            }
        });
    }
    return 0;
}
