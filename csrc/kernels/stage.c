/* Writes the rows of a matrix as NPU features: normalised or gated, encoded and tiled in one pass.
 *
 * Rows are encoded one by one into a dense block, which then goes to each piece in whole lines.
 * If they are given, `marks` gets a byte for each scaled row, and `peak` follows copied floats.
 *
 * With `sums`, x is the last product's result from `sums_row` on, and is gathered a block at a
 * time. If it is `gated`, x is never written: its rows are the sums from `up_column` on, gated by
 * those from `gate_column` on.
 *
 * With `halves`, an int8 row becomes two int4 rows of the pieces: q >> 4, and then (q & 15) - 8.
 * With `sources`, row i is taken from row sources[i] of x.
 */
#include "kernels/encode.h"
#include "kernels/gather.h"
#include "kernels/moves.h"
#include "kernels/rowwise.h"

/* A block of gated rows stays in a Cortex-A76's second-level cache, and a strip in its first. */
enum { BLOCK_ROWS = 16, GATED_BYTES = 400 << 10, STRIP = 256 };

static int stage_all(const void *arguments);

PM_KERNEL(stage, const void *x; int64_t x_type; int64_t row_stride; int64_t column_stride;
          int64_t rows; int64_t width; const float *norm_weight; double eps; const float *gate;
          int64_t mode; float *scales; int64_t measure; int64_t out_type; int64_t padded_rows;
          const pm_sums *sums; int64_t sums_row; int64_t gated; int64_t gate_column;
          int64_t up_column; const pm_piece *pieces; int64_t piece_count; uint8_t *marks;
          float *peak; int64_t rotation; const float *input_scales; int64_t halves;
          const int32_t *sources;) {
    if (a->sources && (a->gate || a->sums || a->column_stride != size_of(a->x_type)))
        return -EINVAL;
    if (a->input_scales && a->mode != QUANTIZE) return -EINVAL;
    if (a->sums && (a->gate || a->x_type != PM_FLOAT32 || a->column_stride != 4)) return -EINVAL;
    if (a->halves && a->out_type != PM_INT8) return -EINVAL;
    if (a->rotation && (a->rotation != ROTATION || a->mode != QUANTIZE)) return -EINVAL;
    if (!can_encode(a->mode, a->x_type, a->out_type)) return -EINVAL;
    if (a->gate && (a->x_type != PM_FLOAT32 || a->norm_weight)) return -EINVAL;
    if (a->norm_weight && !is_float(a->x_type)) return -EINVAL;
    if (a->mode != COPY && a->rows && !a->scales) return -EINVAL;
    if ((a->marks && a->mode != SCALE) || (a->peak && size_of(a->out_type) != 2)) return -EINVAL;
    return stage_all(a);
}

typedef struct {
    const stage_args *a;
    strided x, gate;
    int64_t block_rows;
    int64_t first, count;           /* the columns that are encoded, padding included */
    int64_t read_first, read_count; /* the columns of x that those depend on */
    int64_t read_pitch, encoded_pitch;
} plan;

static int64_t device_bytes(const plan *p, int64_t count) {
    return divide_up(count * bits_of(p->a->out_type), 8);
}

static int64_t encoded_count(int64_t mode, int64_t count) {
    return mode == QUANTIZE ? round_up(count, ROTATION) : count;
}

/* Rounding takes whole blocks, so zeros fill the last. */
static const float *prepared(const stage_args *a, const void *x, int64_t type, int64_t count,
                             float *spare) {
    const int64_t padding = encoded_count(a->mode, count) - count;
    if (!a->rotation && !padding) return as_floats(x, type, count, spare);
    memset(spare + count, 0, padding * sizeof(float));
    (a->rotation ? rotate : to_floats)(x, type, count, spare);
    return spare;
}

static void scale_inputs(const float *x, const float *scales, int64_t count, float *out) {
    for (int64_t k = 0; k < count; k++) out[k] = x[k] * scales[k];
}

/* Returns how many values it wrote. x and gate start at read_first. */
static int64_t encode_row(const plan *p, int64_t row, const void *x, const float *gate,
                          float *floats, char *out) {
    const stage_args *a = p->a;
    int64_t type = a->x_type;
    if (a->norm_weight)
        normalise_row(as_floats(x, type, a->width, floats), a->norm_weight, a->eps, a->width,
                      floats);
    if (a->gate) gate_row(gate, x, p->read_count, floats);
    if (a->norm_weight || a->gate) {
        x = floats;
        type = PM_FLOAT32;
    }
    if (a->input_scales) {
        scale_inputs(as_floats(x, type, p->read_count, floats), a->input_scales + p->read_first,
                     p->read_count, floats);
        x = floats;
        type = PM_FLOAT32;
    }

    const int64_t skipped = p->first - p->read_first, ready = encoded_count(a->mode, p->read_count);
    const int64_t count = most(0, least(p->count, ready - skipped));
    if (a->mode == COPY) {
        cast(row_at(x, skipped, size_of(type)), type, count, a->out_type, out);
        return count;
    }
    const float *values = prepared(a, x, type, p->read_count, floats);
    if (a->measure && a->marks) {
        const extent found = extent_of(values, ready);
        a->scales[row] = scale_for(SCALE, found.largest);
        a->marks[row] = marks_for(found, a->scales[row]);
    } else if (a->measure) {
        a->scales[row] = scale_for(a->mode, magnitude(a->mode, values, ready));
    }
    encode(a->mode, values + skipped, count, a->scales[row], out);
    return count;
}

static void halve(const uint8_t *restrict x, int64_t pairs, uint8_t *restrict high,
                  uint8_t *restrict low) {
    for (int64_t i = 0; i < pairs; i++) {
        high[i] = x[2 * i] >> 4 | (x[2 * i + 1] & 0xf0);
        low[i] = ((x[2 * i] & 15) | x[2 * i + 1] << 4) ^ 0x88;
    }
}

/* `spare` has room for the halves. */
static void write_pieces(const plan *p, int64_t row, int64_t rows, char *encoded, char *spare) {
    const int parts = p->a->halves ? 2 : 1;
    const int64_t pitch = p->encoded_pitch / parts;
    for (int64_t i = 0; parts == 2 && i < rows; i++)
        halve(row_at(encoded, 2 * i, pitch), pitch, row_at(spare, 2 * i, pitch),
              row_at(spare, 2 * i + 1, pitch));
    if (parts == 2) encoded = spare;
    for (int64_t i = 0; i < p->a->piece_count; i++) {
        const pm_piece *piece = &p->a->pieces[i];
        const atom_block where = {&piece->atoms, parts * row, parts * rows, 0,
                                  divide_up(device_bytes(p, piece->count), parts * ATOM)};
        write_atoms(&where, encoded + device_bytes(p, piece->first - p->first) / parts, pitch);
    }
}

/* Gathers some rows of x, and returns where their column read_first lies. */
static strided take_sums(const plan *p, int64_t row, int64_t rows, char *spare) {
    const stage_args *a = p->a;
    if (!a->gated) {
        gather_block(a->sums, a->sums_row + row, rows, 0, a->width,
                     row_at(a->x, row, a->row_stride), a->row_stride);
        return offset_by(p->x, row, p->read_first);
    }
    _Alignas(CACHE_LINE) float gates[BLOCK_ROWS][STRIP + CACHE_LINE / 4];
    for (int64_t done = 0; done < p->read_count; done += STRIP) {
        const int64_t count = least(STRIP, p->read_count - done), column = p->read_first + done;
        gather_block(a->sums, a->sums_row + row, rows, a->gate_column + column, count, gates,
                     sizeof *gates);
        gather_block(a->sums, a->sums_row + row, rows, a->up_column + column, count,
                     spare + 4 * done, p->read_pitch);
        for (int64_t i = 0; i < rows; i++) {
            float *values = row_at(spare + 4 * done, i, p->read_pitch);
            gate_row(gates[i], values, count, values);
        }
    }
    return (strided){spare, PM_FLOAT32, p->read_pitch, 4};
}

static int stage_rows(const void *context, int64_t first, int64_t end) {
    const plan *p = context;
    const stage_args *a = p->a;
    const int64_t float_bytes = round_up(p->read_count, ROTATION) * sizeof(float);
    const int64_t block_bytes = p->block_rows * p->encoded_pitch;
    const int64_t encoded_bytes = (a->halves ? 2 : 1) * block_bytes;
    const int64_t copy_bytes =
        has_dense_rows(p->x) && !a->gated ? 0 : p->block_rows * p->read_pitch;
    float *floats = pm_scratch(float_bytes + encoded_bytes + (a->gate ? 2 : 1) * copy_bytes);
    if (!floats) return -ENOMEM;
    char *encoded = (char *)floats + float_bytes, *copies = encoded + encoded_bytes;

    for (int64_t row = first; row < end; row += p->block_rows) {
        const int64_t rows = least(p->block_rows, end - row),
                      live = most(0, least(rows, a->rows - row));
        const strided x = a->sums ? take_sums(p, row, live, copies)
                                  : with_dense_rows(offset_by(p->x, row, p->read_first), live,
                                                    p->read_count, copies, p->read_pitch);
        strided gate = x;
        if (a->gate)
            gate = with_dense_rows(offset_by(p->gate, row, p->read_first), live, p->read_count,
                                   copies + copy_bytes, p->read_pitch);
        for (int64_t i = 0; i < rows; i++) {
            char *out = encoded + i * p->encoded_pitch;
            int64_t count = 0;
            const int64_t source = a->sources && i < live ? a->sources[row + i] - row : i;
            if (i < live)
                count = encode_row(p, row + i, offset_by(x, source, 0).base,
                                   row_at(gate.base, i, gate.row_stride), floats, out);
            memset(out + device_bytes(p, count), 0, p->encoded_pitch - device_bytes(p, count));
        }
        if (a->peak) raise_peak(encoded, a->out_type, live, p->encoded_pitch, p->count, a->peak);
        write_pieces(p, row, rows, encoded, encoded + block_bytes);
    }
    return 0;
}

static void choose_columns(plan *p) {
    const stage_args *a = p->a;
    int64_t first = a->piece_count ? a->pieces[0].first : 0, end = first;
    for (int64_t i = 0; i < a->piece_count; i++) {
        first = least(first, a->pieces[i].first);
        end = most(end, a->pieces[i].first + a->pieces[i].count);
    }
    p->first = a->mode == QUANTIZE ? first - first % ROTATION : first;
    p->count = encoded_count(a->mode, end - p->first);
    const bool whole = a->norm_weight || (a->measure && a->mode != COPY);
    p->read_first = whole ? 0 : p->first;
    p->read_count = whole ? a->width : most(0, least(p->count, a->width - p->first));
}

/* An odd number of cache lines, so that a block's rows fall into different sets of the cache. */
static int64_t pitch_for(int64_t bytes) { return round_up(bytes, CACHE_LINE) | CACHE_LINE; }

static int stage_all(const void *arguments) {
    const stage_args *a = arguments;
    plan p = {
        .a = a,
        .x = {a->x, a->x_type, a->row_stride, a->column_stride},
        .gate = {(const char *)a->gate, PM_FLOAT32, a->row_stride, a->column_stride},
    };
    choose_columns(&p);
    const int64_t rows = most(a->rows, a->padded_rows), size = size_of(a->x_type);
    const bool dense = has_dense_rows(p.x);
    p.block_rows = least(rows, dense ? BLOCK_ROWS : CACHE_LINE / size);
    p.read_pitch = pitch_for(p.read_count * size);
    if (a->gated && p.block_rows * p.read_pitch > GATED_BYTES)
        p.block_rows = least(rows, BLOCK_ROWS / 2);
    p.encoded_pitch = pitch_for(device_bytes(&p, p.count) + ATOM);
    const int64_t cost = p.read_count * (a->gate || a->sums ? 16
                                         : a->mode == COPY  ? size
                                                            : 8) +
                         p.encoded_pitch;
    return share(rows, dense && rows < 8 * BLOCK_ROWS ? CACHE_LINE / ATOM : p.block_rows, cost,
                 stage_rows, &p);
}
