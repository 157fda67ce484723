/* Blocks a matrix product for the caches and shares it among threads.
 *
 * Features are laid out once, a slab of rows at a time. Each thread then takes blocks of the
 * product. The order of a sum's additions depends on the shape alone, never on the threads.
 * The loops for 16 and 32 bits are those of multiply.h, and dots.c has the others.
 */
#include "kernels/moves.h"
#include "kernels/multiply.h"
#include "kernels/slab.h"

enum {
    SLAB_ROWS = 264,      /* whole tiles on every instruction set */
    SLAB_BYTES = 8 << 20, /* bounds the scratch when rows are very long */
    BLOCK_COLUMNS = 64,
    STREAM_COLUMNS = 256,
    STREAM_BYTES = 8 << 20,   /* the most weights in one portion */
    LEAST_SHARED = 768 << 10, /* bytes of features times columns: less isn't worth a thread */
};

INLINE int lay_out(int type, const slab *s, int64_t first, int64_t end) {
    const pm_atoms features = s->gemm->features;
    const int64_t vectors = s->runs * run_vectors(type);
    for (int64_t row = first; row < end; row++) {
        vf *out = (vf *)s->features + row / TILE_ROWS * TILE_ROWS * vectors + row % TILE_ROWS;
        if (row >= s->rows) {
            for (int64_t i = 0; i < vectors; i++) out[i * TILE_ROWS] = (vf){0};
            continue;
        }
        if (s->gemm->source) {
            s->gemm->source(s->gemm->context, s->row + row, (char *)out, TILE_ROWS * sizeof(vf));
            continue;
        }
        const char *atom = pm_atom(&features, s->row + row, 0);
        for (int64_t index = 0; index < s->runs; index++) {
            char run[4 * ATOM];
            unrolled_for (int i = 0; i < run_bytes(type); i += ATOM, atom += features.surface)
                memcpy(run + i, atom, ATOM);
            unrolled_for (int i = 0; i < run_vectors(type); i++, out += TILE_ROWS)
                *out = widen(type, run, i);
        }
    }
    return 0;
}

INLINE void stream(int type, const slab *s, int64_t column, float *sums, int64_t pitch) {
    const char *weights = weights_at(type, s, column, 0);
    stream_rows(type, s->rows, s->features, weights, s->runs, sums, pitch, false);
}

INLINE void multiply(int type, const slab *s, const pm_block *block) {
    vf panel[PANEL_WORDS * PANEL_VECTORS];
    const int64_t most_runs = PANEL_WORDS / LANES / run_vectors(type);
    const int64_t step = divide_up(s->runs, most(1, divide_up(s->runs, most_runs)));
    const int64_t vectors = s->runs * run_vectors(type);
    const vf *tiles = (const vf *)s->features + (block->row - s->row) * vectors;
    int64_t run = 0;
    do {
        const int64_t runs = least(step, s->runs - run);
        for (int64_t column = 0; column < block->columns; column += PANEL) {
            pack_panel(type, weights_at(type, s, block->column + column, run), runs, panel);
            multiply_panel(type, block->rows, tiles + run * run_vectors(type) * TILE_ROWS,
                           vectors * TILE_ROWS, panel, runs * run_vectors(type),
                           (float *)block->sums + column, BLOCK_COLUMNS, run > 0);
        }
        run += step;
    } while (run < s->runs);
}

DEFINE_LOOPS(PM_INT16)
DEFINE_LOOPS(PM_FLOAT16)
DEFINE_LOOPS(PM_BFLOAT16)
DEFINE_LOOPS(PM_TF32)
DEFINE_LOOPS(PM_FLOAT32)

/* NULL if the type has no product. */
static const product_loops *loops_for(int64_t type) {
    static const product_loops words[] = {
        [PM_INT16] = {TILE_ROWS, STREAM_ROWS, 128, LIST_LOOPS(PM_INT16)},
        [PM_FLOAT16] = {TILE_ROWS, STREAM_ROWS, 128, LIST_LOOPS(PM_FLOAT16)},
        [PM_BFLOAT16] = {TILE_ROWS, STREAM_ROWS, 128, LIST_LOOPS(PM_BFLOAT16)},
        [PM_TF32] = {TILE_ROWS, STREAM_ROWS, 64, LIST_LOOPS(PM_TF32)},
        [PM_FLOAT32] = {TILE_ROWS, STREAM_ROWS, 64, LIST_LOOPS(PM_FLOAT32)},
    };
    if (type != PM_INT8 && type != PM_INT4)
        return type >= 0 && type <= PM_TF32 && words[type].lay_out ? &words[type] : NULL;
#if defined(PM_AVX2) && defined(PM_HAS_VNNI)
    if (pm_vnni == PM_AVX_VNNI) return &pm_dots_avxvnni[type == PM_INT4];
    if (pm_vnni == PM_AVX512_VNNI) return &pm_dots_avx512vnni[type == PM_INT4];
#endif
    return &PM_NAME(pm_dots)[type == PM_INT4];
}

static const product_loops *best_loops(const pm_gemm *gemm) {
    const product_loops *usual = loops_for(gemm->precision);
#ifdef PM_AVX2
    const bool is_large = gemm->rows >= 64 && gemm->depth >= 256 && gemm->columns >= 256;
    if (usual == &pm_dots_avx2[0] && is_large && gemm->depth % 64 == 0 && !gemm->source)
        return &pm_large_int8_avx2;
#endif
    return usual;
}

static int stream_columns(const void *context, int64_t first, int64_t end) {
    const slab *s = context;
    _Alignas(CACHE_LINE) float sums[MOST_STREAMED * STREAM_COLUMNS];
    for (; first < end; first += STREAM_COLUMNS) {
        const int64_t columns = least(STREAM_COLUMNS, end - first);
        for (int64_t column = 0; column < columns; column += group_of(s->gemm->precision))
            s->loops->stream(s, first + column, sums + column, STREAM_COLUMNS);
        const pm_block block = {s->row, s->rows, first, columns, sums, STREAM_COLUMNS};
        s->gemm->sink(s->gemm->context, &block);
    }
    return 0;
}

/* The last blocks are narrow, so that the threads end together. */
static void multiply_block(void *context, int64_t index) {
    const slab *s = context;
    _Alignas(CACHE_LINE) float sums[SLAB_ROWS * BLOCK_COLUMNS];
    const int64_t down = divide_up(s->rows, s->block_rows), across = index / down;
    const int64_t narrow = group_of(s->gemm->precision), wide = least(across, s->wide_blocks);
    const int64_t row = index % down * s->block_rows;
    const pm_block block = {
        .row = s->row + row,
        .rows = least(s->block_rows, s->rows - row),
        .column = wide * s->block_columns + (across - wide) * narrow,
        .columns = across < s->wide_blocks ? s->block_columns : narrow,
        .sums = sums,
        .pitch = BLOCK_COLUMNS,
    };
    s->loops->multiply(s, &block);
    s->gemm->sink(s->gemm->context, &block);
}

/* Large blocks repack the least. They shrink only until every thread has several. */
static int64_t choose_blocks(slab *s) {
    const int64_t columns = s->gemm->columns, wanted = pm_threads() > 1 ? 4 * pm_threads() : 1;
    s->block_columns = BLOCK_COLUMNS;
    while (s->block_columns > group_of(s->gemm->precision) && columns < wanted * s->block_columns)
        s->block_columns /= 2;
    const int64_t across = divide_up(columns, s->block_columns);
    const int64_t down = least(divide_up(wanted, across), divide_up(s->rows, 64));
    s->block_rows = round_up(divide_up(s->rows, down), s->loops->tile_rows);
    s->wide_blocks = most(0, columns / s->block_columns - (pm_threads() - 1));
    const int64_t left = columns - s->wide_blocks * s->block_columns;
    return (s->wide_blocks + left / group_of(s->gemm->precision)) *
           divide_up(s->rows, s->block_rows);
}

static void multiply_slab(slab *s) {
    const int64_t type = s->gemm->precision, tile_rows = s->loops->tile_rows;
    const int64_t row_bytes = s->runs * s->loops->run_bytes;
    if (streams(s)) {
        s->loops->lay_out(s, 0, s->rows);
        const int64_t cost = s->runs * run_bytes(type) * divide_up(s->rows, 2);
        /* A portion's first weights come without a prefetch, so each thread gets few. */
        const int64_t even = divide_up(s->gemm->columns, pm_threads());
        const int64_t step =
            least(even, divide_up(STREAM_BYTES, most(1, s->runs) * run_bytes(type)));
        share(s->gemm->columns, round_up(step, group_of(type)), cost, stream_columns, s);
        return;
    }
    share(round_up(s->rows, tile_rows), 4 * tile_rows, row_bytes, s->loops->lay_out, s);
    const int64_t blocks = choose_blocks(s);
    if (s->rows * s->gemm->columns * row_bytes >= LEAST_SHARED)
        pm_parallel(blocks, multiply_block, s);
    else
        for (int64_t index = 0; index < blocks; index++) multiply_block(s, index);
}

int PM_NAME(pm_gemm_run)(const pm_gemm *gemm) {
    if (gemm->rows == 0 || gemm->columns == 0) return 0;
    uint32_t excess[2 * SLAB_ROWS];
    slab s = {gemm, best_loops(gemm), gemm->depth / run_of(gemm->precision), .excess = excess};
    const int64_t row_bytes = most(1, s.runs) * s.loops->run_bytes, tile_rows = s.loops->tile_rows;
    const int64_t most_rows = least(SLAB_ROWS, most(4 * tile_rows, SLAB_BYTES / row_bytes));
    const int64_t step =
        round_up(divide_up(gemm->rows, divide_up(gemm->rows, most_rows)), tile_rows);
    if (!(s.features = pm_scratch(step * row_bytes))) return -ENOMEM;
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
    if (type == PM_FLOAT32 || !loops_for(type)) return -EINVAL;
    if (a->depth % run_of(type) || a->columns % group_of(type)) return -EINVAL;
    if (a->int8_features && type != PM_INT4) return -EINVAL;
    pm_atoms out = a->out->atoms;
    const pm_gemm gemm = {
        type,       a->features->atoms, a->weights, a->rows,          a->depth,
        a->columns, store_block,        &out,       a->int8_features, NULL,
    };
    return PM_NAME(pm_gemm_run)(&gemm);
}
