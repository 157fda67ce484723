/* The float product of rows of a few elements. Each sum is added in the order of its inputs. */
#include "kernels/rowwise.h"

static int bypass_rows(const void *context, int64_t first, int64_t end);

PM_KERNEL(bypass, const float *x; int64_t x_stride; const float *weights; float *out; int64_t rows;
          int64_t width; int64_t columns;) {
    return share(a->rows, 1, 4 * a->width * a->columns, bypass_rows, a);
}

static int bypass_rows(const void *context, int64_t first, int64_t end) {
    const bypass_args *a = context;
    for (int64_t row = first; row < end; row++) {
        const float *x = row_at(a->x, row, a->x_stride);
        float *out = a->out + row * a->columns;
        memset(out, 0, a->columns * sizeof *out);
        for (int64_t k = 0; k < a->width; k++) {
            const float input = vget(x + k, 1)[0], *weights = a->weights + k * a->columns;
            EACH_VECTOR(a->columns,
                        vput(out + i, n, vget(out + i, n) + vget(weights + i, n) * input));
        }
    }
    return 0;
}
