/* What the CPU does at the edges of a chain of NPU tasks: it guards fp16's range, prepares
 * operands so that they lose less to fp16, and divides by attention's sums. */
#include "kernels/encode.h"

enum { REFUSED = 1, ALL_TINY = 2, ALL_LOW = 3, BLOCK = 1024 };

/* Refuses NaN and values outside [low, high], and a row whose largest magnitude is below `tiny`
 * without being zero. A row of zeros is refused too if its entry in `operands` is below
 * `vanishing` without being zero. Each entry of `least` is lowered to its row's largest magnitude,
 * which is exact only below 1. If `crest` isn't zero, a row that lies wholly below it is refused.
 */
PM_KERNEL(check_range, const void *x; int64_t type; int64_t rows; int64_t width; double low;
          double high; double tiny; float *least; const float *operands; double vanishing;
          double crest;) {
    if (!is_float(a->type)) return -EINVAL;
    const float low = a->low, high = a->high;
    float spare[BLOCK];
    int verdict = 0;
    for (int64_t row = 0; row < a->rows; row++) {
        float top = 0;
        bool is_low = a->crest != 0;
        for (int64_t first = 0; first < a->width; first += BLOCK) {
            const int64_t count = least(BLOCK, a->width - first);
            const void *start = row_at(a->x, row * a->width + first, size_of(a->type));
            const float *x = as_floats(start, a->type, count, spare);
            int outside = 0;
            for (int64_t i = 0; i < count; i++) outside |= !((x[i] >= low) & (x[i] <= high));
            if (outside) return REFUSED;
            for (int64_t i = 0; is_low && i < count; i++) is_low = x[i] < a->crest;
            if (top < a->tiny || top < 1) top = fmaxf(top, magnitude(SCALE, x, count));
        }
        if (a->least) a->least[row] = fminf(a->least[row], top);
        const bool vanished = a->operands && a->operands[row] > 0 && a->operands[row] < a->vanishing;
        if (top > 0 ? top < a->tiny : vanished) verdict = ALL_TINY;
        if (is_low) verdict = ALL_LOW;
    }
    return verdict;
}

/* Raises each of `peaks` to the largest magnitude in its row of an fp16 cube. The bits of positive
 * floats are in the order of their values, with infinity and NaN on top. */
PM_KERNEL(cube_peaks, const uint16_t *cube; int64_t height; int64_t width; int64_t rows;
          uint16_t *peaks;) {
    enum { PER_ATOM = ATOM / sizeof(uint16_t), ROWS = BLOCK / PER_ATOM };
    for (int64_t first = 0; first < a->rows; first += ROWS) {
        const int64_t count = least(ROWS, a->rows - first) * PER_ATOM;
        uint16_t tops[BLOCK] = {0};
        for (int64_t surface = 0; surface < a->width / PER_ATOM; surface++) {
            const uint16_t *x = a->cube + (surface * a->height + first) * PER_ATOM;
            for (int64_t i = 0; i < count; i++) {
                const uint16_t size = x[i] & 0x7fff;
                tops[i] = size > tops[i] ? size : tops[i];
            }
        }
        for (int64_t i = 0; i < count; i++) {
            uint16_t *peak = a->peaks + first + i / PER_ATOM;
            *peak = most(*peak, tops[i]);
        }
    }
    return 0;
}

PM_KERNEL(check_equal, const void *x; const void *expected; int64_t size;) {
    return memcmp(a->x, a->expected, a->size) ? REFUSED : 0;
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
