/* What gemm.c, which cuts a product into blocks, asks of the loops of one precision.
 *
 * A slab is as many rows of features as are laid out at a time. Few rows stream the packed weights
 * where they lie. More rows pass over panels of them, which are transposed first.
 */
#pragma once

#include "kernels/common.h"
#include "kernels/gemm.h"

enum { MOST_STREAMED = 8 };

typedef struct slab slab;

typedef struct {
    int64_t tile_rows;   /* the rows that pass over a panel together, a divisor of 24 */
    int64_t stream_rows; /* the most that stream, up to MOST_STREAMED */
    int64_t run_bytes;   /* of one row's run, once it is laid out */
    /* Lays out some of a slab's rows. Those past its end are zeros. */
    range_work lay_out;
    /* All of its rows times the group of weights that starts at `column`. */
    void (*stream)(const slab *s, int64_t column, void *sums, int64_t pitch);
    /* Fills in a block's sums, and may write as far as the end of its last tile of rows. */
    void (*multiply)(const slab *s, const pm_block *block);
} product_loops;

struct slab {
    const pm_gemm *gemm;
    const product_loops *loops;
    int64_t runs; /* in a row */
    int64_t row, rows;
    int64_t block_rows, block_columns, wide_blocks;
    void *features;
    uint32_t *excess; /* for each row: what the loops of dots.c must take off its sums */
};

INLINE bool streams(const slab *s) { return s->gemm->rows <= s->loops->stream_rows; }

INLINE const char *weights_at(int type, const slab *s, int64_t column, int64_t run) {
    const int group = group_of(type);
    const int64_t index = (column / group * s->runs + run) * group + column % group;
    return (const char *)s->gemm->weights + index * run_bytes(type);
}

/* Makes a copy for one type of a file's `lay_out`, `stream` and `multiply`. */
#define DEFINE_LOOPS(type)                                                                         \
    static int lay_out_##type(const void *s, int64_t first, int64_t end) {                         \
        return lay_out(type, s, first, end);                                                       \
    }                                                                                              \
    static void stream_##type(const slab *s, int64_t column, void *sums, int64_t pitch) {          \
        stream(type, s, column, sums, pitch);                                                      \
    }                                                                                              \
    static void multiply_##type(const slab *s, const pm_block *block) { multiply(type, s, block); }
#define LIST_LOOPS(type) lay_out_##type, stream_##type, multiply_##type

/* The loops of dots.c, for int8 weights and then for int4 ones. */
typedef const product_loops dot_loops[2];
extern dot_loops PM_NAME(pm_dots), pm_dots_avxvnni, pm_dots_avx512vnni;
/* Those of strassen.h, for an even number of runs and no `source`. */
extern const product_loops pm_large_int8_avx2;
