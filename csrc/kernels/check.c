/* Checks a float product after it is gathered, and mends what the trip through the NPU spoilt.
 *
 * A "line" is a row of A or a column of B. Staging and packing note two rare things about lines,
 * and for most products this file only reads those notes.
 *
 * NaN and infinity. A board's MAC array gives finite junk for them, so the CPU adds the terms that
 * are not finite to the results that they feed.
 *
 * Faint values, which lie over 2^28 times below the largest of their line, and so lose bits in
 * fp16. They matter only where the line's large values meet zeros or other faint values. If they may
 * have cost a result more than TOLERANCE of the sum of its terms' magnitudes, the product is made
 * again in passes: see compiler/lower/passes.py.
 */
#include <float.h>

#include "kernels/encode.h"
#include "kernels/moves.h"
#include "kernels/rowwise.h"

enum {
    BAND_OCTAVES = 29, /* from 2^-14 to 2^15 */
    LISTED_TERMS = 32, /* of a line's values that are not finite; any more give NaN */
};

static const double TOLERANCE = 0x1p-12;
static const double FAINT_ERROR = 0x1p-25; /* of a faint value, in units of its line's scale */

typedef struct {
    const char *tiles;
    int64_t k, depth, column, columns;
} packed_slice;

typedef struct {
    int32_t column, k;
    float value;
} faint_value;

typedef struct {
    const packed_slice *slices;
    int64_t slice_count;
    const faint_value *faint; /* in the order of their columns */
    int64_t faint_count;
} packed_matrix;

typedef struct {
    pm_list list;        /* how many passes the executor runs, and which one it is at */
    const void *product; /* the arguments of the check that asked for passes */
    int64_t a_bands;
} pass_state;

static int check(const void *arguments);

/* B is either `b` or `packed`. A scaled operand has scales and marks, and a copied one a peak. */
PM_KERNEL(check_product, int64_t rows; int64_t depth; int64_t columns; const void *a;
          int64_t a_type; int64_t a_row_stride; int64_t a_column_stride; const float *norm_weight;
          double eps; const float *gate; const float *row_scales; const uint8_t *row_marks;
          const float *a_peak; const void *b; int64_t b_type; int64_t k_stride; int64_t n_stride;
          const packed_matrix *packed; const float *column_scales; const uint8_t *column_marks;
          const float *b_peak; float *out; int64_t out_stride; const float *bias;
          const float *addend; int64_t addend_stride; pass_state *passes;) {
    return check(a);
}

typedef check_product_args product;

static int peak_rows(const void *context, int64_t first, int64_t end);

/* The peak of fp16 or bf16 rows that neither `stage` nor `tile` has read. */
PM_KERNEL(find_peak, const void *x; int64_t type; int64_t rows; int64_t stride; int64_t width;
          float *peak;) {
    if (a->type != PM_FLOAT16 && a->type != PM_BFLOAT16) return -EINVAL;
    return share(a->rows, 1, 2 * a->width, peak_rows, a);
}

static int peak_rows(const void *context, int64_t first, int64_t end) {
    const find_peak_args *a = context;
    raise_peak(row_at(a->x, first, a->stride), a->type, end - first, a->stride, a->width, a->peak);
    return 0;
}

/* The readers give a line's values as they were before encoding. `spare` is as long as `out`. */
static void read_strided(strided x, int64_t line, int64_t count, float *out, void *spare) {
    x = with_dense_rows(offset_by(x, line, 0), 1, count, spare, 0);
    to_floats(x.base, x.type, count, out);
}

static void read_row(const product *p, int64_t row, float *out, void *spare) {
    read_strided((strided){p->a, p->a_type, p->a_row_stride, p->a_column_stride}, row, p->depth,
                 out, spare);
    if (p->norm_weight) normalise_row(out, p->norm_weight, p->eps, p->depth, out);
    if (p->gate) gate_row(row_at(p->gate, row, p->a_row_stride), out, p->depth, out);
}

static void restore_faint(const packed_matrix *b, int64_t column, float *out) {
    int64_t low = 0;
    for (int64_t high = b->faint_count; low < high;) {
        const int64_t middle = (low + high) / 2;
        if (b->faint[middle].column < column)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < b->faint_count && b->faint[low].column == column; low++)
        out[b->faint[low].k] = b->faint[low].value;
}

static void read_column(const product *p, int64_t column, float *out, void *spare) {
    if (!p->packed) {
        read_strided((strided){p->b, p->b_type, p->n_stride, p->k_stride}, column, p->depth, out,
                     spare);
        return;
    }
    const int group = group_of(PM_FLOAT16), run = run_of(PM_FLOAT16);
    for (int64_t i = 0; i < p->packed->slice_count; i++) {
        const packed_slice s = p->packed->slices[i];
        const int64_t n = column - s.column, depth = least(s.depth, p->depth - s.k);
        if (n < 0 || n >= s.columns) continue;
        const char *x = row_at(s.tiles, n / group * group * s.depth + n % group * run, 2);
        for (int64_t k = 0; k < depth; k += run)
            to_floats(row_at(x, k * group, 2), p->b_type, least(run, depth - k), out + s.k + k);
    }
    if (!p->column_scales) return;
    for (int64_t k = 0; k < p->depth; k++) {
        const float value = out[k] * p->column_scales[column];
        /* Rounding to fp16 can take the largest floats up to 2^128. */
        out[k] = isinf(value) && !isinf(out[k]) ? copysignf(FLT_MAX, value) : value;
    }
    restore_faint(p->packed, column, out);
}

/* A or B, for the code that treats them alike. */
typedef struct {
    void (*read)(const product *p, int64_t line, float *out, void *spare);
    int64_t lines, out_stride;
    const float *scales, *peak;
    const uint8_t *marks;
} operand;

static operand rows_of(const product *p) {
    return (operand){read_row, p->rows, p->out_stride, p->row_scales, p->a_peak, p->row_marks};
}

static operand columns_of(const product *p) {
    return (operand){read_column, p->columns, 4, p->column_scales, p->b_peak, p->column_marks};
}

INLINE int marks_of(operand x, int64_t line) {
    return (x.marks ? x.marks[line] : 0) | (x.peak && isinf(*x.peak) ? NOT_FINITE : 0);
}

INLINE int all_marks(operand x) {
    uint8_t found = marks_of(x, 0);
    for (int64_t line = 0; x.marks && line < x.lines; line++) found |= x.marks[line];
    return found;
}

/* The values of one line that are not finite. */
typedef struct {
    int64_t line, count;
    int32_t k[LISTED_TERMS];
    float values[LISTED_TERMS];
} bad_line;

static void list_bad_values(const float *x, int64_t depth, bad_line *bad) {
    for (int64_t k = 0; k < depth && bad->count <= LISTED_TERMS; k++) {
        if (isfinite(x[k])) continue;
        if (bad->count < LISTED_TERMS) {
            bad->k[bad->count] = k;
            bad->values[bad->count] = x[k];
        }
        bad->count++;
    }
}

/* A result that is already what IEEE 754 says stays so. */
static float with_bad_terms(float sum, const bad_line *bad, const float *other) {
    if (bad->count > LISTED_TERMS) return isfinite(sum) ? NAN : sum;
    for (int64_t i = 0; i < bad->count && !isnan(sum); i++)
        sum += bad->values[i] * other[bad->k[i]];
    return sum;
}

static int spread(const product *p, operand x, operand other) {
    if (!(all_marks(x) & NOT_FINITE)) return 0;
    bad_line *bad = pm_scratch(x.lines * sizeof *bad + 2 * p->depth * sizeof(float));
    if (!bad) return -ENOMEM;
    float *values = (float *)(bad + x.lines), *spare = values + p->depth;
    int64_t count = 0;
    for (int64_t line = 0; line < x.lines; line++) {
        if (!(marks_of(x, line) & NOT_FINITE)) continue;
        x.read(p, line, values, spare);
        bad[count] = (bad_line){.line = line};
        list_bad_values(values, p->depth, &bad[count]);
        count += bad[count].count > 0;
    }
    for (int64_t line = 0; count && line < other.lines; line++) {
        other.read(p, line, values, spare);
        for (int64_t i = 0; i < count; i++) {
            float *sum = row_at(row_at(p->out, line, other.out_stride), bad[i].line, x.out_stride);
            *sum = with_bad_terms(*sum, &bad[i], values);
        }
    }
    return 0;
}

static int spread_not_finite(const product *p) {
    const int result = spread(p, rows_of(p), columns_of(p));
    return result ? result : spread(p, columns_of(p), rows_of(p));
}

/* No finite value of an operand is larger, once it is encoded. */
static double ceiling_of(operand x) { return x.scales ? 0x1p15 : fmin(*x.peak, 65504); }

/* The search for a result that faint values have spoilt. */
typedef struct {
    const product *p;
    double safe_size; /* in units of a result's two scales: no faint values can spoil one this big */
    int64_t budget;   /* the terms that may be read before passes would be the cheaper way */
    float *row, *column, *spare;
    int64_t row_read;
} search;

INLINE double faint_error(double magnitude, double scale) {
    if (magnitude * 0x1p14 >= scale) return 0;
    return magnitude < FAINT_ERROR * scale ? magnitude : FAINT_ERROR * scale;
}

/* Goes through the terms of a result that is too small to vouch for itself. */
static bool terms_are_sound(search *s, int64_t row, int64_t column) {
    const product *p = s->p;
    const int marks = marks_of(rows_of(p), row) | marks_of(columns_of(p), column);
    if (marks & EMPTY || !(marks & FAINT)) return true;
    if ((s->budget -= p->depth) < 0) return false;
    if (s->row_read != row) read_row(p, s->row_read = row, s->row, s->spare);
    read_column(p, column, s->column, s->spare);
    const double a_scale = p->row_scales ? p->row_scales[row] : 0;
    const double b_scale = p->column_scales ? p->column_scales[column] : 0;
    const double enough = s->safe_size * (a_scale ? a_scale : 1) * (b_scale ? b_scale : 1);
    double total = 0, lost = 0;
    for (int64_t k = 0; k < p->depth; k++) {
        const double a = fabs(s->row[k]), b = fabs(s->column[k]);
        total += a * b;
        if (!(total < enough)) return true;
        lost += faint_error(a, a_scale) * b + a * faint_error(b, b_scale);
    }
    return lost <= TOLERANCE * total + FLT_TRUE_MIN;
}

/* `starts` are the first columns of the vectors to look at. */
static bool row_is_sound(search *s, int64_t row, const int64_t *starts, int64_t count) {
    const product *p = s->p;
    const float *out = row_at(p->out, row, p->out_stride);
    const float safe = fmax(s->safe_size * (p->row_scales ? p->row_scales[row] : 1), FLT_MIN);
    for (int64_t i = 0; i < count; i++) {
        const int64_t first = starts[i], n = least(LANES, p->columns - first);
        const vf scales = p->column_scales ? vget(p->column_scales + first, n) : vsplat(1);
        const vi small = vabs(vget(out + first, n)) < scales * safe;
        if (!vany(small)) continue;
        for (int lane = 0; lane < n; lane++)
            if (small[lane] && !terms_are_sound(s, row, first + lane)) return false;
    }
    return true;
}

/* Returns 1 or 0, or an error. */
static int needs_passes(const product *p) {
    const int64_t m = p->rows, k = p->depth, n = p->columns, vectors = divide_up(n, LANES);
    int64_t *every = pm_scratch(2 * vectors * sizeof(int64_t) + 3 * k * sizeof(float));
    if (!every) return -ENOMEM;
    int64_t *faint = every + vectors, faint_count = 0;
    for (int64_t i = 0; i < vectors; i++) {
        every[i] = i * LANES;
        const operand some = {.lines = least(LANES, n - every[i]),
                              .marks = p->column_marks ? p->column_marks + every[i] : NULL};
        if (all_marks(some) & FAINT) faint[faint_count++] = every[i];
    }
    const double ceilings = (p->row_scales ? ceiling_of(columns_of(p)) : 0) +
                            (p->column_scales ? ceiling_of(rows_of(p)) : 0);
    float *lines = (float *)(faint + vectors);
    search s = {
        .p = p,
        .safe_size = k * FAINT_ERROR * ceilings / TOLERANCE,
        .budget = 2 * (m * k + k * n + m * n) + m * n / 1024 * k,
        .row = lines,
        .column = lines + k,
        .spare = lines + 2 * k,
        .row_read = -1,
    };
    for (int64_t row = 0; row < m; row++) {
        const int marks = marks_of(rows_of(p), row);
        const bool whole = marks & FAINT;
        if (marks & EMPTY) continue;
        if (!row_is_sound(&s, row, whole ? every : faint, whole ? vectors : faint_count)) return 1;
    }
    return 0;
}

static int check(const void *arguments) {
    const product *p = arguments;
    const int marks = all_marks(rows_of(p)) | all_marks(columns_of(p));
    const int wanted = marks & FAINT ? needs_passes(p) : 0;
    if (wanted < 0) return wanted;
    if (p->passes) *p->passes = (pass_state){{.count = wanted}, p, 1};
    return !wanted && marks & NOT_FINITE ? spread_not_finite(p) : 0;
}

/* Writes one band of each line as a dense row, with zeros for the line's other values. Returns how
 * many bands the widest line has. */
static int64_t take_band(const product *p, operand x, int64_t band, float *out, void *spare) {
    int64_t bands = 1;
    for (int64_t line = 0; line < x.lines; line++, out += p->depth) {
        x.read(p, line, out, spare);
        const extent found = extent_of(out, p->depth);
        const int top = found.largest ? ilogbf(found.largest) : 0;
        if (found.largest) bands = most(bands, (top - ilogbf(found.smallest)) / BAND_OCTAVES + 1);
        const float high = ldexpf(1, top + 1 - band * BAND_OCTAVES);
        const float low = ldexpf(1, top + 1 - (band + 1) * BAND_OCTAVES);
        EACH_VECTOR(p->depth, {
            const vf v = vget(out + i, n);
            vput(out + i, n, vselect((vabs(v) >= low) & (vabs(v) < high), v, (vf){0}));
        });
    }
    return bands;
}

/* Writes the next pass's operands, B transposed. The first pass finds out how many there are. */
PM_KERNEL(take_bands, pass_state *passes; float *a; float *b;) {
    pass_state *s = a->passes;
    const product *p = s->product;
    void *spare = pm_scratch(p->depth * sizeof(float));
    if (!spare) return -ENOMEM;
    const int64_t a_band = s->list.at % s->a_bands, b_band = s->list.at / s->a_bands;
    const int64_t a_bands = take_band(p, rows_of(p), a_band, a->a, spare);
    const int64_t b_bands = a_band ? 0 : take_band(p, columns_of(p), b_band, a->b, spare);
    if (s->list.at == 0) {
        s->a_bands = a_bands;
        s->list.count = a_bands * b_bands;
    }
    return 0;
}

/* Adds a pass's dense product to the result, which the first pass starts afresh. */
PM_KERNEL(add_pass, pass_state *passes; const float *part;) {
    pass_state *s = a->passes;
    const product *p = s->product;
    const bool last = s->list.at + 1 == s->list.count;
    for (int64_t row = 0; row < p->rows; row++) {
        float *out = row_at(p->out, row, p->out_stride);
        const float *addend = p->addend ? row_at(p->addend, row, p->addend_stride) : NULL;
        EACH_VECTOR(p->columns, {
            vf v = vget(a->part + row * p->columns + i, n);
            if (s->list.at) v += vget(out + i, n);
            if (last && p->bias) v += vget(p->bias + i, n);
            if (last && addend) v += vget(addend + i, n);
            vput(out + i, n, v);
        });
    }
    return last ? spread_not_finite(p) : 0;
}
