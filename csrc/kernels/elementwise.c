/* Element-wise operations and row reductions in fp32. */
#include "kernels/encode.h"
#include "kernels/rowwise.h"

enum { ADD, MULTIPLY, SUBTRACT, DIVIDE };
enum { SILU, GELU, EXP, RSQRT, RELU, SIGMOID, TANH, GELU_TANH };

static int combine_rows(const void *context, int64_t first, int64_t end);
static int activate_range(const void *context, int64_t first, int64_t end);
static int softmax_rows(const void *context, int64_t first, int64_t end);

/* A step of zero repeats one value along a row; any other means a dense row. */
PM_KERNEL(combine, const float *x; int64_t x_stride; int64_t x_step; const float *y;
          int64_t y_stride; int64_t y_step; int64_t operation; float *out; int64_t rows;
          int64_t width;) {
    if (a->operation < ADD || a->operation > DIVIDE) return -EINVAL;
    return share(a->rows, 1, 12 * a->width, combine_rows, a);
}

INLINE vf operand(const float *row, int64_t step, int64_t i, int n) {
    return step ? vget(row + i, n) : vsplat(*row);
}

INLINE vf combined(int64_t operation, vf x, vf y) {
    if (operation == ADD) return x + y;
    return operation == MULTIPLY ? x * y : operation == SUBTRACT ? x - y : x / y;
}

static int combine_rows(const void *context, int64_t first, int64_t end) {
    const combine_args a = *(const combine_args *)context;
    for (int64_t row = first; row < end; row++) {
        const float *x = row_at(a.x, row, a.x_stride), *y = row_at(a.y, row, a.y_stride);
        float *out = a.out + row * a.width;
        EACH_VECTOR(a.width, {
            const vf left = operand(x, a.x_step, i, n), right = operand(y, a.y_step, i, n);
            vput(out + i, n, combined(a.operation, left, right));
        });
    }
    return 0;
}

/* `bound` is subtracted before exp. */
PM_KERNEL(activate, const float *x; int64_t function; double bound; float *out; int64_t count;) {
    if (a->function < SILU || a->function > GELU_TANH) return -EINVAL;
    return share(a->count, CACHE_LINE, 16, activate_range, a);
}

/* Past the range of vexp, e^x may still be a float. It is then the square of e^(x / 2). */
INLINE vf any_exp(vf x) {
    const vi far = vabs(x) > 87.0f;
    if (!vany(far)) return vexp(x);
    const vf root = vexp(x * 0.5f);
    return vselect(far, root * root, vexp(x));
}

INLINE vf relu(vf x) { return vselect(x <= 0, (vf){0}, x); }

/* Unlike `sigmoid`, it follows the lower tail through the subnormals. */
INLINE vf any_sigmoid(vf x) {
    const vf power = any_exp(-vabs(x));
    return vselect(x < 0, power, vsplat(1)) / (1 + power);
}

/* The normal distribution's tail beyond |x| is e^(-x^2 / 2) times a smooth function of t. The
 * series is a least-squares fit of that, within 2e-7 of its value for as long as a float holds it. */
INLINE vf gelu(vf x) {
    static const float series[] = {-0.149548963f, 0.28906098f,  -0.197301522f, 0.195593685f,
                                   0.0356964394f, 0.102998346f, 0.0986279026f, 0.0997905657f};
    const vf t = 1 / (1 + 0.25f * vabs(x));
    vf sum = vsplat(0.0250825286f);
    unrolled_for (int i = 0; i < 8; i++) sum = vfma(sum, t, vsplat(series[i]));
    const vf tail = sum * t * any_exp(-0.5f * x * x);
    return x * vselect(x < 0, tail, 1 - tail);
}

/* (1 + tanh(y)) / 2 is the sigmoid of 2y. */
INLINE vf gelu_tanh(vf x) { return x * any_sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }

static int activate_range(const void *context, int64_t first, int64_t end) {
    const activate_args *a = context;
    const float *x = a->x + first, bound = a->bound;
    float *out = a->out + first;
    const int64_t count = end - first;
    if (a->function == SILU)
        EACH_VECTOR(count, vput(out + i, n, silu(vget(x + i, n))));
    else if (a->function == EXP)
        EACH_VECTOR(count, vput(out + i, n, any_exp(vget(x + i, n) - bound)));
    else if (a->function == RELU)
        EACH_VECTOR(count, vput(out + i, n, relu(vget(x + i, n))));
    else if (a->function == SIGMOID)
        EACH_VECTOR(count, vput(out + i, n, any_sigmoid(vget(x + i, n))));
    else if (a->function == TANH)
        EACH_VECTOR(count, vput(out + i, n, vtanh(vget(x + i, n))));
    else if (a->function == GELU_TANH)
        EACH_VECTOR(count, vput(out + i, n, gelu_tanh(vget(x + i, n))));
    else if (a->function == GELU)
        EACH_VECTOR(count, vput(out + i, n, gelu(vget(x + i, n))));
    else
        for (int64_t i = 0; i < count; i++) out[i] = 1 / sqrtf(x[i]);
    return 0;
}

/* Joins samples by straight lines, and holds the ends. The points rise. To shorten the search,
 * `index` has the segment in which each of `parts` even parts of their range starts, and one more. */
PM_KERNEL(interpolate, const float *x; const double *points; const double *values;
          int64_t point_count; const int32_t *index; int64_t parts; float *out; int64_t count;) {
    const double *points = a->points, *values = a->values;
    const int64_t last = a->point_count - 1;
    const double low = points[0], high = points[last], gain = a->parts / (high - low);
    for (int64_t i = 0; i < a->count; i++) {
        const double x = a->x[i];
        if (!(low < x && x < high)) {
            a->out[i] = isnan(x) ? NAN : values[x <= low ? 0 : last];
            continue;
        }
        const double place = (x - low) * gain;
        const int64_t part = place < a->parts ? (int64_t)place : a->parts - 1;
        int64_t left = a->index[part], right = a->index[part + 1] + 1;
        if (x < points[left]) left = 0; /* rounding has picked the wrong part */
        if (x >= points[right]) right = last;
        while (right - left > 1) {
            const int64_t middle = (left + right) / 2;
            if (points[middle] <= x)
                left = middle;
            else
                right = middle;
        }
        const double share = (x - points[left]) / (points[right] - points[left]);
        a->out[i] = values[left] + (values[right] - values[left]) * share;
    }
    return 0;
}

/* NaN if there is one, as in NumPy. */
static float largest(const float *x, int64_t width) {
    float found = x[0];
    for (int64_t i = 1; i < width; i++)
        if (x[i] > found || isnan(x[i])) found = x[i];
    return found;
}

PM_KERNEL(row_max, const float *x; int64_t x_stride; float *out; int64_t rows; int64_t width;) {
    for (int64_t row = 0; row < a->rows; row++)
        a->out[row] = largest(row_at(a->x, row, a->x_stride), a->width);
    return 0;
}

PM_KERNEL(row_softmax, const float *x; int64_t x_stride; float *out; int64_t rows; int64_t width;) {
    return share(a->rows, 1, 24 * a->width, softmax_rows, a);
}

static int softmax_rows(const void *context, int64_t first, int64_t end) {
    const row_softmax_args *a = context;
    for (int64_t row = first; row < end; row++) {
        const float *x = row_at(a->x, row, a->x_stride), top = largest(x, a->width);
        float *out = a->out + row * a->width;
        EACH_VECTOR(a->width, vput(out + i, n, vexp(vget(x + i, n) - top)));
        double sum = 0;
        for (int64_t i = 0; i < a->width; i++) sum += out[i];
        const float inverse = 1 / sum;
        EACH_VECTOR(a->width, vput(out + i, n, vget(out + i, n) * inverse));
    }
    return 0;
}
