/* gemm's loops for int8 and int4 weights, which use the CPU's dot products of bytes.
 *
 * A step is as much of a column's run as fits a vector. Its packed weights become one or two
 * operands, called parts: the even values, and then the odd ones. Features are laid out to match,
 * as [step][row][part], with the rows of a tile together, or all of them if they stream.
 *
 * AVX2 has no exact product of two int8, so it widens them to int16, where multiplies are the
 * limit. With many rows, Winograd's identity (1968) then trades every other one for an addition:
 *
 *     w0 * x0 + w1 * x1 = (w0 + x1) * (w1 + x0) - w0 * w1 - x0 * x1
 *
 * The term of the weights is found once for each panel. That of the features, like the effect of
 * any bias that makes weights unsigned, is the same in every column. So it is what a column of
 * zeros would give, which is called the row's excess. All sums wrap at 32 bits, and end exact.
 */
#include "kernels/moves.h"
#include "kernels/slab.h"

enum {
    TILE_BYTES = 1024, /* one run of a group of columns, in both types */
    PANEL = 16,
    PANEL_VECTORS = PANEL / LANES,
    PANEL_BYTES = 16 << 10, /* they stay in the first-level cache while features pass by */
    STRIP_ROWS = DOT_ROWS < 4 ? DOT_ROWS : 4,
    STRIP_RUNS = 4, /* few enough that no narrow sum overflows before it is finished */
    STRIP_AHEAD = 24 * TILE_BYTES,
    PANEL_AHEAD = 8 * TILE_BYTES,
};

typedef int16_t vhalves __attribute__((vector_size(sizeof(vf))));

INLINE int parts_of(int type) { return type == PM_INT4 ? 2 : BYTE_PARTS; }
INLINE int step_bytes(int type) { return type == PM_INT4 ? ATOM : sizeof(vf); }
INLINE int run_steps(int type) { return run_bytes(type) / step_bytes(type); }
INLINE int feature_bytes(int type) { return parts_of(type) * step_bytes(type); }
INLINE bool is_narrow(int type) { return type == PM_INT4 && NARROW_SUMS; }
INLINE bool is_widened(int type) { return type == PM_INT8 && BYTE_PARTS == 2; }

INLINE vf weight_part(int type, vf packed, int part) {
    return type == PM_INT4 ? vnibbles(packed, part) : vbytes(packed, part);
}

INLINE vf widened(vf packed, int part) { return (vf)((vhalves)vbytes(packed, part) >> 8); }

INLINE vf feature_part(int type, const char *step, int part) {
    const char *p = step + part * step_bytes(type);
    return type == PM_INT4 ? vrepeat_atom(p) : vload(p);
}

INLINE vf dot(int type, vf w, vf x, vf sums) {
    return type == PM_INT4 ? vdot_nibbles(w, x, sums) : vdot(w, x, sums);
}

INLINE vf dot_paired(vf w0, vf w1, vf x0, vf x1, vf sums) {
    return vdot((vf)((vhalves)w0 + (vhalves)x1), (vf)((vhalves)w1 + (vhalves)x0), sums);
}

/* Sums of `dot` as int32. A widened weight lay at the top of its int16. */
INLINE vu finished(int type, vf sums) {
    if (type == PM_INT4) return vnibble_sums(sums);
    return is_widened(type) ? (vu)((vi)sums >> 8) : (vu)sums;
}

/* Word i of an atom of each of LANES columns, for each i. */
INLINE void transpose_atoms(const void *first, int64_t stride, vf words[4]) {
    transpose_strip(4, first, stride, (char *)words, sizeof(vf));
}

/* Writes one step of a row's features. Without a `row`, its bytes are at `out` already. */
INLINE void lay_out_step(int type, const pm_gemm *gemm, const char *row, int64_t step, char *out) {
    const int64_t surface = gemm->features.surface;
    if (type == PM_INT8) {
        const vf x = row ? vload_atoms(row + step * (LANES / 4) * surface, surface) : vload(out);
        unrolled_for (int part = 0; part < BYTE_PARTS; part++)
            vstore(out + part * sizeof x, is_widened(type) ? widened(x, part) : x);
        return;
    }
    int8_t x[2 * ATOM], parts[2][ATOM];
    if (gemm->int8_features) {
        memcpy(x, row + 2 * step * surface, ATOM);
        memcpy(x + ATOM, row + (2 * step + 1) * surface, ATOM);
        rolled_for (int i = 0; i < ATOM; i++) parts[0][i] = x[2 * i], parts[1][i] = x[2 * i + 1];
    } else {
        memcpy(x, row + step * surface, ATOM);
        rolled_for (int i = 0; i < ATOM; i++)
            parts[0][i] = ((x[i] & 15) ^ 8) - 8, parts[1][i] = x[i] >> 4;
    }
    memcpy(out, parts, sizeof parts);
}

/* What a step of features would add to a column of zeros. */
INLINE vu excess_of(int type, bool paired, const char *step) {
    vf sums = {0};
    if (paired) return (vu)vdot(feature_part(type, step, 0), feature_part(type, step, 1), sums);
    if (!WEIGHTS_ARE_BIASED || is_widened(type)) return (vu)sums;
    unrolled_for (int part = 0; part < parts_of(type); part++)
        sums = dot(type, weight_part(type, (vf){0}, part), feature_part(type, step, part), sums);
    return finished(type, sums);
}

INLINE int lay_out(int type, const slab *s, int64_t first, int64_t end) {
    const int64_t height = streams(s) ? s->rows : DOT_ROWS, steps = s->runs * run_steps(type);
    const int64_t bytes = feature_bytes(type), pitch = height * bytes;
    const bool paired = is_widened(type) && !streams(s);
    for (int64_t row = first; row < end; row++) {
        char *out = row_at(s->features, row / height * height * steps + row % height, bytes);
        vu excess = {0};
        if (row < s->rows) {
            const char *x = NULL;
            if (type == PM_INT8 && s->gemm->source)
                s->gemm->source(s->gemm->context, s->row + row, out, pitch);
            else
                x = pm_atom(&s->gemm->features, s->row + row, 0);
            for (int64_t step = 0; step < steps; step++, out += pitch) {
                lay_out_step(type, s->gemm, x, step, out);
                excess += excess_of(type, paired, out);
            }
        } else {
            for (int64_t step = 0; step < steps; step++) memset(out + step * pitch, 0, bytes);
        }
        s->excess[row] = 0;
        for (int lane = 0; lane < step_bytes(type) / 4; lane++) s->excess[row] += excess[lane];
    }
    return 0;
}

/* Few rows. Each lane of a vector of weights has a sum of its own until its group is done.
 *
 * Memory is the limit here, and a core reads fastest from several places at once, each in the order
 * of its addresses. So a strip takes its runs from different quarters of the group. */

typedef vu lane_sums[TILE_BYTES / sizeof(vf)];

/* One step of `width` vectors of weights, which lie `stride` apart. */
INLINE void stream_step(int type, int rows, int width, const char *x, const char *w, int stride,
                        vf sums[STRIP_ROWS][4]) {
    unrolled_for (int part = 0; part < parts_of(type); part++) {
        vf weights[4];
        unrolled_for (int i = 0; i < width; i++)
            weights[i] = weight_part(type, vload(w + i * stride), part);
        unrolled_for (int row = 0; row < rows; row++) {
            const vf feature = feature_part(type, x + row * feature_bytes(type), part);
            unrolled_for (int i = 0; i < width; i++)
                sums[row][i] = dot(type, weights[i], feature, sums[row][i]);
        }
    }
}

/* Adds a few runs of a whole group, which lie `gap` runs apart, to the sums of `rows` rows. It goes
 * through the columns a strip at a time. */
INLINE void stream_strips(int type, int rows, const char *features, int64_t pitch,
                          const char *weights, int64_t runs, int64_t gap, lane_sums *totals) {
    /* A strip has no more sums than a tile, and fewer if narrow ones need a constant too. */
    const int width = 4 * rows + is_narrow(type) <= DOT_ROWS * PANEL_VECTORS ? 4 : 2;
    const int bytes = run_steps(type) * sizeof(vf), count = TILE_BYTES / bytes;
    if (runs < 1) __builtin_unreachable(); /* spares each strip a test */
    rolled_for (int first = 0; first < count; first += width) {
        vf sums[STRIP_ROWS][4] = {0};
        const char *x = features, *w = weights + first * bytes;
        rolled_for (int64_t left = runs; left; left--, w += gap * TILE_BYTES) {
            prefetch_once(w + STRIP_AHEAD, width * bytes);
            unrolled_for (int step = 0; step < run_steps(type); step++)
                stream_step(type, rows, width, x + step * pitch, w + step * sizeof(vf), bytes,
                            sums);
            x += gap * run_steps(type) * pitch;
        }
        unrolled_for (int row = 0; row < rows; row++)
            unrolled_for (int i = 0; i < width; i++)
                totals[row][first + i] += finished(type, sums[row][i]);
    }
}

INLINE void stream(int type, const slab *s, int64_t column, uint32_t *sums, int64_t pitch) {
    const int64_t rows = s->rows, step_pitch = rows * feature_bytes(type);
    const int64_t gap = divide_up(s->runs, STRIP_RUNS);
    lane_sums totals[MOST_STREAMED];
    memset(totals, 0, rows * sizeof *totals);
    for (int64_t run = 0; run < gap; run++) {
        const int64_t runs = divide_up(s->runs - run, gap);
        const char *weights = weights_at(type, s, column, run);
        const char *features = row_at(s->features, run * run_steps(type), step_pitch);
        for (int64_t row = 0; row < rows; row += STRIP_ROWS) {
            const char *x = features + row * feature_bytes(type);
            unrolled_for (int each = 1; each <= STRIP_ROWS; each++)
                if (each == least(STRIP_ROWS, rows - row))
                    stream_strips(type, each, x, step_pitch, weights, runs, gap, totals + row);
        }
    }
    const int bytes = step_bytes(type); /* of a column's sums */
    for (int64_t row = 0; row < rows; row++) {
        for (int first = 0; first < group_of(type); first += LANES) {
            vu sum = (vu){0} - s->excess[row];
            unrolled_for (int atom = 0; atom < bytes; atom += ATOM) {
                vf words[4];
                transpose_atoms((char *)totals[row] + first * bytes + atom, bytes, words);
                unrolled_for (int i = 0; i < 4; i++) sum += (vu)words[i];
            }
            vstore(sums + row * pitch + first, (vf)sum);
        }
    }
}

/* Many rows. A panel is [step][part][word][PANEL columns], and each lane is one column. */

INLINE int step_vectors(int type) { return feature_bytes(type) / 4 * PANEL_VECTORS; }

INLINE int panel_index(int type, int part, int word, int vector) {
    return (part * step_bytes(type) / 4 + word) * PANEL_VECTORS + vector;
}

/* `own` gets the weights' term of Winograd's identity, or zeros. */
INLINE void pack_panel(int type, const char *weights, int64_t runs, vf *panel, vf *own) {
    const int bytes = run_bytes(type);
    unrolled_for (int vector = 0; vector < PANEL_VECTORS; vector++) own[vector] = (vf){0};
    for (; runs > 0; runs--, weights += TILE_BYTES, panel += run_steps(type) * step_vectors(type)) {
        prefetch(weights + PANEL_AHEAD, PANEL * bytes);
        unrolled_for (int at = 0; at < bytes; at += ATOM) {
            vf *step = panel + at / step_bytes(type) * step_vectors(type);
            unrolled_for (int vector = 0; vector < PANEL_VECTORS; vector++) {
                vf words[4], parts[2];
                transpose_atoms(weights + vector * LANES * bytes + at, bytes, words);
                unrolled_for (int i = 0; i < 4; i++) {
                    const int word = at % step_bytes(type) / 4 + i;
                    unrolled_for (int part = 0; part < parts_of(type); part++)
                        step[panel_index(type, part, word, vector)] = parts[part] =
                            is_widened(type) ? widened(words[i], part)
                                             : weight_part(type, words[i], part);
                    if (is_widened(type)) own[vector] = vdot(parts[0], parts[1], own[vector]);
                }
            }
        }
    }
}

typedef vf tile_sums[DOT_ROWS][PANEL_VECTORS];

INLINE vlanes feature_words(int type, const char *step, int row, int part) {
    return vload_lanes(step + row * feature_bytes(type) + part * step_bytes(type));
}

INLINE void multiply_step(int type, int rows, const char *x, const vf *panel, tile_sums sums) {
    unrolled_for (int part = 0; part < parts_of(type); part++) {
        vlanes words[DOT_ROWS];
        unrolled_for (int row = 0; row < rows; row++)
            words[row] = feature_words(type, x, row, part);
        unrolled_for (int word = 0; word < step_bytes(type) / 4; word++) {
            unrolled_for (int row = 0; row < rows; row++) {
                unrolled_for (int i = 0; i < PANEL_VECTORS; i++) {
                    const vf w = panel[panel_index(type, part, word, i)], sum = sums[row][i];
                    sums[row][i] = is_narrow(type) ? vdot_nibbles(w, vsplat(words[row][word]), sum)
                                                   : vdot_lane(w, words[row], word, sum);
                }
            }
        }
    }
}

INLINE void multiply_paired(int rows, const char *x, const vf *panel, tile_sums sums) {
    unrolled_for (int word = 0; word < LANES; word++) {
        vf w0[PANEL_VECTORS], w1[PANEL_VECTORS];
        unrolled_for (int i = 0; i < PANEL_VECTORS; i++) {
            w0[i] = vheld(panel[panel_index(PM_INT8, 0, word, i)]);
            w1[i] = vheld(panel[panel_index(PM_INT8, 1, word, i)]);
        }
        unrolled_for (int row = 0; row < rows; row++) {
            const vf x0 = vsplat(feature_words(PM_INT8, x, row, 0)[word]);
            const vf x1 = vsplat(feature_words(PM_INT8, x, row, 1)[word]);
            unrolled_for (int i = 0; i < PANEL_VECTORS; i++)
                sums[row][i] = dot_paired(w0[i], w1[i], x0, x1, sums[row][i]);
        }
    }
}

/* Adds a tile's first `rows` rows times a panel to `out`. */
INLINE void multiply_tile(int type, int rows, const char *x, const vf *panel, const vf *own,
                          int64_t steps, uint32_t *out, int64_t pitch) {
    const vf *end = panel + steps * step_vectors(type);
    while (panel < end) {
        tile_sums sums;
        unrolled_for (int row = 0; row < rows; row++)
            unrolled_for (int i = 0; i < PANEL_VECTORS; i++) sums[row][i] = (vf){0};
        do { /* narrow sums hold one step */
            if (is_widened(type))
                multiply_paired(rows, x, panel, sums);
            else
                multiply_step(type, rows, x, panel, sums);
            x += DOT_ROWS * feature_bytes(type);
            panel += step_vectors(type);
        } while (!is_narrow(type) && panel < end);
        unrolled_for (int row = 0; row < rows; row++) {
            unrolled_for (int i = 0; i < PANEL_VECTORS; i++) {
                uint32_t *place = out + row * pitch + i * LANES;
                const vf sum = sums[row][i];
                const vu total = is_widened(type) ? (vu)sum - (vu)own[i] : finished(type, sum);
                vstore(place, (vf)((vu)vload(place) + total));
            }
        }
    }
}

INLINE void multiply(int type, const slab *s, const pm_block *block) {
    vf panel[PANEL_BYTES / sizeof(vf)], own[PANEL_VECTORS];
    const int64_t first = block->row - s->row, rows = block->rows, pitch = block->pitch;
    const int64_t run_pitch = run_steps(type) * feature_bytes(type);
    const int64_t most_runs = PANEL_BYTES / PANEL / run_pitch;
    const int64_t even = divide_up(s->runs, most(1, divide_up(s->runs, most_runs)));
    uint32_t *sums = block->sums;
    for (int64_t row = 0; row < round_up(rows, DOT_ROWS); row++)
        for (int64_t column = 0; column < block->columns; column += LANES)
            vstore(sums + row * pitch + column, (vf)((vu){0} - s->excess[first + row]));
    for (int64_t run = 0; run < s->runs; run += even) {
        const int64_t runs = least(even, s->runs - run), steps = runs * run_steps(type);
        for (int64_t column = 0; column < block->columns; column += PANEL) {
            pack_panel(type, weights_at(type, s, block->column + column, run), runs, panel, own);
            for (int64_t row = 0; row < rows; row += DOT_ROWS) {
                const int64_t before = (first + row) * s->runs + run * DOT_ROWS;
                const char *x = row_at(s->features, before, run_pitch);
                uint32_t *out = sums + row * pitch + column;
                if (DOT_ROWS > 2 && rows - row <= DOT_ROWS / 2)
                    multiply_tile(type, DOT_ROWS / 2, x, panel, own, steps, out, pitch);
                else
                    multiply_tile(type, DOT_ROWS, x, panel, own, steps, out, pitch);
            }
        }
    }
}

DEFINE_LOOPS(PM_INT8)
DEFINE_LOOPS(PM_INT4)

#if defined(PM_AVX2) && !defined(PM_VNNI)
#include "kernels/strassen.h"
const product_loops pm_large_int8_avx2 = {PAIR_ROWS,        0,    32 * BYTE_PARTS * PRODUCTS / 4,
                                          lay_out_by_seven, NULL, multiply_by_seven};
#endif

dot_loops PM_NAME(pm_dots) = {
    {DOT_ROWS, MOST_STREAMED, 32 * BYTE_PARTS, LIST_LOOPS(PM_INT8)},
    {DOT_ROWS, MOST_STREAMED, 32, LIST_LOOPS(PM_INT4)},
};
