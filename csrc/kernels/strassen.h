/* Part of dots.c: large int8 products in seven eighths of the work, where bytes must be widened.
 *
 * Strassen (1969) multiplies matrices of 2 x 2 blocks with seven products of sums of blocks.
 * Widened values leave room for those sums, and the results are exact. The halves of the rows are
 * two tiles in a row, those of the depth are the even and the odd runs, and those of the columns
 * are the two panels of a group. Features are laid out as [product][pair of tiles][pair of
 * runs][row][part].
 */

enum { PRODUCTS = 7, PAIR_ROWS = 2 * DOT_ROWS, PANEL_SIZE = PANEL_BYTES / sizeof(vf) };

/* What each product takes of the four blocks of A and of B, and gives to those of the result. */
static const struct {
    int8_t a[4], b[4], c[4];
} STRASSEN[PRODUCTS] = {
    {{1, 0, 0, 1}, {1, 0, 0, 1}, {1, 0, 0, 1}},  {{0, 0, 1, 1}, {1, 0, 0, 0}, {0, 0, 1, -1}},
    {{1, 0, 0, 0}, {0, 1, 0, -1}, {0, 1, 0, 1}}, {{0, 0, 0, 1}, {-1, 0, 1, 0}, {1, 0, 1, 0}},
    {{1, 1, 0, 0}, {0, 0, 0, 1}, {-1, 1, 0, 0}}, {{-1, 0, 1, 0}, {1, 1, 0, 0}, {0, 0, 0, 1}},
    {{0, 1, 0, -1}, {0, 0, 1, 1}, {1, 0, 0, 0}},
};

/* Of four blocks, which lie `stride` vectors apart. */
INLINE vf sum_of_blocks(const int8_t signs[4], const vf *blocks, int stride) {
    vhalves sum = {0};
    unrolled_for (int i = 0; i < 4; i++) sum += signs[i] * (vhalves)blocks[i * stride];
    return (vf)sum;
}

INLINE char *paired_features(const slab *s, int product, int64_t row, int64_t run) {
    const int64_t tile = product * divide_up(s->rows, PAIR_ROWS) + row / PAIR_ROWS;
    return row_at(s->features, (tile * s->runs + run) / 2 * DOT_ROWS + row % DOT_ROWS,
                  feature_bytes(PM_INT8));
}

/* A row has an excess for each half of the columns. */
static void lay_out_two_rows(const slab *s, int64_t row) {
    const pm_atoms *features = &s->gemm->features;
    const char *rows[2] = {NULL, NULL};
    for (int i = 0; i < 2 && row + i * DOT_ROWS < s->rows; i++)
        rows[i] = pm_atom(features, s->row + row + i * DOT_ROWS, 0);
    vf excess[PRODUCTS] = {0};
    for (int64_t run = 0; run < s->runs; run += 2) {
        vf blocks[4][2] = {0};
        unrolled_for (int i = 0; i < 4; i++)
            if (rows[i / 2])
                lay_out_step(PM_INT8, s->gemm, rows[i / 2], run + i % 2, (char *)blocks[i]);
        unrolled_for (int p = 0; p < PRODUCTS; p++) {
            vf *out = (vf *)paired_features(s, p, row, run);
            unrolled_for (int i = 0; i < 2; i++)
                out[i] = sum_of_blocks(STRASSEN[p].a, &blocks[0][i], 2);
            excess[p] = vdot(out[0], out[1], excess[p]);
        }
    }
    for (int i = 0; i < 4; i++) {
        uint32_t total = 0;
        for (int p = 0; p < PRODUCTS; p++)
            for (int lane = 0; lane < LANES; lane++)
                total += STRASSEN[p].c[i] * ((vu)excess[p])[lane];
        s->excess[2 * (row + i / 2 * DOT_ROWS) + i % 2] = total;
    }
}

static int lay_out_by_seven(const void *s, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row++)
        if (row % PAIR_ROWS < DOT_ROWS) lay_out_two_rows(s, row);
    return 0;
}

/* Makes one product's panel, and `own` as `pack_panel` does. */
INLINE void sum_panels(int product, const vf *blocks, int64_t steps, vf *panel, vf *own) {
    const int size = step_vectors(PM_INT8), half = size / 2;
    unrolled_for (int i = 0; i < PANEL_VECTORS; i++) own[i] = (vf){0};
    for (int64_t at = 0; at < steps * size; at += size)
        unrolled_for (int i = 0; i < half; i++) {
            const vf even = sum_of_blocks(STRASSEN[product].b, blocks + at + i, PANEL_SIZE);
            const vf odd = sum_of_blocks(STRASSEN[product].b, blocks + at + half + i, PANEL_SIZE);
            panel[at + i] = even, panel[at + half + i] = odd;
            own[i % PANEL_VECTORS] = vdot(even, odd, own[i % PANEL_VECTORS]);
        }
}

/* Adds one product of a pair of tiles to the blocks of `out` that it is part of. */
__attribute__((noinline)) static void add_product(int product, const char *x, const vf *panel,
                                                  const vf *own, int64_t steps, uint32_t *out,
                                                  int64_t pitch) {
    tile_sums sums;
    unrolled_for (int row = 0; row < DOT_ROWS; row++)
        unrolled_for (int i = 0; i < PANEL_VECTORS; i++) sums[row][i] = (vf) - (vu)own[i];
    for (; steps; steps--, x += DOT_ROWS * feature_bytes(PM_INT8), panel += step_vectors(PM_INT8))
        multiply_paired(DOT_ROWS, x, panel, sums);
    rolled_for (int block = 0; block < 4; block++) {
        const int sign = STRASSEN[product].c[block];
        if (!sign) continue;
        unrolled_for (int row = 0; row < DOT_ROWS; row++) {
            unrolled_for (int i = 0; i < PANEL_VECTORS; i++) {
                uint32_t *at = out + (block / 2 * DOT_ROWS + row) * pitch + block % 2 * PANEL;
                const vu old = (vu)vload(at + i * LANES), sum = (vu)sums[row][i];
                vstore(at + i * LANES, (vf)(sign > 0 ? old + sum : old - sum));
            }
        }
    }
}

static void multiply_by_seven(const slab *s, const pm_block *block) {
    vf blocks[4 * PANEL_SIZE], panel[PANEL_SIZE], own[PANEL_VECTORS];
    const int64_t first = block->row - s->row, pitch = block->pitch, size = step_vectors(PM_INT8);
    const int64_t even = 2 * divide_up(s->runs / 2, divide_up(s->runs / 2, PANEL_SIZE / size));
    uint32_t *sums = block->sums;
    for (int64_t row = 0; row < round_up(block->rows, PAIR_ROWS); row++)
        for (int64_t column = 0; column < block->columns; column += LANES)
            vstore(sums + row * pitch + column,
                   (vf)((vu){0} - s->excess[2 * (first + row) + column / PANEL % 2]));
    for (int64_t run = 0; run < s->runs; run += even) {
        const int64_t steps = least(even, s->runs - run) / 2;
        for (int64_t column = 0; column < block->columns; column += 2 * PANEL) {
            for (int64_t i = 0; i < 4 * steps; i++) {
                const int64_t left = block->column + column + i % 2 * PANEL;
                pack_panel(PM_INT8, weights_at(PM_INT8, s, left, run + i / 2), 1,
                           blocks + i % 4 * PANEL_SIZE + i / 4 * size, own);
            }
            unrolled_for (int p = 0; p < PRODUCTS; p++) {
                sum_panels(p, blocks, steps, panel, own);
                for (int64_t row = 0; row < block->rows; row += PAIR_ROWS)
                    add_product(p, paired_features(s, p, first + row, run), panel, own, steps,
                                sums + row * pitch + column, pitch);
            }
        }
    }
}
