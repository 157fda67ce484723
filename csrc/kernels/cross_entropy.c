/* Cross-entropy over logits that come a chunk of the vocabulary at a time, and are overwritten.
 *
 * A chunk is [rows, columns], and starts at token `first`. A row's label is kept apart from its
 * other tokens, so that 1 - p(label) is a sum of small terms instead of a difference near 1.
 */
#include <float.h>

#include "kernels/common.h"

/* Terms that are added in fp32 before their sum joins the total in double. */
enum { RUN = 256 };

static int scan_rows(const void *context, int64_t first, int64_t end);
static int carry_rows(const void *context, int64_t first, int64_t end);
static int gradient_rows(const void *context, int64_t first, int64_t end);

/* Moves the label's logit to `picked` and turns the others into exp(logit - top). `top` is their
 * running maximum, which starts at -FLT_MAX, and `total` the running sum of those powers. `shrink`
 * is the factor by which the powers of earlier chunks fall, as `top` rises. */
PM_KERNEL(cross_entropy_scan, float *logits; int64_t stride; const int64_t *labels; int64_t first;
          float *picked; float *top; double *total; float *shrink; int64_t rows; int64_t columns;) {
    return share(a->rows, 1, 16 * a->columns, scan_rows, a);
}

static float largest_of(const float *x, int64_t count, float found) {
    vf tops[4] = {vsplat(found), vsplat(found), vsplat(found), vsplat(found)};
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        unrolled_for (int j = 0; j < 4; j++) tops[j] = vmax(tops[j], vload(x + i + j * LANES));
    found = vlargest(vmax(vmax(tops[0], tops[1]), vmax(tops[2], tops[3])));
    for (; i < count; i++) found = x[i] > found ? x[i] : found;
    return found;
}

/* Replaces x by exp(x - top), and returns their sum. Fetches `next` meanwhile. */
static double exponentiate(float *x, int64_t count, float top, const float *next) {
    double total = 0;
    for (int64_t start = 0; start < count; start += RUN) {
        vf sum = {0};
        EACH_VECTOR(least(RUN, count - start), {
            __builtin_prefetch(next + start + i);
            const vf power = vexp(vget(x + start + i, n) - top);
            vput(x + start + i, n, power);
            sum += n == LANES ? power : vselect(vlane_numbers() < n, power, (vf){0});
        });
        total += vsum(sum);
    }
    return total;
}

static int scan_rows(const void *context, int64_t first, int64_t end) {
    const cross_entropy_scan_args *a = context;
    for (int64_t row = first; row < end; row++) {
        float *x = row_at(a->logits, row, a->stride);
        const int64_t label = a->labels[row] - a->first;
        if (label >= 0 && label < a->columns) {
            a->picked[row] = x[label];
            x[label] = -INFINITY;
        }
        const float top = largest_of(x, a->columns, a->top[row]);
        const double shrink = exp((double)a->top[row] - top);
        const float *next = row_at(x, row + 1 < end, a->stride);
        a->total[row] = a->total[row] * shrink + exponentiate(x, a->columns, top, next);
        a->top[row] = top;
        a->shrink[row] = shrink;
    }
    return 0;
}

/* sums = shrink * sums + x, for a dense x: a running sum of rows that those powers weigh. */
PM_KERNEL(cross_entropy_carry, float *sums; const float *shrink; const float *x; int64_t rows;
          int64_t width;) {
    return share(a->rows, 1, 12 * a->width, carry_rows, a);
}

static int carry_rows(const void *context, int64_t first, int64_t end) {
    const cross_entropy_carry_args a = *(const cross_entropy_carry_args *)context;
    for (int64_t row = first; row < end; row++) {
        float *sums = a.sums + row * a.width;
        const float *x = a.x + row * a.width;
        const vf shrink = vsplat(a.shrink[row]);
        EACH_VECTOR(a.width, vput(sums + i, n, vfma(vget(sums + i, n), shrink, vget(x + i, n))));
    }
    return 0;
}

/* Turns logits into their gradient: exp(logit - log_total), and at the label -`miss`, where `miss`
 * is 1 - p(label). With `powers` it only writes to `logits`, and starts from what the scan left of
 * this chunk, and from the `top` of that time. */
PM_KERNEL(cross_entropy_gradient, float *logits; int64_t stride; const int64_t *labels;
          int64_t first; const float *log_total; const float *miss; int64_t rows;
          int64_t columns; const float *powers; const float *top;) {
    return share(a->rows, 1, 16 * a->columns, gradient_rows, a);
}

/* Like `vexp`, it gives no subnormal numbers. */
static void rescale(const float *x, int64_t count, float factor, float *out) {
    const float smallest = factor > 0 ? FLT_MIN / factor : 0;
    EACH_VECTOR(count, {
        const vf power = vget(x + i, n);
        vput(out + i, n, vselect(power < smallest, (vf){0}, power) * factor);
    });
}

static int gradient_rows(const void *context, int64_t first, int64_t end) {
    const cross_entropy_gradient_args *a = context;
    for (int64_t row = first; row < end; row++) {
        float *x = row_at(a->logits, row, a->stride);
        const int64_t label = a->labels[row] - a->first;
        if (a->powers)
            rescale(row_at(a->powers, row, a->stride), a->columns,
                    exp((double)a->top[row] - a->log_total[row]), x);
        else
            exponentiate(x, a->columns, a->log_total[row], row_at(x, row + 1 < end, a->stride));
        if (label >= 0 && label < a->columns) x[label] = -a->miss[row];
    }
    return 0;
}
