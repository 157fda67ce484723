/* Kernels that read packed int4 weights, two to a byte, without widening them.
 *
 * A tile has 16 bytes for each of 64 columns, so a vector holds one column's run, or two columns'.
 * A run's low nibbles are its even values, and its high nibbles are the odd ones.
 */
#include "kernels/nibbles.h"

enum {
    GROUP = 64,
    TILE_BYTES = GROUP * ATOM,
    TILE_VECTORS = TILE_BYTES / sizeof(vf),
    ROWS = 4,
    RUNS = 4, /* as many as `vdot_nibbles` can add up */
};

typedef struct {
    const pm_gemm *gemm;
    int64_t runs;
    vf *features; /* [row / ROWS][run][ROWS][even, odd] */
    int32_t excess[NIBBLE_ROWS];
} product;

/* Adds a few tiles' products to each lane of `partial`, and prefetches later tiles. */
INLINE void add_strip(int rows, int runs, const vf *features, const char *weights,
                      vu partial[ROWS][TILE_VECTORS]) {
    rolled_for (int first = 0; first < TILE_VECTORS; first += 2) {
        const int bytes = runs * sizeof(vf);
        prefetch(weights + 2 * RUNS * TILE_BYTES + first * bytes, 2 * bytes);
        vf sums[ROWS][2];
        unrolled_for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = (vf){0};
        unrolled_for (int step = 0; step < 2 * runs; step++) {
            const int run = step / 2, odd = step % 2;
            unrolled_for (int i = 0; i < 2; i++) {
                const char *pairs = weights + run * TILE_BYTES + (first + i) * sizeof(vf);
                const vf w = vnibbles(vload(pairs), odd);
                unrolled_for (int row = 0; row < rows; row++)
                    sums[row][i] =
                        vdot_nibbles(w, features[(run * ROWS + row) * 2 + odd], sums[row][i]);
            }
        }
        unrolled_for (int row = 0; row < rows; row++)
            unrolled_for (int i = 0; i < 2; i++)
                partial[row][first + i] += (vu)vnibble_sums(sums[row][i]);
    }
}

INLINE void multiply_rows(int rows, const product *p, int64_t first, const char *weights,
                          uint32_t sums[][GROUP]) {
    const vf *features = p->features + first * p->runs * 2;
    union {
        vu vectors[ROWS][TILE_VECTORS];
        uint32_t lanes[ROWS][GROUP][4];
    } partial;
    memset(&partial, 0, rows * TILE_BYTES);
    int64_t run = 0;
    for (; run + RUNS <= p->runs; run += RUNS)
        add_strip(rows, RUNS, features + run * ROWS * 2, weights + run * TILE_BYTES,
                  partial.vectors);
    for (; run < p->runs; run++)
        add_strip(rows, 1, features + run * ROWS * 2, weights + run * TILE_BYTES, partial.vectors);
    for (int row = 0; row < rows; row++) {
        const uint32_t excess = p->excess[first + row];
        for (int column = 0; column < GROUP; column++) {
            const uint32_t *x = partial.lanes[row][column];
            sums[first + row][column] = x[0] + x[1] + x[2] + x[3] - excess;
        }
    }
}

static int multiply_groups(const void *context, int64_t column, int64_t end) {
    const product *p = context;
    const int64_t rows = p->gemm->rows;
    _Alignas(CACHE_LINE) uint32_t sums[NIBBLE_ROWS][GROUP];
    for (; column < end; column += GROUP) {
        const char *weights = row_at(p->gemm->weights, column, p->runs * ATOM);
        for (int64_t row = 0; row < rows; row += ROWS) {
            if (rows - row == 1) multiply_rows(1, p, row, weights, sums);
            if (rows - row == 2) multiply_rows(2, p, row, weights, sums);
            if (rows - row == 3) multiply_rows(3, p, row, weights, sums);
            if (rows - row >= 4) multiply_rows(4, p, row, weights, sums);
        }
        p->gemm->sink(p->gemm->context, &(pm_block){0, rows, column, GROUP, sums, GROUP});
    }
    return 0;
}

int stream_nibbles(const pm_gemm *gemm) {
    product p = {.gemm = gemm, .runs = gemm->depth / 32};
    p.features = pm_scratch(round_up(gemm->rows, ROWS) * most(1, p.runs) * 2 * sizeof(vf));
    if (!p.features) return -ENOMEM;
    for (int64_t row = 0; row < gemm->rows; row++) {
        vf *out = p.features + (row / ROWS * p.runs * ROWS + row % ROWS) * 2;
        const char *first = pm_atom(&gemm->features, row, 0);
        for (int64_t run = 0; run < p.runs; run++, out += ROWS * 2) {
            int8_t values[2 * ATOM];
            even_then_odd(gemm, first, run, values);
            out[0] = vload_atoms((const char *)values, 0);
            out[1] = vload_atoms((const char *)values + ATOM, 0);
            for (int i = 0; i < 2 * ATOM; i++) p.excess[row] += NIBBLE_BIAS * values[i];
        }
    }
    const int64_t cost = p.runs * ATOM * divide_up(gemm->rows, 2);
    return share(gemm->columns, GROUP, cost, multiply_groups, &p);
}

static int total_groups(const void *context, int64_t first, int64_t end);

/* For each slice of `slice` rows and each column, the sum of the positive weights and the sum of
 * all of them. Both results are [slices][columns]. */
PM_KERNEL(int4_totals, const char *weights; int64_t depth; int64_t columns; int64_t slice;
          int16_t * positive; int16_t * total;) {
    if (a->depth % 32 || a->columns % GROUP || a->slice % 32) return -EINVAL;
    if (a->slice <= 0 || a->slice > 4096) return -EINVAL; /* or a sum might not fit */
    return share(a->columns, GROUP, a->depth, total_groups, a);
}

/* Each half of a lane gets the sum of its four nibbles. */
INLINE vu sum_nibbles(vu x) {
    const vu bytes = (x & 0x0f0f0f0f) + (x >> 4 & 0x0f0f0f0f);
    return (bytes + (bytes >> 8)) & 0x00ff00ff;
}

static int total_groups(const void *context, int64_t column, int64_t end) {
    const int4_totals_args *a = context;
    for (; column < end; column += GROUP) {
        const char *weights = row_at(a->weights, column, a->depth / 2);
        for (int64_t k = 0; k < a->depth; k += a->slice) {
            const int64_t depth = least(a->slice, a->depth - k);
            union {
                vu vectors[TILE_VECTORS];
                uint16_t halves[GROUP][8];
            } positive = {0}, raised = {0};
            for (int64_t run = 0; run < depth / 32; run++) {
                for (int i = 0; i < TILE_VECTORS; i++, weights += sizeof(vf)) {
                    const vu x = (vu)vload(weights), no_sign = ~x & 0x88888888;
                    positive.vectors[i] += sum_nibbles(x & (no_sign - (no_sign >> 3)));
                    raised.vectors[i] += sum_nibbles(x ^ 0x88888888); /* each weight plus 8 */
                }
            }
            for (int i = 0; i < GROUP; i++) {
                int32_t above = 0, all = -8 * depth;
                for (int j = 0; j < 8; j++)
                    above += positive.halves[i][j], all += raised.halves[i][j];
                a->positive[k / a->slice * a->columns + column + i] = above;
                a->total[k / a->slice * a->columns + column + i] = all;
            }
        }
    }
    return 0;
}
