/* Chooses the step of each line of 4-bit weights. `graph/slices.py` explains the certificate. */
#include <float.h>

#include "kernels/encode.h"

enum { CLIPPINGS = 8 };

static int choose_steps(const void *context, int64_t first, int64_t end);

/* x is dense. A line of zeros gets 1, and one that is not finite gets NaN. */
PM_KERNEL(int4_scales, const float *x; int64_t rows; int64_t width; int64_t slice; float *scales;) {
    if (a->slice <= 0) return -EINVAL;
    return share(a->rows, 1, 32 * a->width, choose_steps, a);
}

INLINE vf nearest_code(vf steps) {
    return vfloat(vround(-vmax(-vmax(steps, vsplat(-8)), vsplat(-7))));
}

/* From 1 down to 0.48. */
INLINE float clipping(int index) { return 1 - 0.52f / (CLIPPINGS - 1) * index; }

/* The widest step maps the largest value to -8, so it may be negative. Narrower ones clip it. */
static float least_error_step(const float *x, int64_t count, float largest) {
    vf highest = {0}, errors[CLIPPINGS] = {0};
    EACH_VECTOR(count, highest = vmax(highest, vget(x + i, n)));
    const float widest = fmaxf(largest / 8, 4 * FLT_MIN) * (vlargest(highest) == largest ? -1 : 1);
    const float inverse = 1 / widest;
    EACH_VECTOR(count, {
        const vf levels = vget(x + i, n) * inverse;
        unrolled_for (int j = 0; j < CLIPPINGS; j++) {
            const vf steps = levels * (1 / clipping(j)), error = steps - nearest_code(steps);
            errors[j] = vfma(error, error, errors[j]);
        }
    });
    float least_error = INFINITY, best = 1;
    for (int j = 0; j < CLIPPINGS; j++) {
        const float error = vsum(errors[j]) * clipping(j) * clipping(j);
        if (error < least_error) least_error = error, best = clipping(j);
    }
    return widest * best;
}

/* It divides as `Format.round` does, so that both get the same codes. */
static double headroom_used(const float *x, int64_t count, int64_t slice, float step) {
    double used = 0;
    for (int64_t k = 0; k < count; k += slice) {
        vf positive = {0}, total = {0};
        EACH_VECTOR(least(slice, count - k), {
            const vf codes = nearest_code(vget(x + k + i, n) / step);
            positive += vmax(codes, (vf){0});
            total += codes;
        });
        const double above = vsum(positive), below = above - vsum(total);
        used = fmax(used, fmax((7 * above + 8 * below) / 32767, (8 * above + 7 * below) / 32768));
    }
    return used;
}

static int choose_steps(const void *context, int64_t first, int64_t end) {
    const int4_scales_args *a = context;
    for (int64_t row = first; row < end; row++) {
        const float *x = a->x + row * a->width, largest = magnitude(QUANTIZE, x, a->width);
        if (largest == 0 || isinf(largest)) {
            a->scales[row] = largest == 0 ? 1 : NAN;
            continue;
        }
        float step = least_error_step(x, a->width, largest);
        for (double used; (used = headroom_used(x, a->width, a->slice, step)) > 1;)
            step *= (float)fmax(used, 1.005);
        a->scales[row] = step;
    }
    return 0;
}
