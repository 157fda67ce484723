/* The CPU's work around the NPU's convolutions: it lays images out as cubes, and finishes layers.
 *
 * A kernel that rounds floats to fp16 judges each image, and returns TOO_LARGE or TOO_FAINT.
 */
#ifndef __clang__
#pragma GCC optimize("no-trapping-math") /* or GCC doesn't vectorise a choice */
#endif

#include <stdatomic.h>

#include "kernels/sweep.h"

enum { TOO_LARGE = 1, TOO_FAINT, BLOCK = 16, PIXELS = 64, TILE = BLOCK * PIXELS };

/* Images whose pixels are split into atoms. These strides describe a cube and dense pixels alike. */
typedef struct {
    char *base;
    int64_t type, image, surface, pixel;
} planes;

/* BLOCK channels of some pixels. */
typedef union {
    float f32[TILE];
    int32_t i32[TILE];
    uint16_t u16[TILE];
    int8_t i8[TILE];
    char bytes[4 * TILE];
} tile;

typedef struct {
    int64_t image, channel, pixel, count;
} spot;

#define EACH(count) for (int64_t i = 0; i < (count); i++)

INLINE void move_tile(const planes *p, spot at, tile *t, bool stores) {
    const int64_t atoms = size_of(p->type), first = at.channel / BLOCK * atoms;
    for (int64_t atom = 0; atom < atoms; atom++) {
        char *far = p->base + at.image * p->image + (first + atom) * p->surface + at.pixel * p->pixel;
        char *near = t->bytes + atom * ATOM;
        for (int64_t i = 0; i < at.count; i++, far += p->pixel, near += atoms * ATOM)
            memcpy(stores ? far : near, stores ? near : far, ATOM);
    }
}

/* Integers come as int32, and floats as fp32. */
static void load_tile(const planes *p, spot at, tile *out) {
    tile raw;
    move_tile(p, at, size_of(p->type) == 4 ? out : &raw, false);
    if (p->type == PM_INT8) EACH(at.count * BLOCK) out->i32[i] = raw.i8[i];
    if (p->type == PM_FLOAT16)
        EACH(at.count * BLOCK / LANES) vstore(out->f32 + i * LANES, vload_f16(raw.u16 + i * LANES));
}

/* The bits of the largest magnitude so far. A NaN's are larger than any other's. */
static void raise_peak(_Atomic int32_t *peak, const int32_t *bits, int64_t count) {
    int32_t top = 0, seen = *peak;
    EACH(count) top = (bits[i] & INT32_MAX) > top ? bits[i] & INT32_MAX : top;
    while (top > seen && !atomic_compare_exchange_weak(peak, &seen, top)) continue;
}

static int judge(int32_t bits, double faint) {
    float peak;
    memcpy(&peak, &bits, sizeof peak);
    return !(peak < 65520) ? TOO_LARGE : 0 < peak && peak < faint ? TOO_FAINT : 0;
}

/* Stores fp32 as fp16 or fp32, or int32 as int32. */
static void store_tile(const planes *p, spot at, tile *t, _Atomic int32_t *peak) {
    tile raw;
    if (p->type == PM_FLOAT16) {
        raise_peak(peak, t->i32, at.count * BLOCK);
        EACH(at.count * BLOCK / LANES) vstore_f16(raw.u16 + i * LANES, vload(t->f32 + i * LANES));
    }
    move_tile(p, at, p->type == PM_FLOAT16 ? &raw : t, true);
}

/* One image's share of a kernel's work. */
typedef struct {
    const void *arguments;
    int64_t image;
    _Atomic int32_t *peak;
} image_work;

static int each_image(const void *arguments, int64_t images, int64_t count, int64_t cost,
                      range_work work, double faint) {
    for (int64_t image = 0; image < images; image++) {
        _Atomic int32_t peak = 0;
        share(count, 1, cost, work, &(image_work){arguments, image, &peak});
        if (judge(peak, faint)) return judge(peak, faint);
    }
    return 0;
}

static int stage_lines(const void *context, int64_t first, int64_t end);

/* Lays out images as cubes of `room` channels, and with `sweeps` unfolds each window into a pixel:
 * its channels are then [channel][tap]. x has `run` channels, `step` bytes apart, in each of its
 * runs. An int8 place outside the image gets `pad`, and any other zero. */
PM_KERNEL(cube_stage, const char *x; int64_t type; int64_t image; int64_t run; int64_t step;
          int64_t run_step; int64_t line; int64_t pixel; int64_t images; int64_t channels;
          const sweep *sweeps; int64_t pad; const planes *out; int64_t room; double faint;) {
    const int64_t cost = 8 * a->room * a->sweeps[1].outputs;
    return each_image(a, a->images, a->sweeps[0].outputs, cost, stage_lines, a->faint);
}

/* One channel of a tile, which is `channel` of the unfolded image. */
INLINE void stage_channel(const cube_stage_args *a, int size, spot at, int64_t channel, char *to) {
    const sweep down = a->sweeps[0], across = a->sweeps[1];
    const int64_t source = channel / (down.taps * across.taps), tap = channel % across.taps;
    const int64_t y = place_of(&down, at.pixel / across.outputs, channel / across.taps % down.taps);
    const int32_t pad = source < a->channels ? (int32_t)a->pad : 0;
    const int64_t width = source < a->channels && y >= 0 ? across.size : 0, pixel = a->pixel;
    const char *line = a->x + at.image * a->image + source / a->run * a->run_step +
                       source % a->run * a->step + y * a->line;
    int64_t x = at.pixel % across.outputs * across.stride - across.pad + tap * across.dilation;
    for (int64_t i = 0; i < at.count; i++, x += across.stride, to += BLOCK * size)
        memcpy(to, (uint64_t)x < (uint64_t)width ? line + x * pixel : (const char *)&pad, size);
}

INLINE void stage_tile(const cube_stage_args *a, int size, spot at, tile *t) {
    const sweep *down = a->sweeps, *across = a->sweeps + 1;
    const bool folds = down->taps * across->taps * down->stride * across->stride > 1 || down->pad ||
                       across->pad || down->outputs != down->size || across->outputs != across->size;
    if (folds || a->step != size || a->run < a->channels || at.channel + BLOCK > a->channels) {
        EACH(BLOCK) stage_channel(a, size, at, at.channel + i, t->bytes + i * size);
        return;
    }
    const char *from = a->x + at.image * a->image + at.channel * size +
                       at.pixel / across->size * a->line + at.pixel % across->size * a->pixel;
    EACH(at.count) memcpy(t->bytes + i * BLOCK * size, from + i * a->pixel, BLOCK * size);
}

static int stage_lines(const void *context, int64_t first, int64_t end) {
    const image_work *w = context;
    const cube_stage_args *a = w->arguments;
    const int64_t width = a->sweeps[1].outputs;
    for (int64_t y = first; y < end; y++) {
        for (int64_t x = 0; x < width; x += PIXELS) {
            for (int64_t channel = 0; channel < a->room; channel += BLOCK) {
                const spot at = {w->image, channel, y * width + x, least(PIXELS, width - x)};
                tile t, wide;
                if (a->type == PM_INT8) {
                    stage_tile(a, 1, at, &t);
                    move_tile(a->out, at, &t, true);
                    continue;
                }
                if (a->type == PM_FLOAT16) {
                    stage_tile(a, 2, at, &t);
                    EACH(at.count * BLOCK / LANES)
                    vstore(wide.f32 + i * LANES, vload_f16(t.u16 + i * LANES));
                } else
                    stage_tile(a, 4, at, &wide);
                store_tile(a->out, at, &wide, w->peak);
            }
        }
    }
    return 0;
}

/* As `Curve` of compiler/conv/layers.py. */
typedef struct {
    double slope, negative_slope, offset, low, high, gates, logistic;
} curve;

static int finish_pixels(const void *context, int64_t first, int64_t end);

/* Adds up `parts` and their integer `offsets`, which is all that an int32 result gets. Then, with each
 * step left out whose operand is null or zero: the gains and the bias; the `slopes` of negative
 * values; the curve; rounding to the int8 codes of `middle_scale`; adding the residual, or multiplying
 * by it; the limits; and rounding to the result's type. `channels` is a multiple of 16. */
PM_KERNEL(cube_finish, const planes *parts; int64_t part_count; const int32_t *offsets;
          const float *gains; const float *bias; const float *slopes; const curve *curve;
          double middle_scale; int64_t middle_zero;
          const planes *residual; double residual_scale; int64_t residual_zero;
          int64_t multiplies; const curve *limits; const planes *out; double out_scale;
          int64_t out_zero; int64_t images; int64_t channels; int64_t pixels; double faint;) {
    const int64_t cost = 8 * PIXELS * a->channels;
    return each_image(a, a->images, divide_up(a->pixels, PIXELS), cost, finish_pixels, a->faint);
}

static void apply_curve(const curve *c, float *x, int64_t count) {
    const vf slope = vsplat(c->slope), negative_slope = vsplat(c->negative_slope);
    const vf offset = vsplat(c->offset), low = vsplat(c->low), high = vsplat(c->high);
    const bool gates = c->gates != 0, logistic = c->logistic != 0;
    for (int64_t i = 0; i < count; i += LANES) {
        const vf given = vload(x + i);
        vf v = given * vselect(given < 0, negative_slope, slope) + offset;
        if (logistic) v = 1 / (1 + vexp(-v));
        v = vselect(v < low, low, v);
        v = vselect(v > high, high, v);
        vstore(x + i, gates ? v * given : v);
    }
}

/* Leaves each value as its int8 code less the zero point. */
static void round_to_steps(tile *t, int64_t count, float scale, int64_t zero) {
    const vf low = vsplat(INT8_MIN - zero), high = vsplat(INT8_MAX - zero);
    for (int64_t i = 0; i < count; i += LANES) {
        const vf steps = vload(t->f32 + i) / scale;
        vstore(t->i32 + i, (vf)vround(vselect(steps > high, high, vselect(steps > low, steps, low))));
    }
}

#define EACH_CHANNEL(count) EACH(count) for (int64_t c = 0; c < BLOCK; c++)

static void add_parts(const cube_finish_args *a, spot at, tile *restrict t) {
    const int64_t count = at.count * BLOCK;
    load_tile(a->parts, at, t);
    for (const planes *part = a->parts + 1; part < a->parts + a->part_count; part++) {
        tile more;
        load_tile(part, at, &more);
        if (is_float(part->type)) EACH(count) t->f32[i] += more.f32[i];
        else EACH(count) t->i32[i] = (int32_t)((uint32_t)t->i32[i] + (uint32_t)more.i32[i]);
    }
    if (!a->offsets) return;
    const uint32_t *offsets = (const uint32_t *)a->offsets + at.channel;
    EACH_CHANNEL(at.count) t->i32[i * BLOCK + c] = (int32_t)(t->i32[i * BLOCK + c] + offsets[c]);
}

static void join_residual(const cube_finish_args *a, spot at, tile *restrict t) {
    const int64_t count = at.count * BLOCK;
    const float scale = (float)a->residual_scale;
    const int32_t zero = (int32_t)a->residual_zero;
    tile other;
    load_tile(a->residual, at, &other);
    if (!is_float(a->residual->type)) EACH(count) other.f32[i] = (other.i32[i] - zero) * scale;
    if (a->multiplies) EACH(count) t->f32[i] *= other.f32[i];
    else EACH(count) t->f32[i] += other.f32[i];
}

static void finish_floats(const cube_finish_args *a, spot at, tile *restrict t) {
    const int64_t count = at.count * BLOCK;
    if (!is_float(a->parts->type)) EACH(count) t->f32[i] = (float)t->i32[i];
    if (a->gains) EACH_CHANNEL(at.count) t->f32[i * BLOCK + c] *= a->gains[at.channel + c];
    if (a->bias) EACH_CHANNEL(at.count) t->f32[i * BLOCK + c] += a->bias[at.channel + c];
    if (a->slopes) EACH_CHANNEL(at.count) {
        const float slope = a->slopes[at.channel + c];
        t->f32[i * BLOCK + c] *= t->f32[i * BLOCK + c] < 0 ? slope : 1;
    }
    if (a->curve) apply_curve(a->curve, t->f32, count);
    if (a->middle_scale != 0) {
        const float scale = (float)a->middle_scale;
        round_to_steps(t, count, scale, a->middle_zero);
        EACH(count) t->f32[i] = t->i32[i] * scale;
    }
    if (a->residual) join_residual(a, at, t);
    if (a->limits) apply_curve(a->limits, t->f32, count);
}

static int finish_pixels(const void *context, int64_t first, int64_t end) {
    const image_work *w = context;
    const cube_finish_args *a = w->arguments;
    const int32_t zero = (int32_t)a->out_zero;
    for (int64_t pixel = first * PIXELS; first < end; first++, pixel += PIXELS) {
        for (int64_t channel = 0; channel < a->channels; channel += BLOCK) {
            const spot at = {w->image, channel, pixel, least(PIXELS, a->pixels - pixel)};
            tile t, codes;
            add_parts(a, at, &t);
            if (a->out->type != PM_INT32) finish_floats(a, at, &t);
            if (a->out->type != PM_INT8) {
                store_tile(a->out, at, &t, w->peak);
                continue;
            }
            round_to_steps(&t, at.count * BLOCK, (float)a->out_scale, zero);
            EACH(at.count * BLOCK) codes.i8[i] = (int8_t)(t.i32[i] + zero);
            move_tile(a->out, at, &codes, true);
        }
    }
    return 0;
}

/* Judges fp16 cubes that the NPU has written. */
PM_KERNEL(cube_range, const planes *x; int64_t images; int64_t surfaces; int64_t pixels;
          double faint;) {
    for (int64_t image = 0; image < a->images; image++) {
        int16_t top[ATOM] = {0};
        for (int64_t surface = 0; surface < a->surfaces; surface++) {
            const int16_t *x = (void *)(a->x->base + image * a->x->image + surface * a->x->surface);
            int16_t seen = top[0];
            EACH(a->pixels * ATOM / 2) seen = (x[i] & INT16_MAX) > seen ? x[i] & INT16_MAX : seen;
            top[0] = seen;
        }
        const int verdict = judge(((vi)vload_f16(top))[0], a->faint);
        if (verdict) return verdict;
    }
    return 0;
}

/* out[i] = x[places[i]], or zero for a negative place. x is int8, or fp32 that becomes fp16. `count`
 * is a multiple of 16. */
PM_KERNEL(cube_weights, const void *x; int64_t type; const int32_t *places; int64_t count; void *out;
          double faint;) {
    _Atomic int32_t peak = 0;
    for (int64_t done = 0; done < a->count; done += TILE) {
        const int32_t *places = a->places + done, *words = a->x;
        const int64_t count = least(TILE, a->count - done);
        if (a->type == PM_INT8) {
            int8_t *out = (int8_t *)a->out + done;
            EACH(count) out[i] = places[i] < 0 ? 0 : ((const int8_t *)a->x)[places[i]];
            continue;
        }
        tile t;
        EACH(count) t.i32[i] = places[i] < 0 ? 0 : words[places[i]];
        raise_peak(&peak, t.i32, count);
        EACH(count / LANES)
        vstore_f16((uint16_t *)a->out + done + i * LANES, vload(t.f32 + i * LANES));
    }
    return judge(peak, a->faint);
}
