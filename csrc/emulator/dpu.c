/* The DPU's readers, steps and writer. Atoms are gathered into a dense tile, so that each step is
 * one flat loop. */
#ifndef __clang__
/* Nothing reads the floating-point flags, and GCC vectorises a choice only if it knows that. */
#pragma GCC optimize("no-trapping-math")
#endif

#include "emulator/dpu.h"

#include <math.h>

enum { TILE = 1024, TILE_COLUMNS = 64, SURFACES_AT_ONCE = 8 };
enum { LUT_SEGMENTS = 512 };

/* allbilly/tinygrad's test for equality shows that the DPU writes a NaN as these fp16 bits. */
enum { DPU_NAN = 0x7c01 };

typedef struct {
    int64_t row, rows, column, columns;
} tile;

typedef union {
    int8_t i8[TILE];
    int16_t i16[TILE];
    uint16_t u16[TILE];
    int32_t i32[TILE];
    float f32[TILE];
    char bytes[4 * TILE];
} elements;

/* A place on an axis, which steps without dividing. */
typedef struct {
    int64_t run, place;
} cursor;

INLINE cursor cursor_at(const dpu_axis *axis, int64_t index) {
    return (cursor){index / axis->period * axis->pitch, index % axis->period};
}

INLINE int64_t take_offset(const dpu_axis *axis, cursor *at) {
    const int64_t offset = at->run + at->place * axis->step;
    if (++at->place == axis->period) *at = (cursor){at->run + axis->pitch, 0};
    return offset;
}

/* Moves atoms between a stream and `local`, where they lie `pitch` and `step` bytes apart. `part`
 * counts surfaces in place of columns. Surfaces that the stream lacks are skipped. */
INLINE void move_atoms(const dpu *d, int stream, tile part, char *local, int64_t pitch,
                       int64_t step) {
    const dpu_layout layout = d->layouts[stream];
    const int64_t count = least(part.columns, layout.surfaces.length - part.column);
    if (count <= 0) return;
    char *const base = d->bases[stream];
    const cursor first_row = cursor_at(&layout.rows, part.row);
    cursor surface = cursor_at(&layout.surfaces, part.column);
    /* A cube's surfaces often lie a power of two apart, so only a few fit the cache at once. */
    for (int64_t done = 0; done < count; done += SURFACES_AT_ONCE) {
        const int64_t now = least(SURFACES_AT_ONCE, count - done);
        int64_t offsets[SURFACES_AT_ONCE];
        for (int64_t s = 0; s < now; s++) offsets[s] = take_offset(&layout.surfaces, &surface);
        cursor row = first_row;
        for (int64_t r = 0; r < part.rows; r++) {
            char *far = base + take_offset(&layout.rows, &row);
            char *near = local + r * pitch + done * step;
            for (int64_t s = 0; s < now; s++) {
                if (stream == DPU_OUTPUT) memcpy(far + offsets[s], near + s * step, ATOM);
                else memcpy(near + s * step, far + offsets[s], ATOM);
            }
        }
    }
}

static tile in_surfaces(tile t, int64_t precision) {
    const int64_t per_atom = 8 * ATOM / bits_of(precision);
    return (tile){t.row, t.rows, t.column / per_atom, t.columns / per_atom};
}

#define EACH for (int64_t i = 0; i < count; i++)

static void widen(elements *raw, int64_t precision, double *restrict x, int64_t count) {
    float singles[TILE];
    switch (precision) {
    case PM_INT8: EACH x[i] = raw->i8[i]; break;
    case PM_INT16: EACH x[i] = raw->i16[i]; break;
    case PM_INT32: EACH x[i] = raw->i32[i]; break;
    case PM_FLOAT32: EACH x[i] = raw->f32[i]; break;
    default:
        for (int64_t i = 0; i < count; i += LANES) vstore(singles + i, vload_f16(raw->u16 + i));
        EACH x[i] = singles[i];
    }
}

static void fetch(const dpu *d, int stream, tile t, double *x) {
    const int64_t precision = d->layouts[stream].precision;
    const tile part = in_surfaces(t, precision);
    const int ways = stream == DPU_OPERAND && d->bases[DPU_ODD_OPERAND] ? 2 : 1;
    elements raw;
    memset(raw.bytes, 0, (size_t)(part.rows * part.columns * ATOM));
    for (int skip = 0; skip < ways; skip++) {
        const int64_t first = part.column + skip, count = divide_up(part.columns - skip, ways);
        move_atoms(d, stream + (int)(first % ways), (tile){t.row, t.rows, first / ways, count},
                   raw.bytes + skip * ATOM, part.columns * ATOM, ways * ATOM);
    }
    widen(&raw, precision, x, t.rows * t.columns);
}

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uint16_t)((value != value ? bits | 0x400000 : rounded) >> 16);
}

static void narrow(const dpu *d, const double *restrict x, elements *raw, int64_t count) {
    float singles[TILE];
    const int lowered = (int)d->minus_exp << 10;
    switch (d->layouts[DPU_OUTPUT].precision) {
    case PM_INT8: EACH raw->i8[i] = (int8_t)(int32_t)x[i]; break;
    case PM_INT16: EACH raw->i16[i] = (int16_t)(int32_t)x[i]; break;
    case PM_INT32: EACH raw->i32[i] = (int32_t)x[i]; break;
    case PM_FLOAT32: EACH raw->f32[i] = (float)x[i]; break;
    case PM_BFLOAT16: EACH raw->u16[i] = to_bfloat16((float)x[i]); break;
    default:
        EACH singles[i] = (float)x[i];
        for (int64_t i = 0; i < count; i += LANES) vstore_f16(raw->u16 + i, vload(singles + i));
        if (!lowered) break;
        /* The exponent wraps, so that a zero comes out as a power of two, and a NaN as a number. */
        EACH raw->u16[i] = x[i] == x[i] ? raw->u16[i] : DPU_NAN;
        EACH raw->u16[i] = (raw->u16[i] & 0x8000) | ((raw->u16[i] - lowered) & 0x7fff);
    }
}

/* Ties go to even. Beyond 2^51 this is inexact, but every such value then saturates. */
INLINE double nearest(double x) { return x + 0x1.8p52 - 0x1.8p52; }

INLINE double clamp(double x, double low, double high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

/* Three loops, so that only the one that reads the table is scalar. */
static void look_up(const dpu *d, double below, double above, double *x, int64_t count) {
    int32_t found[TILE];
    const int16_t *const table = d->table;
    const int shift = (int)d->index_select, step = 1 << shift, reach = LUT_SEGMENTS << shift;
    const double le_start = (double)d->le_start, lo_start = (double)d->lo_start;
    /* Both this limit and rounding down are needed to give the errors that rocket-userspace
     * reports from boards: the slope takes no gate's lower tail under zero. */
    const double deepest = table[0] < 0 ? -INFINITY : -table[0];
    EACH {
        const double index = x[i] == x[i] ? x[i] : 0;
        /* From LE's first entry, as if LO followed it without a gap. */
        const double place = index < lo_start ? index - le_start : index - lo_start + reach;
        const double inside = clamp(place, 0, 2 * reach), past = place - inside;
        found[i] = (int32_t)inside;
        x[i] = nearest(past < 0 ? clamp(past * below, deepest, INFINITY) : past * above);
    }
    EACH {
        const int32_t place = found[i];
        /* LO follows LE in memory, and its last entry is only ever a segment's far end. */
        const int32_t segment = (place >> shift) - (place == 2 * reach);
        const int16_t *entry = table + segment + (place >= reach);
        found[i] = entry[0] * step + (entry[1] - entry[0]) * (place - segment * step);
    }
    const double fraction = 1.0 / step;
    EACH x[i] += floor(found[i] * fraction);
}

static void add_row_sums(const int32_t *sums, const double *weights, tile t, double *x) {
    const int64_t count = t.columns;
    for (int64_t r = 0; r < t.rows; r++)
        EACH x[r * count + i] += weights[r * count + i] * sums[t.row + r];
}

static void run_step(const dpu *d, const dpu_step *step, tile t, double *restrict x,
                     const double *restrict b) {
    const int64_t count = t.rows * t.columns;
    const double p = step->p, q = step->q;
    switch ((int)step->op) {
    case STEP_AFFINE: EACH x[i] = x[i] * p + q; break;
    case STEP_BY_SIGN: EACH x[i] *= x[i] < 0 ? q : p; break;
    case STEP_CLAMP: EACH x[i] = clamp(x[i], p, q); break;
    case STEP_ROUND: EACH x[i] = clamp(nearest(x[i]), p, q); break;
    case STEP_FLOOR: EACH x[i] = floor(x[i]); break;
    case STEP_SINGLE: EACH x[i] = (float)x[i]; break;
    case STEP_FETCH: fetch(d, (int)p, t, x); break;
    case STEP_FILL: EACH x[i] = p; break;
    case STEP_ADD: EACH x[i] += b[i] * p; break;
    case STEP_MULTIPLY: EACH x[i] *= p != 0 && x[i] >= 0 ? 1 : b[i]; break;
    case STEP_DIVIDE: EACH x[i] /= b[i]; break;
    case STEP_MAX: EACH x[i] = b[i] > x[i] ? b[i] : x[i]; break;
    case STEP_MIN: EACH x[i] = b[i] < x[i] ? b[i] : x[i]; break;
    case STEP_ZERO_POINT: add_row_sums(d->row_sums, b, t, x); break;
    case STEP_LOOK_UP: look_up(d, p, q, x, count); break;
    }
}

static void finish_tile(const dpu *d, tile t, double *x) {
    double operand[TILE];
    for (const dpu_step *step = d->steps; step < d->steps + d->step_count; step++) {
        if (step->on_operand != 0) run_step(d, step, t, operand, x);
        else run_step(d, step, t, x, operand);
    }
    elements raw;
    narrow(d, x, &raw, t.rows * t.columns);
    const tile part = in_surfaces(t, d->layouts[DPU_OUTPUT].precision);
    move_atoms(d, DPU_OUTPUT, part, raw.bytes, part.columns * ATOM, ATOM);
}

static void load_sums(const dpu *d, const pm_block *block, tile t, double *restrict x) {
    const int64_t count = t.columns;
    for (int64_t r = 0; r < t.rows; r++, x += count) {
        const int64_t start = (t.row + r - block->row) * block->pitch + t.column - block->column;
        if (d->float_sums) EACH x[i] = ((const float *)block->sums)[start + i];
        else EACH x[i] = ((const int32_t *)block->sums)[start + i];
    }
}

void PM_NAME(dpu_sink)(void *context, const pm_block *block) {
    const dpu *d = context;
    const tile all = {block->row, block->rows, block->column, block->columns};
    const int64_t precision = d->layouts[DPU_OUTPUT].precision;
    if (d->step_count == 0 && bits_of(precision) == 32) {
        move_atoms(d, DPU_OUTPUT, in_surfaces(all, precision), block->sums, 4 * block->pitch, ATOM);
        return;
    }
    for (int64_t c = 0; c < all.columns; c += TILE_COLUMNS) {
        const int64_t columns = least(TILE_COLUMNS, all.columns - c), rows = TILE / columns;
        for (int64_t r = 0; r < all.rows; r += rows) {
            const tile t = {all.row + r, least(rows, all.rows - r), all.column + c, columns};
            double x[TILE];
            load_sums(d, block, t, x);
            finish_tile(d, t, x);
        }
    }
}

/* A standalone task, cut into a grid of tiles. */
typedef struct {
    dpu dpu;
    int64_t rows, columns, tile_rows, tile_columns, down;
} grid;

static int run_tiles(const void *context, int64_t first, int64_t end) {
    const grid *g = context;
    for (int64_t index = first; index < end; index++) {
        const int64_t row = index % g->down * g->tile_rows;
        const int64_t column = index / g->down * g->tile_columns;
        const tile t = {row, least(g->tile_rows, g->rows - row), column,
                        least(g->tile_columns, g->columns - column)};
        double x[TILE];
        fetch(&g->dpu, DPU_SOURCE, t, x);
        finish_tile(&g->dpu, t, x);
    }
    return 0;
}

DPU_KERNEL(npu_standalone, DPU_FIELDS) {
    const dpu_layout *source = &a->layouts[DPU_SOURCE];
    grid g = {.dpu = DPU_FROM(a), .rows = source->rows.length};
    g.columns = source->surfaces.length * 8 * ATOM / bits_of(source->precision);
    g.tile_columns = least(TILE_COLUMNS, g.columns);
    g.tile_rows = TILE / g.tile_columns;
    g.down = divide_up(g.rows, g.tile_rows);
    const int64_t tiles = g.down * divide_up(g.columns, g.tile_columns);
    return share(tiles, 1, TILE * sizeof(double) * (a->step_count + 2), run_tiles, &g);
}
