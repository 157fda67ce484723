/* The inner loops of matrix multiplication in floats and int16, for gemm and attention.
 *
 * Operands are first widened to 32-bit words: a float, or an int16 as an int32. From there on all
 * precisions have one shape, and differ in the multiply-add alone. Every function takes `type` as a
 * constant, and is inlined into a copy for that type.
 *
 * Features lie in tiles, as [vector along K][TILE_ROWS]. Few rows stream the packed weights as they
 * are. Many rows first transpose them into a panel, [word along K][PANEL columns].
 */
#pragma once

#include "kernels/common.h"

enum {
    PANEL = 16,
    PANEL_VECTORS = PANEL / LANES,
    PANEL_WORDS = 256, /* 16 KiB, which stay in the first-level cache while features pass by */
    STREAM_ROWS = TILE_ROWS < 4 ? TILE_ROWS : 4,
    LARGEST_GROUP = 16,
    STRIP_RUNS = 6,
};

INLINE int run_vectors(int type) { return run_of(type) / LANES; }

INLINE vf add(int type, vf a, vf b) { return is_float(type) ? a + b : (vf)((vu)a + (vu)b); }

INLINE vf multiply_add(int type, vf a, vf b, vf sums) {
    if (is_float(type)) return vaccumulate(a, b, sums);
    return (vf)((vu)a * (vu)b + (vu)sums);
}

INLINE vf multiply_add_lane(int type, vf a, vlanes b, int lane, vf sums) {
    if (is_float(type)) return vaccumulate_lane(a, b, lane, sums);
    return multiply_add(type, a, vsplat(b[lane]), sums);
}

/* Vector `index` of a run. */
INLINE vf widen(int type, const char *run, int index) {
    if (type == PM_FLOAT16) return vload_f16(run + index * LANES * 2);
    if (type == PM_BFLOAT16) return vload_bf16(run + index * LANES * 2);
    if (type == PM_INT16) return (vf)vload_i16(run + index * LANES * 2);
    const vf words = vload(run + index * LANES * 4);
    return type == PM_TF32 ? (vf)((vu)words >> 13 << 13) : words;
}

INLINE void store_sums(int type, float *out, vf sums, bool accumulate) {
    vstore(out, accumulate ? add(type, vload(out), sums) : sums);
}

/* Stores or adds each lane's share of `columns` dot products of a few runs. */
INLINE void stream_strip(int type, int rows, int columns, const vf *tile, const char *weights,
                         int64_t runs, const char *ahead, vf *partial, bool accumulate) {
    const int bytes = run_bytes(type);
    vf totals[STREAM_ROWS][4];
    unrolled_for (int row = 0; row < rows; row++)
        unrolled_for (int column = 0; column < columns; column++) totals[row][column] = (vf){0};
    rolled_for (; runs > 0; runs--, weights += group_of(type) * bytes, ahead += columns * bytes) {
        prefetch(ahead, columns * bytes);
        unrolled_for (int i = 0; i < run_vectors(type); i++, tile += TILE_ROWS) {
            unrolled_for (int column = 0; column < columns; column++) {
                const vf w = widen(type, weights + column * bytes, i);
                unrolled_for (int row = 0; row < rows; row++)
                    totals[row][column] = multiply_add(type, w, tile[row], totals[row][column]);
            }
        }
    }
    unrolled_for (int row = 0; row < rows; row++)
        unrolled_for (int column = 0; column < columns; column++)
            store_sums(type, (float *)&partial[row * LARGEST_GROUP + column], totals[row][column],
                       accumulate);
}

/* sums[row][column] for one group of weights. Strips cross the weights a few runs at a time, while
 * the next runs are prefetched in the order of their addresses. */
INLINE void stream_group(int type, int rows, const vf *tile, const char *weights, int64_t runs,
                         float *sums, int64_t pitch, bool accumulate) {
    const int group = group_of(type), bytes = run_bytes(type);
    /* A strip has no more sums than a tile, so that they fit the registers. */
    const int columns = 4 * rows <= TILE_ROWS * PANEL_VECTORS ? 4 : 2;
    vf partial[STREAM_ROWS][LARGEST_GROUP];
    int64_t run = 0;
    do {
        const int64_t count = least(STRIP_RUNS, runs - run);
        for (int column = 0; column < group; column += columns)
            stream_strip(type, rows, columns, tile, weights + column * bytes, count,
                         weights + (STRIP_RUNS * group + column * count) * bytes,
                         &partial[0][column], run > 0);
        tile += count * run_vectors(type) * TILE_ROWS;
        weights += count * group * bytes;
        run += count;
    } while (run < runs);
    for (int row = 0; row < rows; row++) {
        for (int column = 0; column < group; column += LANES) {
            vf v[LANES];
            unrolled_for (int i = 0; i < LANES; i++) v[i] = partial[row][column + i];
            vtranspose(v);
            unrolled_for (int i = 1; i < LANES; i++) v[0] = add(type, v[0], v[i]);
            store_sums(type, sums + row * pitch + column, v[0], accumulate);
        }
    }
}

/* The same for up to STREAM_ROWS rows, with a loop of its own for each count. */
INLINE void stream_rows(int type, int64_t rows, const vf *tile, const char *weights, int64_t runs,
                        float *sums, int64_t pitch, bool accumulate) {
    if (rows == 1) stream_group(type, 1, tile, weights, runs, sums, pitch, accumulate);
    if (rows == 2) stream_group(type, 2, tile, weights, runs, sums, pitch, accumulate);
    if (rows == 3 && STREAM_ROWS > 2)
        stream_group(type, 3, tile, weights, runs, sums, pitch, accumulate);
    if (rows == 4 && STREAM_ROWS > 2)
        stream_group(type, 4, tile, weights, runs, sums, pitch, accumulate);
}

/* `weights` points at the first run of the panel's first column. */
INLINE void pack_panel(int type, const char *weights, int64_t runs, vf *panel) {
    for (int64_t run = 0; run < runs; run++, weights += group_of(type) * run_bytes(type)) {
        prefetch(weights + 4 * group_of(type) * run_bytes(type), PANEL * run_bytes(type));
        unrolled_for (int index = 0; index < run_vectors(type); index++, panel += PANEL) {
            for (int part = 0; part < PANEL_VECTORS; part++) {
                const char *first = weights + part * LANES * run_bytes(type);
                vf v[LANES];
                unrolled_for (int i = 0; i < LANES; i++)
                    v[i] = widen(type, first + i * run_bytes(type), index);
                vtranspose(v);
                unrolled_for (int i = 0; i < LANES; i++) panel[i * PANEL_VECTORS + part] = v[i];
            }
        }
    }
}

/* Stores a tile's first `rows` rows times a panel at `sums`, or adds them to it. */
INLINE void multiply_tile(int type, int rows, const vf *tile, const vf *panel, int64_t vectors,
                          float *sums, int64_t pitch, bool accumulate) {
    vf totals[TILE_ROWS][PANEL_VECTORS];
    unrolled_for (int row = 0; row < rows; row++)
        unrolled_for (int part = 0; part < PANEL_VECTORS; part++) totals[row][part] = (vf){0};
    for (const vf *end = tile + vectors * TILE_ROWS; tile < end; tile += TILE_ROWS) {
        vlanes features[TILE_ROWS];
        unrolled_for (int row = 0; row < rows; row++) features[row] = vload_lanes(tile + row);
        unrolled_for (int lane = 0; lane < LANES; lane++, panel += PANEL_VECTORS)
            unrolled_for (int row = 0; row < rows; row++)
                unrolled_for (int part = 0; part < PANEL_VECTORS; part++)
                    totals[row][part] = multiply_add_lane(type, panel[part], features[row], lane,
                                                          totals[row][part]);
    }
    unrolled_for (int row = 0; row < rows; row++) {
        unrolled_for (int part = 0; part < PANEL_VECTORS; part++)
            store_sums(type, sums + row * pitch + part * LANES, totals[row][part], accumulate);
    }
}

/* The same for `rows` rows, rounded up to an even number, in tiles `tile_pitch` vectors apart. */
INLINE void multiply_panel(int type, int64_t rows, const vf *tiles, int64_t tile_pitch,
                           const vf *panel, int64_t vectors, float *sums, int64_t pitch,
                           bool accumulate) {
    for (; rows >= TILE_ROWS - 1; rows -= TILE_ROWS, tiles += tile_pitch, sums += TILE_ROWS * pitch)
        multiply_tile(type, TILE_ROWS, tiles, panel, vectors, sums, pitch, accumulate);
    if (TILE_ROWS > 4 && rows > 2)
        multiply_tile(type, 4, tiles, panel, vectors, sums, pitch, accumulate);
    else if (rows > 0)
        multiply_tile(type, 2, tiles, panel, vectors, sums, pitch, accumulate);
}
