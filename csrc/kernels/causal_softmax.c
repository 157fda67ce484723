/* The softmax of causal attention in training, and its gradient. Neither reads a masked score.
 *
 * All arrays are dense [matrices, rows, width]. Row i of a matrix sees `start` + i + 1 columns, and
 * its other results are zeros.
 */
#include "kernels/common.h"

static int forward_rows(const void *context, int64_t first, int64_t end);
static int backward_rows(const void *context, int64_t first, int64_t end);

INLINE vf or_else(vf v, int n, float filler) {
    return n == LANES ? v : vselect(vlane_numbers() < n, v, vsplat(filler));
}

PM_KERNEL(causal_softmax, const float *x; float *out; int64_t matrices; int64_t rows; int64_t width;
          int64_t start;) {
    if (a->start < 0) return -EINVAL;
    return share(a->matrices * a->rows, 1, 16 * a->width, forward_rows, a);
}

static int forward_rows(const void *context, int64_t first, int64_t end) {
    const causal_softmax_args a = *(const causal_softmax_args *)context;
    for (int64_t row = first; row < end; row++) {
        const int64_t seen = least(a.width, a.start + row % a.rows + 1);
        const float *x = a.x + row * a.width;
        float *out = a.out + row * a.width;
        vf tops = vsplat(-INFINITY), sums = {0};
        EACH_VECTOR(seen, tops = vmax(tops, or_else(vget(x + i, n), n, -INFINITY)));
        const float top = vlargest(tops);
        EACH_VECTOR(seen, {
            const vf power = or_else(vexp(vget(x + i, n) - top), n, 0);
            vput(out + i, n, power);
            sums += power;
        });
        const float inverse = 1 / vsum(sums);
        EACH_VECTOR(seen, vput(out + i, n, vget(out + i, n) * inverse));
        memset(out + seen, 0, (a.width - seen) * sizeof(float));
    }
    return 0;
}

PM_KERNEL(causal_softmax_backward, const float *out; const float *d_out; float *d_x;
          int64_t matrices; int64_t rows; int64_t width; int64_t start;) {
    if (a->start < 0) return -EINVAL;
    return share(a->matrices * a->rows, 1, 12 * a->width, backward_rows, a);
}

static int backward_rows(const void *context, int64_t first, int64_t end) {
    const causal_softmax_backward_args a = *(const causal_softmax_backward_args *)context;
    for (int64_t row = first; row < end; row++) {
        const int64_t seen = least(a.width, a.start + row % a.rows + 1);
        const float *out = a.out + row * a.width, *d_out = a.d_out + row * a.width;
        float *d_x = a.d_x + row * a.width;
        vf sums = {0};
        EACH_VECTOR(seen, sums = vfma(vget(out + i, n), vget(d_out + i, n), sums));
        const float mean = vsum(sums);
        EACH_VECTOR(seen, vput(d_x + i, n, vget(out + i, n) * (vget(d_out + i, n) - mean)));
        memset(d_x + seen, 0, (a.width - seen) * sizeof(float));
    }
    return 0;
}
