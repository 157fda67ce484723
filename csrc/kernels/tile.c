/* Packs B[depth, columns] as NPU weights. With `scales`, which `measure` finds, it scales each
 * column into fp16. Without, it only casts.
 *
 * Both work on blocks of B's transpose, in which a column is a row like those of `stage`.
 * `marks` and `peak` are optional, and mean what they do there.
 */
#include "kernels/encode.h"
#include "kernels/moves.h"

enum {
    BLOCK_COLUMNS = 64, /* whole groups of every precision */
    BLOCK_DEPTH = 256,
    BLOCK_PITCH = 4 * BLOCK_DEPTH + CACHE_LINE,
    SPAN = 4 * CACHE_LINE, /* bytes of a row that are copied aside at a time */
};

static int measure_columns(const void *context, int64_t first, int64_t end);
static int tile_all(const void *arguments);

PM_KERNEL(measure, const void *x; int64_t x_type; int64_t k_stride; int64_t n_stride; int64_t depth;
          int64_t columns; float *scales; uint8_t *marks;) {
    if (!is_float(a->x_type)) return -EINVAL;
    const int64_t step = a->k_stride == size_of(a->x_type) ? 16 : 2 * BLOCK_COLUMNS;
    return share(a->columns, step, 4 * a->depth, measure_columns, a);
}

static void conclude(const measure_args *a, int64_t column, extent found) {
    a->scales[column] = scale_for(SCALE, found.largest);
    if (a->marks) a->marks[column] = marks_for(found, a->scales[column]);
}

static void widen(extent *e, const float *x, int64_t count) {
    const extent part = extent_of(x, count);
    if (part.largest > e->largest) e->largest = part.largest;
    if (part.smallest > 0 && part.smallest < e->smallest) e->smallest = part.smallest;
    e->finite &= part.finite;
}

static void measure_down(const measure_args *a, int64_t first, int64_t end) {
    const strided b = {a->x, a->x_type, a->n_stride, a->k_stride};
    _Alignas(CACHE_LINE) char spare[BLOCK_COLUMNS * BLOCK_PITCH];
    _Alignas(CACHE_LINE) float floats[4 * BLOCK_DEPTH];
    /* Dense columns are read in the order in which they lie. */
    const int64_t across = has_dense_rows(b) ? 1 : BLOCK_COLUMNS;
    const int64_t down = has_dense_rows(b) ? 4 * BLOCK_DEPTH : BLOCK_DEPTH;
    for (int64_t column = first; column < end; column += across) {
        const int64_t columns = least(across, end - column);
        extent found[BLOCK_COLUMNS];
        for (int64_t i = 0; i < columns; i++) found[i] = (extent){0, INFINITY, true};
        for (int64_t k = 0; k < a->depth; k += down) {
            const int64_t depth = least(down, a->depth - k);
            const strided x =
                with_dense_rows(offset_by(b, column, k), columns, depth, spare, BLOCK_PITCH);
            for (int64_t i = 0; i < columns; i++)
                widen(&found[i], as_floats(offset_by(x, i, 0).base, x.type, depth, floats), depth);
        }
        for (int64_t i = 0; i < columns; i++) conclude(a, column + i, found[i]);
    }
}

/* Rows that lie densely need no transposing. They are read four at a time. */
static void measure_across(const measure_args *a, int64_t column, int64_t columns) {
    _Alignas(CACHE_LINE) float floats[4][4 * BLOCK_DEPTH];
    vi top[4 * BLOCK_DEPTH / LANES], bottom[4 * BLOCK_DEPTH / LANES];
    EACH_VECTOR(columns, top[i / LANES] = (vi){0}, bottom[i / LANES] = reversed((vi){0}));
    for (int64_t k = 0; k < a->depth; k += 4) {
        const float *rows[4];
        unrolled_for (int j = 0; j < 4; j++) {
            const char *x = row_at(a->x, least(k + j, a->depth - 1), a->k_stride);
            x += column * a->n_stride;
            prefetch(x + 4 * a->k_stride, least(columns * a->n_stride, 8 * CACHE_LINE));
            rows[j] = as_floats(x, a->x_type, columns, floats[j]);
        }
        EACH_VECTOR(columns, {
            vi v[4];
            unrolled_for (int j = 0; j < 4; j++) v[j] = magnitude_bits(vget(rows[j] + i, n));
            top[i / LANES] = vmax_int(top[i / LANES], highest_of_four(v));
            unrolled_for (int j = 0; j < 4; j++) v[j] = reversed(v[j]);
            bottom[i / LANES] = vmax_int(bottom[i / LANES], highest_of_four(v));
        });
    }
    for (int64_t i = 0; i < columns; i++) {
        const vf largest = (vf)top[i / LANES], smallest = (vf)reversed(bottom[i / LANES]);
        if (isfinite(largest[i % LANES]))
            conclude(a, column + i, (extent){largest[i % LANES], smallest[i % LANES], true});
        else
            measure_down(a, column + i, column + i + 1);
    }
}

static int measure_columns(const void *context, int64_t first, int64_t end) {
    const measure_args *a = context;
    if (a->n_stride != size_of(a->x_type) || a->columns < LANES)
        measure_down(a, first, end);
    else
        for (; first < end; first += 4 * BLOCK_DEPTH)
            measure_across(a, first, least(4 * BLOCK_DEPTH, end - first));
    return 0;
}

PM_KERNEL(tile, const void *x; int64_t x_type; int64_t k_stride; int64_t n_stride; int64_t depth;
          int64_t columns; const float *scales; int64_t out_type;
          int64_t padded_depth; int64_t padded_columns; void *out; float *peak;) {
    if (!can_encode(a->scales ? SCALE : COPY, a->x_type, a->out_type)) return -EINVAL;
    if (a->padded_depth % run_of(a->out_type) || a->padded_columns % group_of(a->out_type))
        return -EINVAL;
    if (a->padded_depth < a->depth || a->padded_columns < a->columns)
        return -EINVAL;
    if (a->peak && size_of(a->out_type) != 2) return -EINVAL;
    return tile_all(a);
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

INLINE void copy_vectors(char *out, const char *x, int bytes) {
    unrolled_for (int i = 0; i < bytes; i += sizeof(vf)) vstore(out + i, vload(x + i));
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

static void encode_block(const tile_args *a, const block *b) {
    _Alignas(CACHE_LINE) char spare[BLOCK_COLUMNS * BLOCK_PITCH], encoded[BLOCK_PITCH];
    _Alignas(CACHE_LINE) float floats[BLOCK_DEPTH];
    const strided x = with_dense_rows(b->x, b->columns, b->depth, spare, BLOCK_PITCH);
    for (int64_t i = 0; i < b->padded_columns; i++) {
        if (has_dense_rows(b->x))
            prefetch(offset_by(x, i, BLOCK_DEPTH).base, b->depth * size_of(x.type));
        const int64_t count = i < b->columns ? b->depth : 0;
        const char *values = offset_by(x, i, 0).base;
        if (count && a->scales)
            encode(SCALE, as_floats(values, x.type, count, floats), count, a->scales[b->column + i],
                   encoded);
        else if (count)
            cast(values, x.type, count, a->out_type, encoded);
        const int64_t bytes = divide_up(count * bits_of(a->out_type), 8);
        memset(encoded + bytes, 0, b->runs * run_bytes(a->out_type) - bytes);
        write_column(a, b, i, encoded);
    }
}

INLINE void copy_columns(int type, const tile_args *a, const block *b) {
    const int bytes = run_bytes(type), group = group_of(type), step = CACHE_LINE / bytes;
    const int64_t stride = b->x.row_stride, runs = b->runs;
    for (int64_t column = 0; column < b->columns; column += group) {
        char *out = packed_at(a, b->column + column, b->k);
        const char *x = offset_by(b->x, column, 0).base;
        for (int64_t run = 0; run < runs; run += step, x += CACHE_LINE, out += group * CACHE_LINE) {
            const bool both = step == 2 && run + 1 < runs;
            for (int i = 0; i < group; i++) {
                __builtin_prefetch(x + i * stride + 2 * CACHE_LINE);
                __builtin_prefetch(out + (group + i) * CACHE_LINE, 1);
                copy_vectors(out + i * bytes, x + i * stride, bytes);
                if (both) copy_vectors(out + (group + i) * bytes, x + i * stride + bytes, bytes);
            }
        }
    }
}

INLINE void transpose_columns(int type, const tile_args *a, const block *b) {
    const int64_t stride = b->x.column_stride, width = b->columns * size_of(type);
    const int64_t group_pitch = a->padded_depth * group_of(type) * size_of(type);
    /* At such a stride the rows' lines evict each other half read, so they are copied aside. */
    const bool collides = stride % 1024 == 0;
    _Alignas(CACHE_LINE) char lines[32][SPAN];
    for (int64_t k = 0; k < b->depth; k += 32) {
        const char *x = offset_by(b->x, 0, k).base;
        char *out = packed_at(a, b->column, b->k + k);
        for (int64_t done = 0; done < width; done += 2 * ATOM, x += 2 * ATOM, out += group_pitch) {
            prefetch(out + 2 * group_pitch, group_of(type) * run_bytes(type));
            if (collides && width - done / SPAN * SPAN >= SPAN) {
                for (int i = 0; done % SPAN == 0 && i < 32; i++) {
                    prefetch(x + i * stride + SPAN, SPAN);
                    copy_vectors(lines[i], x + i * stride, SPAN);
                }
                transpose_run(type, lines[0] + done % SPAN, SPAN, out);
            } else {
                for (int i = 0; i < 16; i++)
                    __builtin_prefetch(x + (done % CACHE_LINE / 2 + i) * stride + 2 * CACHE_LINE);
                transpose_run(type, x, stride, out);
            }
        }
    }
}

typedef struct {
    const tile_args *a;
    strided x;
    bool plain; /* whether values need only moving, in an orientation that has a loop for it */
    int64_t block_columns, block_depth;
} plan;

/* Plain blocks go straight to their place, but for any ragged edge. */
static void tile_block(const plan *p, int64_t column, int64_t k, int64_t columns, int64_t depth) {
    const tile_args *a = p->a;
    const block b = {
        .x = offset_by(p->x, column, k),
        .column = column,
        .k = k,
        .columns = most(0, least(columns, a->columns - column)),
        .depth = most(0, least(depth, a->depth - k)),
        .padded_columns = columns,
        .runs = depth / run_of(a->out_type),
    };
    const bool whole = p->plain && b.columns == columns && b.depth == depth;
    const bool bytes = a->x_type == PM_INT8; /* the others move as fp16 does */
    if (whole && has_dense_rows(b.x)) {
        bytes ? copy_columns(PM_INT8, a, &b) : copy_columns(PM_FLOAT16, a, &b);
    } else if (whole) {
        bytes ? transpose_columns(PM_INT8, a, &b) : transpose_columns(PM_FLOAT16, a, &b);
    } else if (columns > BLOCK_COLUMNS || depth > BLOCK_DEPTH) {
        for (int64_t i = 0; i < columns; i += BLOCK_COLUMNS)
            for (int64_t j = 0; j < depth; j += BLOCK_DEPTH)
                tile_block(p, column + i, k + j, least(BLOCK_COLUMNS, columns - i),
                           least(BLOCK_DEPTH, depth - j));
    } else {
        encode_block(a, &b);
    }
}

static int tile_blocks(const void *context, int64_t first, int64_t end) {
    const plan *p = context;
    const int64_t depth = p->a->padded_depth, columns = p->a->padded_columns;
    const int64_t down = divide_up(depth, p->block_depth);
    const int64_t across = divide_up(columns, p->block_columns);
    for (int64_t index = first; index < end; index++) {
        const int64_t column =
            (has_dense_rows(p->x) ? index / down : index % across) * p->block_columns;
        const int64_t k = (has_dense_rows(p->x) ? index % down : index / across) * p->block_depth;
        const int64_t wide = least(p->block_columns, columns - column);
        const int64_t deep = least(p->block_depth, depth - k), group = group_of(p->a->out_type);
        tile_block(p, column, k, wide, deep);
        if (p->a->peak) /* while the block is still in the cache */
            raise_peak(packed_at(p->a, column, k), p->a->out_type, wide / group, 2 * group * depth,
                       group * deep, p->a->peak);
    }
    return 0;
}

static int tile_all(const void *arguments) {
    const tile_args *a = arguments;
    const int size = size_of(a->x_type);
    plan p = {a, {a->x, a->x_type, a->n_stride, a->k_stride}, false, BLOCK_COLUMNS, BLOCK_DEPTH};
    p.plain = !a->scales && a->x_type == a->out_type && a->x_type != PM_INT4 && size <= 2 &&
              (a->k_stride == size || a->n_stride == size);
    /* Plain blocks are long in the direction in which x lies, as only memory slows them. */
    if (p.plain && has_dense_rows(p.x)) p.block_depth = 8 * BLOCK_DEPTH;
    if (p.plain && !has_dense_rows(p.x)) {
        p.block_columns = 16 * BLOCK_COLUMNS;
        p.block_depth = BLOCK_DEPTH / 2;
    }
    const int64_t blocks =
        divide_up(a->padded_depth, p.block_depth) * divide_up(a->padded_columns, p.block_columns);
    const int64_t values =
        least(a->padded_depth, p.block_depth) * least(a->padded_columns, p.block_columns);
    return share(blocks, 1, values * (a->scales ? 8 : 2), tile_blocks, &p);
}
