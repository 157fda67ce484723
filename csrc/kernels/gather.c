/* Reads a product back from the NPU's pieces: sums its K slices, then scales it and adds to it.
 *
 * With `waits` it does nothing, and the next product's `stage` reads the sums by these arguments.
 *
 * With `totals`, each row was staged as two halves, and the pieces are int16 cubes with two rows
 * for it. Its sum is 16 * high + low + 8 * total. `totals[i]` has the sum of the weights in each
 * column of piece i. With `places`, row i goes to row places[i] of `out`.
 */
#include "kernels/gather.h"

#include "kernels/encode.h"
#include "kernels/moves.h"

/* A block's sums stay in the first-level cache. A row has a line to spare for a ragged start. */
enum {
    BLOCK_ROWS = 32,
    BLOCK_SUMS = 4096,
    BLOCK_BYTES = 4 * BLOCK_SUMS + BLOCK_ROWS * 2 * CACHE_LINE
};

static int gather_all(const void *arguments);

PM_KERNEL(gather, int64_t waits; const pm_piece *pieces; int64_t piece_count; int64_t in_type;
          int64_t rows; int64_t first; int64_t width; const float *row_scales;
          const float *column_scales; const float *bias; const void *addend; int64_t addend_stride;
          void *out; int64_t out_type; int64_t out_stride; const int16_t *const *totals;
          const int32_t *places;) {
    if (a->totals && (a->in_type != PM_INT16 || size_of(a->out_type) != 4)) return -EINVAL;
    const bool scaled = a->row_scales || a->column_scales || a->bias;
    const bool as_integers = a->out_type == PM_INT32 && !is_float(a->in_type) && !scaled;
    const bool as_they_are = a->out_type == a->in_type && !scaled && !a->addend;
    if (a->in_type == PM_INT4 || !(a->out_type == PM_FLOAT32 || as_integers || as_they_are))
        return -EINVAL;
    return a->rows > 0 && a->width > 0 && !a->waits ? gather_all(a) : 0;
}

typedef struct {
    const gather_args *a;
    int64_t block_rows, block_columns, pitch;
} plan;

/* A part of a block that the same pieces cover. */
typedef struct {
    int64_t row, rows, column, columns;
    const pm_piece *pieces;
    int64_t piece_count;
} span;

static void add_narrow(int64_t type, const void *x, int64_t count, void *sums) {
    uint32_t *integers = sums;
    if (type == PM_INT8) {
        for (int64_t i = 0; i < count; i++) integers[i] += ((const int8_t *)x)[i];
    } else if (type == PM_INT16) {
        for (int64_t i = 0; i < count; i++) integers[i] += ((const int16_t *)x)[i];
    } else {
        float floats[BLOCK_SUMS + ATOM];
        to_floats(x, type, count, floats);
        for (int64_t i = 0; i < count; i++) ((float *)sums)[i] += floats[i];
    }
}

/* The int16 values at p, times 2^shift. */
INLINE vi load_shifted(const void *p, int shift) { return (vi)((vu)vload_i16(p) << shift); }

/* Joins one or two pieces, atom by atom, so that they are read in the order in which they lie. */
INLINE void join_halves(int count, const pm_piece *pieces, const int16_t *const *totals,
                        const atom_block *where, char *sums, int64_t pitch, bool accumulate) {
    enum { VECTORS = ATOM / 2 / LANES };
    for (int64_t atom = where->atom; atom < where->atom + where->atoms; atom++, sums += 2 * ATOM) {
        const char *x[2];
        vi offsets[VECTORS] = {0};
        unrolled_for (int i = 0; i < count; i++) {
            const pm_atoms *cube = &pieces[i].atoms;
            x[i] = cube->base + atom * cube->surface + 2 * where->row * ATOM;
            if (where->rows > 2) prefetch(x[i] + 4 * cube->surface, 2 * where->rows * ATOM);
            unrolled_for (int j = 0; j < VECTORS; j++)
                offsets[j] += load_shifted(totals[i] + atom * ATOM / 2 + j * LANES, 3);
        }
        for (int64_t row = 0; row < where->rows; row++) {
            unrolled_for (int j = 0; j < VECTORS; j++) {
                char *out = sums + row * pitch + j * sizeof(vf);
                vi sum = accumulate ? (vi)vload(out) + offsets[j] : offsets[j];
                unrolled_for (int i = 0; i < count; i++) {
                    const char *high = x[i] + 2 * row * ATOM + 2 * j * LANES;
                    sum += load_shifted(high, 4) + load_shifted(high + ATOM, 0);
                }
                vstore(out, (vf)sum);
            }
        }
    }
}

static void sum_halves(const plan *p, const span *s, const atom_block *where, char *sums) {
    const int16_t *const *totals = p->a->totals + (s->pieces - p->a->pieces);
    int64_t i = 2 - s->piece_count % 2;
    if (i == 1)
        join_halves(1, s->pieces, totals, where, sums, p->pitch, false);
    else
        join_halves(2, s->pieces, totals, where, sums, p->pitch, false);
    for (; i < s->piece_count; i += 2)
        join_halves(2, s->pieces + i, totals + i, where, sums, p->pitch, true);
}

/* Sums whole atoms into `sums`, and returns where the span's first column lies among them. */
static const char *sum_pieces(const plan *p, const span *s, char *sums) {
    const int64_t type = p->a->in_type, per_atom = ATOM / size_of(type);
    const int64_t offset = s->piece_count ? s->column - s->pieces->first : 0,
                  skipped = offset % per_atom;
    const bool widens = size_of(type) != size_of(p->a->out_type);
    atom_block where = {NULL, s->row, s->rows, offset / per_atom,
                        divide_up(skipped + s->columns, per_atom)};
    if (p->a->totals && s->piece_count) {
        sum_halves(p, s, &where, sums);
        return sums + 4 * skipped;
    }
    if (widens || !s->piece_count) memset(sums, 0, s->rows * p->pitch);
    for (int64_t i = 0; i < s->piece_count; i++) {
        where.matrix = &s->pieces[i].atoms;
        if (widens) {
            _Alignas(CACHE_LINE) char narrow[BLOCK_BYTES];
            read_atoms(&where, narrow, p->pitch);
            for (int64_t row = 0; row < s->rows; row++)
                add_narrow(type, narrow + row * p->pitch, where.atoms * per_atom,
                           sums + row * p->pitch);
        } else if (i == 0) {
            read_atoms(&where, sums, p->pitch);
        } else {
            add_atoms(&where, is_float(type), sums, p->pitch);
        }
    }
    return sums + skipped * size_of(p->a->out_type);
}

/* An extreme row scale could push a sum out of range before the column scale brings it back. */
static vf scale_in_doubles(vf sums, float row_scale, vf column_scales) {
    for (int i = 0; i < LANES; i++) sums[i] = (double)sums[i] * row_scale * column_scales[i];
    return sums;
}

static void finish_floats(const gather_args *a, int64_t row, const span *s, const float *sums,
                          const float *addend, float *out) {
    const float row_scale = a->row_scales ? a->row_scales[row] : 1;
    const float *column_scales = a->column_scales ? a->column_scales + s->column : NULL;
    const float *bias = a->bias ? a->bias + s->column : NULL;
    const bool integers = !is_float(a->in_type);
    const bool moderate = fabsf(row_scale) > 0x1p-60f && fabsf(row_scale) < 0x1p60f;
    EACH_VECTOR(s->columns, {
        vf v = integers ? vfloat((vi)vget(sums + i, n)) : vget(sums + i, n);
        const vf scales = column_scales ? vget(column_scales + i, n) : vsplat(1);
        v = moderate ? v * row_scale * scales : scale_in_doubles(v, row_scale, scales);
        if (bias) v += vget(bias + i, n);
        if (addend) v += vget(addend + i, n);
        vput(out + i, n, v);
    });
}

static void finish_row(const gather_args *a, int64_t row, const span *s, const void *sums) {
    const int size = size_of(a->out_type);
    const float *addend =
        a->addend ? row_at(a->addend, row, a->addend_stride) + s->column * size : NULL;
    float *out = row_at(a->out, a->places ? a->places[row] : row, a->out_stride) + s->column * size;
    if (a->out_type == PM_FLOAT32)
        finish_floats(a, row, s, sums, addend, out);
    else if (addend)
        EACH_VECTOR(
            s->columns,
            vput(out + i, n, (vf)((vu)vget(row_at(sums, i, 4), n) + (vu)vget(addend + i, n))));
    else
        memcpy(out, sums, s->columns * size);
}

/* Finds the pieces that cover the span's first column, and ends the span where that changes. */
static void find_pieces(const gather_args *a, span *s) {
    int64_t low = 0, high = a->piece_count;
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (a->pieces[middle].first + a->pieces[middle].count <= s->column)
            low = middle + 1;
        else
            high = middle;
    }
    while (high < a->piece_count && a->pieces[high].first <= s->column) high++;
    s->piece_count = high - low;
    if (low == a->piece_count) return;
    s->pieces = &a->pieces[low];
    const int64_t end = s->pieces->first + (s->piece_count ? s->pieces->count : 0);
    s->columns = least(s->columns, end - s->column);
}

/* Gathers the span's rows, from its column to `last`. */
static void gather_span(const plan *p, span s, int64_t last) {
    _Alignas(CACHE_LINE) char sums[BLOCK_BYTES];
    for (; s.column < last; s.column += s.columns) {
        s.columns = least(last - s.column, p->block_columns);
        find_pieces(p->a, &s);
        const char *start = sum_pieces(p, &s, sums);
        for (int64_t i = 0; i < s.rows; i++) finish_row(p->a, s.row + i, &s, start + i * p->pitch);
    }
}

static int gather_blocks(const void *context, int64_t first, int64_t end) {
    const plan *p = context;
    const gather_args *a = p->a;
    const int64_t across = divide_up(a->width, p->block_columns);
    for (int64_t index = first; index < end; index++) {
        span s = {.row = index / across * p->block_rows,
                  .column = a->first + index % across * p->block_columns};
        s.rows = least(p->block_rows, a->rows - s.row);
        gather_span(p, s, least(s.column + p->block_columns, a->first + a->width));
    }
    return 0;
}

static plan plan_for(const gather_args *a, int64_t block_rows) {
    const int64_t columns = least(BLOCK_SUMS / block_rows / 64 * 64, round_up(a->width, 64));
    return (plan){a, block_rows, columns, 4 * columns + CACHE_LINE};
}

void gather_block(const pm_sums *sums, int64_t row, int64_t rows, int64_t column, int64_t columns,
                  void *out, int64_t pitch) {
    for (; sums->gather; sums++) {
        gather_args a = *(const gather_args *)sums->gather;
        const int64_t first = most(row - sums->row, 0), end = least(row + rows - sums->row, a.rows);
        if (first >= end) continue;
        a.out = (void *)((intptr_t)out + (sums->row - row) * pitch - 4 * column);
        a.out_stride = pitch;
        const plan p = plan_for(&a, end - first);
        gather_span(&p, (span){.row = first, .rows = end - first, .column = column},
                    column + columns);
    }
}

static int gather_all(const void *arguments) {
    const gather_args *a = arguments;
    /* Row-major pieces read best in long rows, cubes and panels in many rows. */
    const int64_t period = a->piece_count ? a->pieces->atoms.period : 1;
    const plan p = plan_for(a, least(a->rows, least(most(period, 4), BLOCK_ROWS)));
    const int64_t blocks = divide_up(a->rows, p.block_rows) * divide_up(a->width, p.block_columns);
    return share(blocks, 1, 8 * p.block_rows * p.block_columns, gather_blocks, &p);
}
