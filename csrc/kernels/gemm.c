/* Blocks a matrix product for the caches and shares it among threads.
 *
 * Features are widened into tiles once, a slab of rows at a time. Each thread then takes blocks of
 * the product. The order of a sum's additions depends on the shape alone, never on the threads.
 */
#include "kernels/gemm.h"

#include "kernels/moves.h"
#include "kernels/multiply.h"
#include "kernels/nibbles.h"

enum {
    SLAB_ROWS = 264,      /* whole tiles on every instruction set */
    SLAB_BYTES = 8 << 20, /* bounds the scratch when rows are very long */
    BLOCK_COLUMNS = 64,
    STREAM_COLUMNS = 256,
};

typedef struct {
    const pm_gemm *gemm;
    vf *tiles;
    int64_t runs, vectors; /* in a row */
    int64_t row, rows;
    int64_t block_rows, block_columns;
} slab;

INLINE int widen_rows(int type, const slab *s, int64_t first, int64_t end) {
    const pm_atoms features = s->gemm->features;
    for (int64_t row = first; row < end; row++) {
        vf *out = s->tiles + row / TILE_ROWS * TILE_ROWS * s->vectors + row % TILE_ROWS;
        if (row >= s->rows) {
            for (int64_t i = 0; i < s->vectors; i++) out[i * TILE_ROWS] = (vf){0};
            continue;
        }
        if (s->gemm->source) {
            s->gemm->source(s->gemm->context, s->row + row, out);
            continue;
        }
        const char *atom = pm_atom(&features, s->row + row, 0);
        for (int64_t index = 0; index < s->runs; index++) {
            char run[4 * ATOM];
            if (type == PM_INT4)
                even_then_odd(s->gemm, atom, index, (int8_t *)run);
            else
                unrolled_for (int i = 0; i < run_bytes(type); i += ATOM, atom += features.surface)
                    memcpy(run + i, atom, ATOM);
            unrolled_for (int i = 0; i < run_vectors(type); i++, out += TILE_ROWS)
                *out = widen(type == PM_INT4 ? PM_INT8 : type, run, i);
        }
    }
    return 0;
}

INLINE const char *weights_at(int type, const slab *s, int64_t column, int64_t run) {
    const int group = group_of(type);
    const int64_t index = (column / group * s->runs + run) * group + column % group;
    return (const char *)s->gemm->weights + index * run_bytes(type);
}

INLINE int stream_columns(int type, const slab *s, int64_t first, int64_t end) {
    float sums[STREAM_ROWS * STREAM_COLUMNS];
    for (; first < end; first += STREAM_COLUMNS) {
        const int64_t columns = least(STREAM_COLUMNS, end - first);
        for (int64_t column = 0; column < columns; column += group_of(type)) {
            const char *weights = weights_at(type, s, first + column, 0);
            stream_rows(type, s->rows, s->tiles, weights, s->runs, sums + column, STREAM_COLUMNS,
                        false);
        }
        const pm_block block = {s->row, s->rows, first, columns, sums, STREAM_COLUMNS};
        s->gemm->sink(s->gemm->context, &block);
    }
    return 0;
}

INLINE void multiply_block(int type, const slab *s, const pm_block *block) {
    vf panel[PANEL_WORDS * PANEL_VECTORS];
    const int64_t most_runs = PANEL_WORDS / LANES / run_vectors(type);
    const int64_t step = divide_up(s->runs, most(1, divide_up(s->runs, most_runs)));
    const vf *tiles = s->tiles + (block->row - s->row) * s->vectors;
    int64_t run = 0;
    do {
        const int64_t runs = least(step, s->runs - run);
        for (int64_t column = 0; column < block->columns; column += PANEL) {
            pack_panel(type, weights_at(type, s, block->column + column, run), runs, panel);
            multiply_panel(type, block->rows, tiles + run * run_vectors(type) * TILE_ROWS,
                           s->vectors * TILE_ROWS, panel, runs * run_vectors(type),
                           (float *)block->sums + column, BLOCK_COLUMNS, run > 0);
        }
        run += step;
    } while (run < s->runs);
}

INLINE int multiply_blocks(int type, const slab *s, int64_t first, int64_t end) {
    _Alignas(CACHE_LINE) float sums[SLAB_ROWS * BLOCK_COLUMNS];
    const int64_t down = divide_up(s->rows, s->block_rows);
    for (int64_t index = first; index < end; index++) {
        const int64_t row = index % down * s->block_rows, column = index / down * s->block_columns;
        const pm_block block = {
            .row = s->row + row,
            .rows = least(s->block_rows, s->rows - row),
            .column = column,
            .columns = least(s->block_columns, s->gemm->columns - column),
            .sums = sums,
            .pitch = BLOCK_COLUMNS,
        };
        multiply_block(type, s, &block);
        s->gemm->sink(s->gemm->context, &block);
    }
    return 0;
}

#define SPECIALISE(loop, type)                                                                     \
    static int loop##_##type(const void *s, int64_t first, int64_t end) {                          \
        return loop(type, s, first, end);                                                          \
    }
#define DEFINE_LOOPS(type)                                                                         \
    SPECIALISE(widen_rows, type) SPECIALISE(stream_columns, type) SPECIALISE(multiply_blocks, type)
#define LIST_LOOPS(type)                                                                           \
    [type] = {widen_rows_##type, stream_columns_##type, multiply_blocks_##type},
#define EACH_PRECISION(f)                                                                          \
    f(PM_INT4) f(PM_INT8) f(PM_INT16) f(PM_FLOAT16) f(PM_BFLOAT16) f(PM_TF32) f(PM_FLOAT32)

EACH_PRECISION(DEFINE_LOOPS)

static const struct {
    range_work widen, stream, multiply;
} loops[] = {EACH_PRECISION(LIST_LOOPS)};

/* Large blocks repack the least. They shrink only until every thread has several. */
static int64_t choose_blocks(slab *s) {
    const int64_t columns = s->gemm->columns, wanted = pm_threads() > 1 ? 4 * pm_threads() : 1;
    s->block_columns = BLOCK_COLUMNS;
    while (s->block_columns > group_of(s->gemm->precision) && columns < wanted * s->block_columns)
        s->block_columns /= 2;
    const int64_t across = divide_up(columns, s->block_columns);
    const int64_t down = least(divide_up(wanted, across), divide_up(s->rows, 64));
    s->block_rows = round_up(divide_up(s->rows, down), TILE_ROWS);
    return across * divide_up(s->rows, s->block_rows);
}

static void multiply_slab(slab *s) {
    const int64_t type = s->gemm->precision, row_bytes = s->vectors * (int64_t)sizeof(vf);
    if (s->gemm->rows <= STREAM_ROWS) {
        loops[type].widen(s, 0, s->rows);
        share(s->gemm->columns, group_of(type), s->runs * run_bytes(type), loops[type].stream, s);
        return;
    }
    share(round_up(s->rows, 2), 4 * TILE_ROWS, row_bytes, loops[type].widen, s);
    const int64_t blocks = choose_blocks(s);
    share(blocks, 1, s->block_rows * s->block_columns * row_bytes / 8, loops[type].multiply, s);
}

int PM_NAME(pm_gemm_run)(const pm_gemm *gemm) {
    if (gemm->rows == 0 || gemm->columns == 0) return 0;
    if (gemm->precision == PM_INT4 && gemm->rows <= NIBBLE_ROWS) return stream_nibbles(gemm);
    slab s = {.gemm = gemm, .runs = gemm->depth / run_of(gemm->precision)};
    s.vectors = s.runs * run_vectors(gemm->precision);
    const int64_t row_bytes = most(1, s.vectors) * sizeof(vf);
    const int64_t most_rows = least(SLAB_ROWS, most(4 * TILE_ROWS, SLAB_BYTES / row_bytes));
    const int64_t step =
        round_up(divide_up(gemm->rows, divide_up(gemm->rows, most_rows)), TILE_ROWS);
    if (!(s.tiles = pm_scratch(step * row_bytes))) return -ENOMEM;
    for (; s.row < gemm->rows; s.row += step) {
        s.rows = least(step, gemm->rows - s.row);
        multiply_slab(&s);
    }
    return 0;
}

static void store_block(void *context, const pm_block *block) {
    const atom_block where = {context, block->row, block->rows, block->column / 4,
                              block->columns / 4};
    write_atoms(&where, block->sums, block->pitch * 4);
}

PM_KERNEL(gemm, int64_t precision; const pm_piece *features; const void *weights; int64_t rows;
          int64_t depth; int64_t columns; const pm_piece *out; int64_t int8_features;) {
    const int64_t type = a->precision;
    if (type < 0 || type > PM_TF32 || type == PM_FLOAT32 || !loops[type].widen) return -EINVAL;
    if (a->depth % run_of(type) || a->columns % group_of(type)) return -EINVAL;
    if (a->int8_features && type != PM_INT4) return -EINVAL;
    pm_atoms out = a->out->atoms;
    const pm_gemm gemm = {
        type,       a->features->atoms, a->weights, a->rows,          a->depth,
        a->columns, store_block,        &out,       a->int8_features, NULL,
    };
    return PM_NAME(pm_gemm_run)(&gemm);
}
