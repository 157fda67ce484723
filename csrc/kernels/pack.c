/* Does the work of `measure` and `tile` in one read of B, and gives the same bytes.
 *
 * A strip of whole columns stays in the cache while it is measured, and then written into every K
 * slice. Columns that don't lie densely are first copied aside, so `depth` should be moderate.
 */
#include <float.h>

#include "kernels/encode.h"
#include "kernels/moves.h"

/* A strip is one group of columns. With 8,192 rows it fills a Cortex-A76's second-level cache. */
enum { STRIP = 16, RUN = 32, VECTORS = STRIP / LANES, ROWS_AHEAD = 16 };

/* The tiles of B's rows from `first` on. `depth` counts their padding. */
typedef struct {
    char *tiles;
    int64_t first, depth;
} slice;

static int pack_all(const void *arguments);

PM_KERNEL(pack, const void *x; int64_t x_type; int64_t k_stride; int64_t n_stride; int64_t depth;
          int64_t columns; int64_t padded_columns; float *scales; uint8_t *marks;
          const slice *slices; int64_t slice_count;) {
    if (!is_float(a->x_type) || a->padded_columns % STRIP || a->padded_columns < a->columns)
        return -EINVAL;
    for (int64_t i = 0; i < a->slice_count; i++)
        if (a->slices[i].depth % RUN || a->slices[i].first % RUN) return -EINVAL;
    return pack_all(a);
}

typedef struct {
    const pack_args *a;
    strided x; /* B's transpose */
    int64_t padded_depth, pitch;
} plan;

static char *tiles_at(const slice *s, int64_t column) {
    return s->tiles + 2 * (column / STRIP * STRIP * s->depth + column % STRIP * RUN);
}

static float conclude(const pack_args *a, int64_t column, extent found) {
    a->scales[column] = scale_for(SCALE, found.largest);
    if (a->marks) a->marks[column] = marks_for(found, a->scales[column]);
    return a->scales[column];
}

/* For any B, a column at a time. */
static void by_columns(const plan *p, int64_t first, char *spare) {
    const pack_args *a = p->a;
    float *floats = (float *)spare;
    char *encoded = spare + 4 * p->padded_depth, *copies = encoded + 2 * p->padded_depth;
    const int64_t live = most(0, least(STRIP, a->columns - first));
    const strided x = with_dense_rows(offset_by(p->x, first, 0), live, a->depth, copies, p->pitch);
    for (int64_t i = 0; i < STRIP; i++) {
        const int64_t depth = i < live ? a->depth : 0;
        if (i < live) {
            const float *values = as_floats(offset_by(x, i, 0).base, x.type, depth, floats);
            encode(SCALE, values, depth, conclude(a, first + i, extent_of(values, depth)), encoded);
        }
        memset(encoded + 2 * depth, 0, 2 * (p->padded_depth - depth));
        for (const slice *s = a->slices; s < a->slices + a->slice_count; s++)
            for (int64_t k = 0; k < s->depth; k += RUN)
                memcpy(tiles_at(s, first + i) + 2 * STRIP * k, encoded + 2 * (s->first + k),
                       2 * RUN);
    }
}

/* Copies a strip of dense rows aside, and finds what each column must be multiplied by. Returns
 * false for columns that only `by_columns` can take. */
static bool take_rows(const pack_args *a, int64_t first, float *copy, float *factors) {
    vi top[VECTORS], bottom[VECTORS];
    unrolled_for (int i = 0; i < VECTORS; i++) top[i] = (vi){0}, bottom[i] = reversed((vi){0});
    const char *row = row_at(a->x, first, a->n_stride);
    for (int64_t k = 0; k < a->depth; k++, row += a->k_stride, copy += STRIP) {
        prefetch(row + ROWS_AHEAD * a->k_stride, STRIP * a->n_stride);
        const float *values = as_floats(row, a->x_type, STRIP, copy);
        unrolled_for (int i = 0; i < VECTORS; i++) {
            const vf v = vload(values + i * LANES);
            vstore(copy + i * LANES, v);
            top[i] = vmax_int(top[i], magnitude_bits(v));
            bottom[i] = vmax_int(bottom[i], reversed(magnitude_bits(v)));
        }
    }
    float largest[STRIP], smallest[STRIP];
    unrolled_for (int i = 0; i < VECTORS; i++) {
        vstore(largest + i * LANES, (vf)top[i]);
        vstore(smallest + i * LANES, (vf)reversed(bottom[i]));
    }
    for (int i = 0; i < STRIP; i++) {
        if (!isfinite(largest[i])) return false;
        const float scale = conclude(a, first + i, (extent){largest[i], smallest[i], true});
        if (scale < FLT_MIN) return false;
        factors[i] = 1 / scale;
    }
    return true;
}

/* Transposes after the cast to fp16, which halves that work. */
static bool by_rows(const pack_args *a, int64_t first, float *copy) {
    float factors[STRIP];
    if (!take_rows(a, first, copy, factors)) return false;
    _Alignas(CACHE_LINE) uint16_t halves[RUN][STRIP];
    for (const slice *s = a->slices; s < a->slices + a->slice_count; s++) {
        for (int64_t k = 0; k < s->depth; k += RUN) {
            const int64_t rows = most(0, least(RUN, a->depth - s->first - k));
            for (int64_t row = 0; row < rows; row++) {
                const float *values = copy + (s->first + k + row) * STRIP;
                unrolled_for (int i = 0; i < STRIP; i += LANES)
                    vstore_f16(&halves[row][i], vload(values + i) * vload(factors + i));
            }
            if (rows < RUN) memset(halves[rows], 0, (RUN - rows) * sizeof *halves);
            char *out = tiles_at(s, first) + 2 * STRIP * k;
            transpose_run(PM_FLOAT16, (char *)halves, sizeof *halves, out);
        }
    }
    return true;
}

static int pack_strips(const void *context, int64_t first, int64_t end) {
    const plan *p = context;
    const pack_args *a = p->a;
    char *spare = pm_scratch(6 * p->padded_depth + STRIP * p->pitch);
    if (!spare) return -ENOMEM;
    for (; first < end; first += STRIP) {
        const bool suits = a->n_stride == size_of(a->x_type) && first + STRIP <= a->columns;
        if (!suits || !by_rows(a, first, (float *)spare)) by_columns(p, first, spare);
    }
    return 0;
}

static int pack_all(const void *arguments) {
    const pack_args *a = arguments;
    plan p = {a, {a->x, a->x_type, a->n_stride, a->k_stride}, round_up(a->depth, RUN), 0};
    p.pitch = round_up(4 * a->depth, CACHE_LINE) | CACHE_LINE;
    for (int64_t i = 0; i < a->slice_count; i++)
        p.padded_depth = most(p.padded_depth, a->slices[i].first + a->slices[i].depth);
    return share(a->padded_columns, STRIP, 8 * p.padded_depth, pack_strips, &p);
}
