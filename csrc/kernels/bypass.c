/* The float product of rows of a few elements. Each sum is added in the order of its inputs. */
#include "kernels/rowwise.h"

static int bypass_rows(const void *context, int64_t first, int64_t end);

/* With `chosen`, the weights have `columns` for each of some experts, and each row of x gives `top`
 * rows of `out`, by the experts that are listed for those. One that is out of range gives zeros. */
PM_KERNEL(bypass, const float *x; int64_t x_stride; const float *weights; float *out; int64_t rows;
          int64_t width; int64_t columns; const int32_t *chosen; int64_t experts; int64_t top;) {
    return share(a->rows * (a->chosen ? a->top : 1), 1, 4 * a->width * a->columns, bypass_rows, a);
}

static int bypass_rows(const void *context, int64_t first, int64_t end) {
    const bypass_args *a = context;
    for (int64_t row = first; row < end; row++) {
        const int64_t expert = a->chosen ? a->chosen[row] : 0, experts = a->chosen ? a->experts : 1;
        const float *x = row_at(a->x, a->chosen ? row / a->top : row, a->x_stride);
        float *out = a->out + row * a->columns;
        memset(out, 0, a->columns * sizeof *out);
        for (int64_t k = 0; 0 <= expert && expert < experts && k < a->width; k++) {
            const float input = vget(x + k, 1)[0];
            const float *weights = a->weights + (k * experts + expert) * a->columns;
            EACH_VECTOR(a->columns,
                        vput(out + i, n, vget(out + i, n) + vget(weights + i, n) * input));
        }
    }
    return 0;
}
