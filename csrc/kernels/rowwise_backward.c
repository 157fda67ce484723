/* The gradients of RMSNorm, with or without a gate, and of SwiGLU. All arrays are dense. */
#include "kernels/rowwise.h"

/* The weight's gradient is summed over blocks of this many rows, whichever thread has them. */
enum { BLOCK = 32 };

static int norm_blocks(const void *context, int64_t first, int64_t end);
static int swiglu_range(const void *context, int64_t first, int64_t end);

/* Of rms_norm(x) * weight, times silu(gate) if there is a gate. */
PM_KERNEL(rms_norm_backward, const float *x; const float *weight; const float *gate; double eps;
          const float *d_out; float *d_x; float *d_weight; float *d_gate; int64_t rows;
          int64_t width;) {
    const int64_t blocks = divide_up(a->rows, BLOCK), width = a->width;
    double *sums = pm_scratch(width * (sizeof(double) + blocks * sizeof(float)));
    if (!sums) return -ENOMEM;
    rms_norm_backward_args each = *a;
    each.d_weight = (float *)(sums + width);
    share(blocks, 1, 16 * BLOCK * width, norm_blocks, &each);
    memset(sums, 0, width * sizeof(double));
    for (int64_t block = 0; block < blocks; block++)
        for (int64_t i = 0; i < width; i++) sums[i] += each.d_weight[block * width + i];
    for (int64_t i = 0; i < width; i++) a->d_weight[i] = sums[i];
    return 0;
}

INLINE void norm_row(const rms_norm_backward_args *a, bool gated, int64_t row, float *d_weight) {
    const int64_t width = a->width, start = row * width;
    const float *x = a->x + start, *d_out = a->d_out + start, *weights = a->weight;
    const float factor = norm_factor(x, a->eps, width);
    float *d_x = a->d_x + start;
    vf along = {0};
    EACH_VECTOR(width, {
        const vf unit = vget(x + i, n) * factor, weight = vget(weights + i, n);
        vf gradient = vget(d_out + i, n);
        if (gated) {
            const vf gate = vget(a->gate + start + i, n), slope = silu_slope(gate);
            const vf d_gate = gradient * unit * weight * slope;
            gradient *= gate * sigmoid(gate);
            vput(a->d_gate + start + i, n, d_gate);
        }
        vput(d_weight + i, n, vfma(gradient, unit, vget(d_weight + i, n)));
        vput(d_x + i, n, gradient * weight);
        along = vfma(gradient * weight, unit, along);
    });
    const float mean = vsum(along) / width;
    EACH_VECTOR(width,
                vput(d_x + i, n, factor * (vget(d_x + i, n) - mean * (vget(x + i, n) * factor))));
}

static int norm_blocks(const void *context, int64_t first, int64_t end) {
    const rms_norm_backward_args a = *(const rms_norm_backward_args *)context;
    memset(a.d_weight + first * a.width, 0, (end - first) * a.width * sizeof(float));
    for (int64_t row = first * BLOCK; row < least(end * BLOCK, a.rows); row++) {
        float *d_weight = a.d_weight + row / BLOCK * a.width;
        if (a.gate)
            norm_row(&a, true, row, d_weight);
        else
            norm_row(&a, false, row, d_weight);
    }
    return 0;
}

PM_KERNEL(swiglu_backward, const float *gate; const float *up; const float *d_out; float *d_gate;
          float *d_up; int64_t count;) {
    return share(a->count, CACHE_LINE, 24, swiglu_range, a);
}

static int swiglu_range(const void *context, int64_t first, int64_t end) {
    const swiglu_backward_args a = *(const swiglu_backward_args *)context;
    EACH_VECTOR(end - first, {
        const vf gate = vget(a.gate + first + i, n), gradient = vget(a.d_out + first + i, n);
        const vf d_gate = gradient * vget(a.up + first + i, n) * silu_slope(gate);
        vput(a.d_up + first + i, n, gradient * (gate * sigmoid(gate)));
        vput(a.d_gate + first + i, n, d_gate);
    });
    return 0;
}
