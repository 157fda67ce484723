/* Products, transposes and copies of the matrices of dense.h. */
#include "kernels/dense.h"

enum { ROWS = 4 };

void dense_load(dense out, const float *x, int64_t pitch, int64_t rows, int64_t columns) {
    if (!x || rows < out.rows || columns < out.columns)
        memset(out.values, 0, dense_size(out) * sizeof(float));
    for (int64_t row = 0; x && row < rows; row++)
        memcpy(dense_row(out, row), x + row * pitch, columns * sizeof(float));
}

void dense_store(float *out, int64_t pitch, int64_t rows, int64_t columns, dense x) {
    for (int64_t row = 0; row < rows; row++)
        memcpy(out + row * pitch, dense_row(x, row), columns * sizeof(float));
}

/* Takes the terms from `first` to `end`, which are multiples of LANES. */
INLINE void product_tile(dense out, float keep, dense a, dense b, int64_t top, int64_t left,
                         int64_t first, int64_t end) {
    vf sums[ROWS][PANEL_VECTORS];
    unrolled_for (int row = 0; row < ROWS; row++)
        unrolled_for (int part = 0; part < PANEL_VECTORS; part++) sums[row][part] = (vf){0};
    const float *line = dense_row(b, first) + left;
    rolled_for (int64_t k = first; k < end; k += LANES) {
        vlanes factors[ROWS];
        unrolled_for (int row = 0; row < ROWS; row++)
            factors[row] = vload_lanes((const vf *)(dense_row(a, top + row) + k));
        unrolled_for (int lane = 0; lane < LANES; lane++, line += dense_pitch(b))
            unrolled_for (int row = 0; row < ROWS; row++)
                unrolled_for (int part = 0; part < PANEL_VECTORS; part++)
                    sums[row][part] = vaccumulate_lane(vload(line + part * LANES), factors[row],
                                                       lane, sums[row][part]);
    }
    unrolled_for (int row = 0; row < ROWS; row++) {
        unrolled_for (int part = 0; part < PANEL_VECTORS; part++) {
            float *place = dense_row(out, top + row) + left + part * LANES;
            const vf sum = sums[row][part];
            vstore(place, keep ? vfma(vload(place), vsplat(keep), sum) : sum);
        }
    }
}

void dense_product(dense out, float keep, dense a, dense b) {
    for (int64_t left = 0; left < out.columns; left += PANEL)
        for (int64_t top = 0; top < out.rows; top += ROWS)
            product_tile(out, keep, a, b, top, left, 0, a.columns);
}

void triangular_product(triangle kind, dense out, float keep, dense a, dense b) {
    for (int64_t left = 0; left < out.columns; left += PANEL) {
        for (int64_t top = 0; top < out.rows; top += ROWS) {
            const int64_t first = kind == UPPER_A ? top / LANES * LANES : 0;
            int64_t end = kind == LOWER_A ? round_up(top + ROWS, LANES) : a.columns;
            if (kind == LOWER_OUT && left >= top + ROWS) end = 0;
            product_tile(out, keep, a, b, top, left, first, end);
        }
    }
}

dense dense_transpose(dense out, dense x) {
    for (int64_t top = 0; top < x.rows; top += LANES) {
        for (int64_t left = 0; left < x.columns; left += LANES) {
            vf v[LANES];
            unrolled_for (int i = 0; i < LANES; i++) v[i] = vload(dense_row(x, top + i) + left);
            vtranspose(v);
            unrolled_for (int i = 0; i < LANES; i++) vstore(dense_row(out, left + i) + top, v[i]);
        }
    }
    return out;
}

dense dense_scale(dense out, dense x, const float *factors) {
    for (int64_t row = 0; row < x.rows; row++) {
        const float factor = factors[row];
        for (int64_t i = 0; i < x.columns; i += LANES)
            vstore(dense_row(out, row) + i, vload(dense_row(x, row) + i) * factor);
    }
    return out;
}

float dot(const float *x, const float *y, int64_t count) {
    vf sums[2] = {{0}};
    EACH_VECTOR(count, {
        const vf sum = vfma(vget(x + i, n), vget(y + i, n), sums[0]);
        sums[0] = sums[1];
        sums[1] = sum;
    });
    return vsum(sums[0] + sums[1]);
}
