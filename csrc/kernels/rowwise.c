/* RMSNorm, RoPE and SwiGLU: the fp32 work on single rows between a decoder's products. */
#include "kernels/rowwise.h"

static double sum_of_squares(const float *x, int64_t width) {
    vf sums[4] = {{0}};
    const int64_t whole = width - width % (4 * LANES);
    for (int64_t i = 0; i < whole; i += 4 * LANES) {
        unrolled_for (int j = 0; j < 4; j++) {
            const vf v = vload(x + i + j * LANES);
            sums[j] = vfma(v, v, sums[j]);
        }
    }
    EACH_VECTOR(width - whole, sums[0] += vget(x + whole + i, n) * vget(x + whole + i, n));
    const float sum = vsum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    if (sum > 1e-25f && sum < INFINITY) return sum;
    /* Squares overflowed or vanished, as no float's square does in a double. */
    double wide_sum = 0;
    for (int64_t i = 0; i < width; i++) {
        const double value = vget(x + i, 1)[0];
        wide_sum += value * value;
    }
    return wide_sum;
}

float norm_factor(const float *x, double eps, int64_t width) {
    return 1 / sqrt(sum_of_squares(x, width) / width + eps);
}

void normalise_row(const float *x, const float *weight, double eps, int64_t width, float *out) {
    const float factor = norm_factor(x, eps, width);
    if (isinf(factor)) { /* The row is subnormal, and eps is next to nothing. */
        const double root = sqrt(sum_of_squares(x, width) / width + eps);
        for (int64_t i = 0; i < width; i++) out[i] = x[i] / root * (weight ? weight[i] : 1);
    } else if (weight)
        EACH_VECTOR(width, vput(out + i, n, vget(x + i, n) * factor * vget(weight + i, n)));
    else
        EACH_VECTOR(width, vput(out + i, n, vget(x + i, n) * factor));
}

void gate_row(const float *gate, const float *x, int64_t width, float *out) {
    EACH_VECTOR(width, vput(out + i, n, silu(vget(gate + i, n)) * vget(x + i, n)));
}

void turn_row(const float *x, const float *cos, const float *sin, int64_t half, int64_t width,
              float *out) {
    EACH_VECTOR(half, {
        const vf low = vget(x + i, n), high = vget(x + half + i, n);
        const vf c = vget(cos + i, n), s = vget(sin + i, n);
        vput(out + i, n, low * c - high * s);
        vput(out + half + i, n, high * c + low * s);
    });
    if (x != out) memcpy(out + 2 * half, x + 2 * half, (width - 2 * half) * sizeof(float));
}

static int rms_norm_rows(const void *context, int64_t first, int64_t end);
static int rope_rows(const void *context, int64_t first, int64_t end);
static int swiglu_rows(const void *context, int64_t first, int64_t end);

/* With a `gate`, which is dense, the result is multiplied by silu(gate). */
PM_KERNEL(rms_norm, const float *x; int64_t x_stride; const float *weight; double eps; float *out;
          int64_t rows; int64_t width; const float *gate;) {
    return share(a->rows, 1, 8 * a->width, rms_norm_rows, a);
}

static int rms_norm_rows(const void *context, int64_t first, int64_t end) {
    const rms_norm_args *a = context;
    for (int64_t row = first; row < end; row++) {
        float *out = a->out + row * a->width;
        normalise_row(row_at(a->x, row, a->x_stride), a->weight, a->eps, a->width, out);
        if (a->gate) gate_row(a->gate + row * a->width, out, a->width, out);
    }
    return 0;
}

PM_KERNEL(rope, const float *x; int64_t x_stride; const float *cos; const float *sin; float *out;
          int64_t rows; int64_t heads; int64_t head_dim; int64_t rotary;) {
    if (a->rotary % 2 || a->rotary > a->head_dim) return -EINVAL;
    return share(a->rows, 1, 8 * a->heads * a->head_dim, rope_rows, a);
}

static int rope_rows(const void *context, int64_t first, int64_t end) {
    const rope_args *a = context;
    const int64_t half = a->rotary / 2;
    for (int64_t row = first; row < end; row++) {
        const float *x = row_at(a->x, row, a->x_stride);
        float *out = a->out + row * a->heads * a->head_dim;
        for (int64_t head = 0; head < a->heads; head++, x += a->head_dim, out += a->head_dim)
            turn_row(x, a->cos + row * half, a->sin + row * half, half, a->head_dim, out);
    }
    return 0;
}

PM_KERNEL(swiglu, const float *gate; const float *up; int64_t stride; float *out; int64_t rows;
          int64_t width;) {
    return share(a->rows, 1, 16 * a->width, swiglu_rows, a);
}

static int swiglu_rows(const void *context, int64_t first, int64_t end) {
    const swiglu_args *a = context;
    for (int64_t row = first; row < end; row++)
        gate_row(row_at(a->gate, row, a->stride), row_at(a->up, row, a->stride), a->width,
                 a->out + row * a->width);
    return 0;
}

PM_KERNEL(sigmoid_gate, const float *x; const float *gate; float *out; int64_t count;) {
    EACH_VECTOR(a->count, vput(a->out + i, n, vget(a->x + i, n) * sigmoid(vget(a->gate + i, n))));
    return 0;
}
