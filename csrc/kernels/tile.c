/* Packs B[depth, columns] as NPU weights, and measures its columns for that.
 *
 * Both work on blocks of B's transpose, in which a column is a row like those of `stage`.
 */
#include "kernels/encode.h"
#include "kernels/moves.h"

enum {
    BLOCK_COLUMNS = 64, /* whole groups of every precision */
    BLOCK_DEPTH = 256,
    BLOCK_PITCH = 4 * BLOCK_DEPTH + CACHE_LINE,
};

static int measure_columns(const void *context, int64_t first, int64_t end);
static int tile_blocks(const void *context, int64_t first, int64_t end);

PM_KERNEL(measure, const void *x; int64_t x_type; int64_t k_stride; int64_t n_stride; int64_t depth;
          int64_t columns; int64_t mode; float *scales;) {
    if (!is_float(a->x_type) || (a->mode != SCALE && a->mode != QUANTIZE)) return -EINVAL;
    return share(a->columns, CACHE_LINE / size_of(a->x_type), 4 * a->depth, measure_columns, a);
}

static int measure_columns(const void *context, int64_t first, int64_t end) {
    const measure_args *a = context;
    const strided b = {a->x, a->x_type, a->n_stride, a->k_stride};
    _Alignas(CACHE_LINE) char spare[BLOCK_COLUMNS * BLOCK_PITCH];
    _Alignas(CACHE_LINE) float floats[4 * BLOCK_DEPTH];
    /* Dense columns are read in the order in which they lie. */
    const int64_t across = has_dense_rows(b) ? 1 : BLOCK_COLUMNS;
    const int64_t down = has_dense_rows(b) ? 4 * BLOCK_DEPTH : BLOCK_DEPTH;
    for (int64_t column = first; column < end; column += across) {
        const int64_t columns = least(across, end - column);
        float *largest = memset(a->scales + column, 0, columns * sizeof(float));
        for (int64_t k = 0; k < a->depth; k += down) {
            const int64_t depth = least(down, a->depth - k);
            const strided x =
                with_dense_rows(offset_by(b, column, k), columns, depth, spare, BLOCK_PITCH);
            for (int64_t i = 0; i < columns; i++) {
                const float *values =
                    prepared(a->mode, offset_by(x, i, 0).base, x.type, depth, floats);
                const float found = magnitude(a->mode, values, prepared_count(a->mode, depth));
                if (found > largest[i]) largest[i] = found;
            }
        }
        for (int64_t i = 0; i < columns; i++) largest[i] = scale_for(a->mode, largest[i]);
    }
    return 0;
}

PM_KERNEL(tile, const void *x; int64_t x_type; int64_t k_stride; int64_t n_stride; int64_t depth;
          int64_t columns; int64_t mode; const float *scales; int64_t out_type;
          int64_t padded_depth; int64_t padded_columns; void *out;) {
    if (!can_encode(a->mode, a->x_type, a->out_type)) return -EINVAL;
    if (a->padded_depth % run_of(a->out_type) || a->padded_columns % group_of(a->out_type))
        return -EINVAL;
    if (a->padded_depth < prepared_count(a->mode, a->depth) || a->padded_columns < a->columns)
        return -EINVAL;
    const int64_t blocks =
        divide_up(a->padded_depth, BLOCK_DEPTH) * divide_up(a->padded_columns, BLOCK_COLUMNS);
    const int64_t values = least(a->padded_depth, BLOCK_DEPTH) * BLOCK_COLUMNS;
    return share(blocks, 1, values * (a->mode == COPY ? 2 : 8), tile_blocks, a);
}

typedef struct {
    strided x;
    int64_t column, k;
    int64_t columns, depth; /* of x, without padding */
    int64_t padded_columns, runs;
} block;

static char *packed_at(const tile_args *a, int64_t column, int64_t k) {
    const int shift = __builtin_ctz(group_of(a->out_type)), in_group = column & ((1 << shift) - 1);
    const int64_t values = ((column >> shift) * a->padded_depth + k) << shift;
    return (char *)a->out + values * bits_of(a->out_type) / 8 + in_group * run_bytes(a->out_type);
}

INLINE void spread_runs(int bytes, const char *x, int64_t runs, char *out, int64_t stride) {
    for (int64_t run = 0; run < runs; run++) memcpy(out + run * stride, x + run * bytes, bytes);
}

static void write_column(const tile_args *a, const block *b, int64_t i, const char *x) {
    const int bytes = run_bytes(a->out_type), stride = bytes * group_of(a->out_type);
    char *out = packed_at(a, b->column + i, b->k);
    if (bytes == 16)
        spread_runs(16, x, b->runs, out, stride);
    else if (bytes == 32)
        spread_runs(32, x, b->runs, out, stride);
    else
        spread_runs(64, x, b->runs, out, stride);
}

/* Returns how many values it wrote. */
static int64_t encode_column(const tile_args *a, const block *b, int64_t i, const char *x,
                             char *out) {
    if (a->mode == COPY) {
        cast(x, a->x_type, b->depth, a->out_type, out);
        return b->depth;
    }
    _Alignas(CACHE_LINE) float floats[BLOCK_DEPTH];
    const int64_t count = prepared_count(a->mode, b->depth);
    encode(a->mode, prepared(a->mode, x, a->x_type, b->depth, floats), count,
           a->scales[b->column + i], out);
    return count;
}

static void encode_block(const tile_args *a, const block *b) {
    _Alignas(CACHE_LINE) char spare[BLOCK_COLUMNS * BLOCK_PITCH], encoded[BLOCK_PITCH];
    const strided x = with_dense_rows(b->x, b->columns, b->depth, spare, BLOCK_PITCH);
    for (int64_t i = 0; i < b->padded_columns; i++) {
        const bool live = i < b->columns && b->depth > 0;
        const int64_t count = live ? encode_column(a, b, i, offset_by(x, i, 0).base, encoded) : 0;
        const int64_t bytes = divide_up(count * bits_of(a->out_type), 8);
        memset(encoded + bytes, 0, b->runs * run_bytes(a->out_type) - bytes);
        write_column(a, b, i, encoded);
    }
}

INLINE void transpose_block(int type, const tile_args *a, const block *b) {
    const int size = size_of(type), bytes = run_bytes(type);
    const int64_t stride = b->x.column_stride;
    for (int64_t k = 0; k < b->depth; k += 32) {
        for (int64_t i = 0; i < b->columns; i += ATOM / size) {
            char *out = packed_at(a, b->column + i, b->k + k);
            const char *x = offset_by(b->x, i, k).base;
            for (int done = 0; done < bytes; done += sizeof(vf))
                transpose_strip(size, x + done / size * stride, stride, out + done, bytes);
        }
    }
}

/* A block that needs neither casts nor padding goes straight to its place. */
static void tile_block(const tile_args *a, const block *b) {
    const bool plain = a->x_type == a->out_type && a->mode == COPY && a->x_type != PM_INT4 &&
                       b->columns == b->padded_columns && b->depth == b->runs * run_of(a->out_type);
    const int size = size_of(a->x_type);
    if (plain && has_dense_rows(b->x))
        for (int64_t i = 0; i < b->columns; i++) write_column(a, b, i, offset_by(b->x, i, 0).base);
    else if (plain && a->n_stride == size && size == 1)
        transpose_block(PM_INT8, a, b);
    else if (plain && a->n_stride == size && size == 2)
        transpose_block(PM_FLOAT16, a, b);
    else
        encode_block(a, b);
}

static int tile_blocks(const void *context, int64_t first, int64_t end) {
    const tile_args *a = context;
    const strided x = {a->x, a->x_type, a->n_stride, a->k_stride};
    const int64_t down = divide_up(a->padded_depth, BLOCK_DEPTH),
                  across = divide_up(a->padded_columns, BLOCK_COLUMNS);
    for (int64_t index = first; index < end; index++) {
        block b = {
            .column = (has_dense_rows(x) ? index / down : index % across) * BLOCK_COLUMNS,
            .k = (has_dense_rows(x) ? index % down : index / across) * BLOCK_DEPTH,
        };
        b.x = offset_by(x, b.column, b.k);
        b.columns = most(0, least(BLOCK_COLUMNS, a->columns - b.column));
        b.depth = most(0, least(BLOCK_DEPTH, a->depth - b.k));
        b.padded_columns = least(BLOCK_COLUMNS, a->padded_columns - b.column);
        b.runs = least(BLOCK_DEPTH, a->padded_depth - b.k) / run_of(a->out_type);
        tile_block(a, &b);
    }
    return 0;
}
