/* Functions of one value that are made of straight lines, and the way to int8 and back. */
#include "kernels/common.h"

static int ramp_range(const void *context, int64_t first, int64_t end);
static int quantize_range(const void *context, int64_t first, int64_t end);
static int dequantize_range(const void *context, int64_t first, int64_t end);

/* x * slope + offset, kept within [low, high]. A negative x has `negative_slope` instead. With
 * `gates`, that is then multiplied by x. NaN passes through. */
PM_KERNEL(ramp, const float *x; double slope; double negative_slope; double offset; double low;
          double high; int64_t gates; float *out; int64_t count;) {
    return share(a->count, CACHE_LINE, 8, ramp_range, a);
}

static int ramp_range(const void *context, int64_t first, int64_t end) {
    const ramp_args a = *(const ramp_args *)context;
    const vf slope = vsplat(a.slope), negative_slope = vsplat(a.negative_slope);
    const vf offset = vsplat(a.offset), low = vsplat(a.low), high = vsplat(a.high);
    EACH_VECTOR(end - first, {
        const vf x = vget(a.x + first + i, n);
        vf v = x * vselect(x < 0, negative_slope, slope) + offset;
        v = vselect(v < low, low, v);
        v = vselect(v > high, high, v);
        vput(a.out + first + i, n, a.gates ? v * x : v);
    });
    return 0;
}

/* round(x / scale) + zero_point, with ties to even, and saturated. NaN gives the lowest code. */
PM_KERNEL(quantize_affine, const float *x; double scale; int64_t zero_point; int8_t *out;
          int64_t count;) {
    return share(a->count, CACHE_LINE, 8, quantize_range, a);
}

static int quantize_range(const void *context, int64_t first, int64_t end) {
    const quantize_affine_args a = *(const quantize_affine_args *)context;
    const vf scale = vsplat(a.scale);
    const vf low = vsplat(INT8_MIN - a.zero_point), high = vsplat(INT8_MAX - a.zero_point);
    EACH_VECTOR(end - first, {
        const vf steps = vget(a.x + first + i, n) / scale;
        const vi codes = vround(vselect(steps > high, high, vselect(steps > low, steps, low)));
        for (int lane = 0; lane < n; lane++) a.out[first + i + lane] = codes[lane] + a.zero_point;
    });
    return 0;
}

/* (x - zero_point) * scale, where each run of `width` values has a scale of its own. */
PM_KERNEL(dequantize_affine, const int8_t *x; const float *scales; int64_t width;
          int64_t zero_point; float *out; int64_t count;) {
    return share(a->count, CACHE_LINE, 8, dequantize_range, a);
}

static int dequantize_range(const void *context, int64_t first, int64_t end) {
    const dequantize_affine_args a = *(const dequantize_affine_args *)context;
    const int32_t zero_point = a.zero_point;
    while (first < end) {
        const float scale = a.scales[first / a.width];
        const int64_t stop = least(end, round_up(first + 1, a.width));
        for (; first < stop; first++) a.out[first] = (a.x[first] - zero_point) * scale;
    }
    return 0;
}
