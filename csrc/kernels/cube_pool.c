/* Pools a cube, as the NPU's pooling unit does. Floats hold int8 values, and their sums, exactly. */
#include "kernels/sweep.h"

enum { AVERAGE, MAX, MIN, MOST_WINDOW = 16 * 16, VECTORS = ATOM / LANES };

typedef struct {
    pm_atoms image, out;
    const sweep *sweeps;
    int64_t method, surfaces, taps;
    bool floats;
    float pad, gain;
} pooling;

INLINE void load_atom(bool floats, const char *atom, vf *out) {
    float wide[ATOM];
    if (!floats) {
        for (int i = 0; i < ATOM; i++) wide[i] = (int8_t)atom[i];
        memcpy(out, wide, sizeof wide);
        return;
    }
    unrolled_for (int i = 0; i < VECTORS / 2; i++) out[i] = vload_f16(atom + 2 * i * LANES);
}

/* To the nearest. A tie goes to even if both reciprocals are exact, and otherwise towards zero. */
static float whole_average(const pooling *p, float sum) {
    const float mean = sum / (float)p->taps;
    return p->gain * (float)p->taps == 1 ? rintf(mean) : copysignf(ceilf(fabsf(mean) - 0.5f), mean);
}

INLINE void pool_atom(const pooling *p, bool floats, const char **pixels, int64_t offset, char *out) {
    const int count = floats ? VECTORS / 2 : VECTORS;
    vf kept[VECTORS] = {0}, x[VECTORS];
    for (int64_t tap = 0; tap < p->taps; tap++) {
        unrolled_for (int i = 0; i < count; i++) x[i] = vsplat(p->pad);
        if (pixels[tap]) load_atom(floats, pixels[tap] + offset, x);
        unrolled_for (int i = 0; i < count; i++) {
            const vi better = p->method == MAX ? x[i] > kept[i] : x[i] < kept[i];
            kept[i] = !tap ? x[i] : p->method == AVERAGE ? kept[i] + x[i]
                                                         : vselect(better, x[i], kept[i]);
        }
    }
    unrolled_for (int i = 0; i < count; i++) {
        if (floats) {
            vstore_f16(out + 2 * i * LANES, p->method == AVERAGE ? kept[i] * p->gain : kept[i]);
            continue;
        }
        for (int lane = 0; lane < LANES; lane++) {
            const float v = p->method == AVERAGE ? whole_average(p, kept[i][lane]) : kept[i][lane];
            out[i * LANES + lane] = (char)(int8_t)(v < -128 ? -128 : v > 127 ? 127 : v);
        }
    }
}

static int pool_rows(const void *context, int64_t first, int64_t end) {
    const pooling *p = context;
    const char *pixels[MOST_WINDOW];
    for (int64_t row = first; row < end; row++) {
        find_window(&p->image, p->sweeps, row, pixels);
        for (int64_t s = 0; s < p->surfaces; s++) {
            char *out = p->out.base + row * ATOM + s * p->out.surface;
            if (p->floats) pool_atom(p, true, pixels, s * p->image.surface, out);
            else pool_atom(p, false, pixels, s * p->image.surface, out);
        }
    }
    return 0;
}

/* `gain` is the product of the two reciprocals, and `pad` the value outside the image. */
PM_KERNEL(cube_pool, int64_t precision; int64_t method; char *features; int64_t period; int64_t line;
          int64_t surface; int64_t surfaces; const sweep *sweeps; double pad; double gain; char *out;
          int64_t out_surface;) {
    const pooling p = {
        .image = {a->features, a->period, a->line, a->surface},
        .out = {.base = a->out, .surface = a->out_surface},
        .sweeps = a->sweeps,
        .method = a->method,
        .surfaces = a->surfaces,
        .taps = a->sweeps[0].taps * a->sweeps[1].taps,
        .floats = is_float(a->precision),
        .pad = (float)a->pad,
        .gain = (float)a->gain,
    };
    const int64_t rows = a->sweeps[0].outputs * a->sweeps[1].outputs;
    return share(rows, 1, 4 * p.taps * p.surfaces * ATOM, pool_rows, &p);
}
