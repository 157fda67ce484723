/* A depthwise convolution task. Its weights are [group][tap][channel], where a group is four atoms of
 * channels and the last group may be narrower. */
#include <stdlib.h>
#include <string.h>

#include "emulator/dpu.h"
#include "kernels/sweep.h"

enum { GROUP_ATOMS = 4, GROUP_BYTES = GROUP_ATOMS * ATOM, HALVES = GROUP_BYTES / 2, ROWS = 32 };

/* One value for each channel of a group. */
typedef union {
    float f32[HALVES];
    int32_t i32[GROUP_BYTES];
} channels;

typedef struct {
    dpu dpu;
    pm_atoms image;
    const sweep *sweeps;
    const char *pad;
    channels *weights; /* [group][tap] */
    int64_t rows, taps, atoms, groups;
    bool finite;
} depthwise;

INLINE void widen_halves(const void *bytes, bool finite, vf *out) {
    uint16_t halves[HALVES];
    memcpy(halves, bytes, sizeof halves);
    if (finite) make_finite(halves, HALVES, PM_FLOAT16);
    unrolled_for (int i = 0; i < HALVES / LANES; i++) out[i] = vload_f16(halves + i * LANES);
}

/* A group of a pixel's channels. Those that the image lacks repeat its last atom. */
INLINE void load_group(const depthwise *d, const char *pixel, int64_t group, int8_t *out) {
    const int64_t step = pixel ? d->image.surface : ATOM;
    unrolled_for (int i = 0; i < GROUP_ATOMS; i++) {
        const int64_t atom = least(group * GROUP_ATOMS + i, d->atoms - 1);
        memcpy(out + i * ATOM, (pixel ? pixel : d->pad) + atom * step, ATOM);
    }
}

INLINE void sum_window(const depthwise *d, bool floats, const char **pixels, int64_t group,
                       channels *out) {
    const channels *weights = d->weights + group * d->taps;
    vf totals[HALVES / LANES] = {0}, x[HALVES / LANES];
    int32_t sums[GROUP_BYTES] = {0};
    for (int64_t tap = 0; tap < d->taps; tap++) {
        int8_t bytes[GROUP_BYTES];
        load_group(d, pixels[tap], group, bytes);
        if (!floats) {
            for (int i = 0; i < GROUP_BYTES; i++) sums[i] += bytes[i] * weights[tap].i32[i];
            continue;
        }
        widen_halves(bytes, d->finite, x);
        unrolled_for (int i = 0; i < HALVES / LANES; i++)
            totals[i] = vaccumulate(x[i], vload(weights[tap].f32 + i * LANES), totals[i]);
    }
    if (floats) memcpy(out->f32, totals, sizeof totals);
    else memcpy(out->i32, sums, sizeof sums);
}

static int run_blocks(const void *context, int64_t first, int64_t end) {
    const depthwise *d = context;
    const int64_t down = divide_up(d->rows, ROWS), width = d->dpu.float_sums ? HALVES : GROUP_BYTES;
    const char *pixels[MOST_TAPS * MOST_TAPS];
    channels sums[ROWS];
    for (int64_t index = first; index < end; index++) {
        const int64_t row = index % down * ROWS, group = index / down;
        const pm_block block = {row,  least(ROWS, d->rows - row), group * width, width,
                                sums, GROUP_BYTES};
        for (int64_t r = 0; r < block.rows; r++) {
            find_window(&d->image, d->sweeps, row + r, pixels);
            if (d->dpu.float_sums) sum_window(d, true, pixels, group, sums + r);
            else sum_window(d, false, pixels, group, sums + r);
        }
        PM_NAME(dpu_sink)((void *)&d->dpu, &block);
    }
    return 0;
}

/* What an int8 channel's weights gain: `common`, or a zero point from its record. */
static int32_t offset_of(const dpu *d, int64_t channel, int64_t common) {
    const char *records = d->bases[DPU_ZERO_POINTS];
    if (!records) return (int32_t)common;
    const int64_t pitch = d->layouts[DPU_ZERO_POINTS].surfaces.step;
    return ((const int16_t *)(records + channel / 8 * pitch))[channel % 8];
}

/* The fields are those of npu_convolve. Channels from `real_depth` give zero. */
DPU_KERNEL(npu_depthwise, DPU_FIELDS int64_t precision; char *features; int64_t period; int64_t line;
           int64_t surface; const sweep *sweeps; const char *pad; const char *weights; int64_t rows;
           int64_t depth; int64_t real_depth; int64_t columns; int64_t finite;
           int64_t weight_offset;) {
    const int64_t size = size_of(a->precision), bytes = a->depth * size;
    depthwise d = {
        .dpu = DPU_FROM(a),
        .image = {a->features, a->period, a->line, a->surface},
        .sweeps = a->sweeps,
        .pad = a->pad,
        .rows = a->rows,
        .taps = a->sweeps[0].taps * a->sweeps[1].taps,
        .atoms = bytes / ATOM,
        .groups = divide_up(bytes, GROUP_BYTES),
        .finite = a->finite,
    };
    d.dpu.float_sums = is_float(a->precision);
    if (!(d.weights = calloc((size_t)(d.groups * d.taps), sizeof(channels)))) return -ENOMEM;
    const char *from = a->weights;
    for (int64_t i = 0; i < d.groups * d.taps; i++) {
        const int64_t start = i / d.taps * GROUP_BYTES, stored = least(GROUP_BYTES, bytes - start);
        const int64_t real = most(0, least(stored, a->real_depth * size - start));
        int8_t tap[GROUP_BYTES] = {0};
        memcpy(tap, from, (size_t)real);
        from += stored;
        if (d.dpu.float_sums) {
            vf wide[HALVES / LANES];
            widen_halves(tap, d.finite, wide);
            memcpy(d.weights[i].f32, wide, sizeof wide);
            continue;
        }
        for (int64_t c = 0; c < real; c++)
            d.weights[i].i32[c] = tap[c] + offset_of(&d.dpu, start + c, a->weight_offset);
    }
    const int64_t blocks = divide_up(d.rows, ROWS) * d.groups;
    const int result = share(blocks, 1, ROWS * d.taps * sizeof(channels), run_blocks, &d);
    free(d.weights);
    return result;
}
