/* Integer element-wise operations, with the NPU's own multipliers, shifts and rounding.
 *
 * Each gives the same bits as the task that it stands in for.
 */
#include "kernels/common.h"

INLINE bool is_integer(int64_t type) {
    return type == PM_INT8 || type == PM_INT16 || type == PM_INT32;
}

INLINE int64_t load(const void *x, int64_t type, int64_t i) {
    if (type == PM_INT8) return ((const int8_t *)x)[i];
    return type == PM_INT16 ? ((const int16_t *)x)[i] : ((const int32_t *)x)[i];
}

INLINE void store_saturated(void *out, int64_t type, int64_t i, int64_t value) {
    if (type == PM_INT8)
        ((int8_t *)out)[i] = most(INT8_MIN, least(value, INT8_MAX));
    else if (type == PM_INT16)
        ((int16_t *)out)[i] = most(INT16_MIN, least(value, INT16_MAX));
    else
        ((int32_t *)out)[i] = most(INT32_MIN, least(value, INT32_MAX));
}

typedef struct {
    int64_t multiplier, shift;
} gain;

/* value * multiplier / 2^shift, to the nearest integer, ties to even. */
INLINE int64_t amplified(int64_t value, gain g) {
    value *= g.multiplier;
    if (!g.shift) return value;
    return (value + ((int64_t)1 << (g.shift - 1)) - 1 + (value >> g.shift & 1)) >> g.shift;
}

static int combine_rows(const void *context, int64_t first, int64_t end);

/* `gains` are those of x, y and the result. Steps are as in `combine`. */
PM_KERNEL(combine_integers, const void *x; int64_t x_stride; int64_t x_step; const void *y;
          int64_t y_stride; int64_t y_step; int64_t type; int64_t multiplies; const gain *gains;
          void *out; int64_t rows; int64_t width;) {
    if (!is_integer(a->type)) return -EINVAL;
    return share(a->rows, 1, 16 * a->width, combine_rows, a);
}

static int combine_rows(const void *context, int64_t first, int64_t end) {
    const combine_integers_args a = *(const combine_integers_args *)context;
    const gain x_gain = a.gains[0], y_gain = a.gains[1], out_gain = a.gains[2];
    for (int64_t row = first; row < end; row++) {
        const void *x = row_at(a.x, row, a.x_stride), *y = row_at(a.y, row, a.y_stride);
        for (int64_t i = 0; i < a.width; i++) {
            const int64_t left = amplified(load(x, a.type, a.x_step ? i : 0), x_gain);
            const int64_t right = amplified(load(y, a.type, a.y_step ? i : 0), y_gain);
            const int64_t value = amplified(a.multiplies ? left * right : left + right, out_gain);
            store_saturated(a.out, a.type, row * a.width + i, value);
        }
    }
    return 0;
}

PM_KERNEL(requantize, const void *x; int64_t type; int64_t multiplier; int64_t shift;
          int64_t zero_point; void *out; int64_t out_type; int64_t count;) {
    if (!is_integer(a->type) || !is_integer(a->out_type)) return -EINVAL;
    const requantize_args own = *a;
    const gain g = {own.multiplier, own.shift};
    for (int64_t i = 0; i < own.count; i++) {
        const int64_t value = amplified(load(own.x, own.type, i), g) + own.zero_point;
        store_saturated(own.out, own.out_type, i, value);
    }
    return 0;
}

PM_KERNEL(dequantize, const int8_t *x; double scale; float *out; int64_t count;) {
    for (int64_t i = 0; i < a->count; i++) a->out[i] = a->x[i] * a->scale;
    return 0;
}

/* `results` has an entry for every int8 or int16, from the lowest up. */
PM_KERNEL(translate, const void *x; int64_t type; const void *results; void *out; int64_t count;) {
    if (a->type != PM_INT8 && a->type != PM_INT16) return -EINVAL;
    const translate_args own = *a;
    const int64_t lowest = own.type == PM_INT8 ? INT8_MIN : INT16_MIN;
    for (int64_t i = 0; i < own.count; i++) {
        const int64_t entry = load(own.x, own.type, i) - lowest;
        store_saturated(own.out, own.type, i, load(own.results, own.type, entry));
    }
    return 0;
}

PM_KERNEL(row_max_integers, const void *x; int64_t x_stride; int64_t type; void *out; int64_t rows;
          int64_t width;) {
    if (!is_integer(a->type)) return -EINVAL;
    for (int64_t row = 0; row < a->rows; row++) {
        const void *x = row_at(a->x, row, a->x_stride);
        int64_t found = INT32_MIN;
        for (int64_t i = 0; i < a->width; i++) found = most(found, load(x, a->type, i));
        store_saturated(a->out, a->type, row, found);
    }
    return 0;
}
