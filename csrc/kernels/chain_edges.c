/* What the CPU does at the edges of a chain of NPU tasks: it guards fp16's range, prepares
 * operands so that they lose less to fp16, and divides by attention's sums. */
#include "kernels/encode.h"

enum { REFUSED = 1, ALL_TINY = 2, BLOCK = 1024 };

/* Refuses NaN and values outside [low, high], and values of which even the largest is nearer zero
 * than `tiny` without being zero. */
PM_KERNEL(check_range, const void *x; int64_t type; int64_t count; double low; double high;
          double tiny;) {
    if (!is_float(a->type)) return -EINVAL;
    const float low = a->low, high = a->high;
    float spare[BLOCK], top = 0;
    for (int64_t first = 0; first < a->count; first += BLOCK) {
        const int64_t count = least(BLOCK, a->count - first);
        const float *x =
            prepared(COPY, row_at(a->x, first, size_of(a->type)), a->type, count, spare);
        int outside = 0;
        for (int64_t i = 0; i < count; i++) outside |= !((x[i] >= low) & (x[i] <= high));
        if (outside) return REFUSED;
        if (top < a->tiny) top = fmaxf(top, magnitude(SCALE, x, count));
    }
    return top > 0 && top < a->tiny ? ALL_TINY : 0;
}

/* Appends `last` to each row, and scales the row by the power of two that puts its largest
 * magnitude in [2^(exponent - 1), 2^exponent). */
PM_KERNEL(prescale, const float *x; int64_t x_stride; double last; int64_t exponent; float *out;
          int64_t rows; int64_t width;) {
    for (int64_t row = 0; row < a->rows; row++) {
        const float *x = row_at(a->x, row, a->x_stride);
        float *out = a->out + row * (a->width + 1);
        int found;
        frexp(fmax(magnitude(SCALE, x, a->width), a->last), &found);
        const double factor = ldexp(1, a->exponent - found);
        for (int64_t i = 0; i < a->width; i++) out[i] = x[i] * factor;
        out[a->width] = a->last * factor;
    }
    return 0;
}

/* x = high + low exactly, where high has `bits` significant bits. */
PM_KERNEL(split, const float *x; int64_t bits; float *high; float *low; int64_t count;) {
    const uint32_t step = 1u << (24 - a->bits);
    for (int64_t i = 0; i < a->count; i++) {
        uint32_t word;
        memcpy(&word, a->x + i, sizeof word);
        word = (word + step / 2) & -step;
        memcpy(a->high + i, &word, sizeof word);
        a->low[i] = a->x[i] - a->high[i];
    }
    return 0;
}

/* Divides dense rows in place. Refuses a divisor that is below its floor. */
PM_KERNEL(divide_rows, float *x; const float *divisors; const float *floors; int64_t rows;
          int64_t width;) {
    for (int64_t row = 0; row < a->rows; row++) {
        const float divisor = a->divisors[row];
        if (!(divisor >= a->floors[row])) return REFUSED;
        float *x = a->x + row * a->width;
        EACH_VECTOR(a->width, vput(x + i, n, vget(x + i, n) / divisor));
    }
    return 0;
}
