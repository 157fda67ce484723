/* Convolution and pooling on the CPU, over images whose channels lie side by side.
 *
 * A convolution is gemm's product, with a row for each output pixel. That row is the pixel's window,
 * [kernel row][kernel column][channel], and it is read from the image straight into gemm's tiles.
 */
#include "kernels/gemm.h"
#include "kernels/multiply.h"

/* Output pixel (y, x) reads input (y * stride_y - top + ky * dilation_y, and likewise for x), where
 * anything outside the image is padding. The strides of `x` and `out` are in bytes. */
#define WINDOW_FIELDS                                                                              \
    const char *x; int64_t x_image; int64_t x_row; int64_t x_pixel;                                \
    int64_t height; int64_t width;                                                                 \
    char *out; int64_t out_image; int64_t out_row; int64_t out_pixel;                              \
    int64_t images; int64_t out_height; int64_t out_width;                                         \
    int64_t kernel_y; int64_t kernel_x; int64_t stride_y; int64_t stride_x;                        \
    int64_t dilation_y; int64_t dilation_x; int64_t top; int64_t left;

#define WINDOW_KERNEL(name, fields) PM_KERNEL(name, fields)

typedef struct {
    WINDOW_FIELDS
} window;

/* The taps of one axis that fall inside the image. Tap 0 lies at `origin`. */
typedef struct {
    int64_t origin, first, end;
} taps;

INLINE taps taps_inside(int64_t origin, int64_t kernel, int64_t dilation, int64_t size) {
    if (origin >= 0 && origin + (kernel - 1) * dilation < size) return (taps){origin, 0, kernel};
    const int64_t first = least(kernel, divide_up(most(0, -origin), dilation));
    const int64_t end = least(kernel, divide_up(most(0, size - origin), dilation));
    return (taps){origin, first, most(first, end)};
}

typedef struct {
    const char *image;
    char *out;
    taps y, x;
} pixel;

INLINE pixel pixel_at(const window *w, int64_t index) {
    const int64_t x = index % w->out_width, line = index / w->out_width;
    const int64_t y = line % w->out_height, image = line / w->out_height;
    return (pixel){
        w->x + image * w->x_image,
        w->out + image * w->out_image + y * w->out_row + x * w->out_pixel,
        taps_inside(y * w->stride_y - w->top, w->kernel_y, w->dilation_y, w->height),
        taps_inside(x * w->stride_x - w->left, w->kernel_x, w->dilation_x, w->width),
    };
}

INLINE const char *tap_at(const window *w, const pixel *p, int64_t ky, int64_t kx) {
    return p->image + (p->y.origin + ky * w->dilation_y) * w->x_row +
           (p->x.origin + kx * w->dilation_x) * w->x_pixel;
}

INLINE window window_of(const void *arguments) {
    window w;
    memcpy(&w, arguments, sizeof w);
    return w;
}

INLINE int64_t pixel_count(const window *w) { return w->images * w->out_height * w->out_width; }

/* NaN passes through. */
INLINE vf clamped(vf v, float low, float high) {
    return vselect(v < low, vsplat(low), vselect(v > high, vsplat(high), v));
}

static int convolve_groups(const void *arguments);

/* `type` is fp32, or int8 with int32 for the bias and the result. `channels` and `columns` count one
 * group's inputs and outputs, and the groups' weights are packed one after another. `addend` is dense
 * and optional, as `bias` is. Floats end within [low, high]. */
WINDOW_KERNEL(convolve, WINDOW_FIELDS int64_t type; int64_t groups; int64_t channels;
              int64_t columns; const char *weights; const float *bias; const float *addend;
              double low; double high;) {
    return a->type == PM_FLOAT32 || a->type == PM_INT8 ? convolve_groups(a) : -EINVAL;
}

typedef struct {
    const convolve_args *a;
    window w;
    int64_t group, depth;
} product;

/* Collects a window's bytes, and passes whole vectors of them on. */
typedef struct {
    char *out;
    int64_t stride, held;
    _Alignas(CACHE_LINE) char bytes[1024];
} collector;

INLINE void pass_on(collector *c, const char *x, int64_t size) {
    for (int64_t i = 0; i < size; i += sizeof(vf), c->out += c->stride) vstore(c->out, vload(x + i));
}

/* A NULL source gives zeros. */
INLINE void collect(collector *c, const char *x, int64_t size) {
    if (x && !c->held && size % sizeof(vf) == 0) return pass_on(c, x, size);
    while (size > 0) {
        const int64_t part = least(size, (int64_t)sizeof c->bytes - c->held);
        if (x)
            memcpy(c->bytes + c->held, x, part), x += part;
        else
            memset(c->bytes + c->held, 0, part);
        size -= part, c->held += part;
        if (c->held % sizeof(vf) == 0) pass_on(c, c->bytes, c->held), c->held = 0;
    }
}

static void read_window(void *context, int64_t row, char *out, int64_t stride) {
    const product *job = context;
    const int64_t type = job->a->type;
    const window *w = &job->w;
    const pixel p = pixel_at(w, row);
    const int64_t size = job->a->channels * size_of(type), first = job->group * size;
    const int64_t joined = w->dilation_x * w->x_pixel == size ? p.x.end - p.x.first : 1;
    collector c;
    c.out = out, c.stride = stride, c.held = 0;
    int64_t done = 0; /* taps */
    for (int64_t ky = p.y.first; ky < p.y.end; ky++) {
        for (int64_t kx = p.x.first; kx < p.x.end; kx += joined) {
            collect(&c, NULL, (ky * w->kernel_x + kx - done) * size);
            collect(&c, tap_at(w, &p, ky, kx) + first, joined * size);
            done = ky * w->kernel_x + kx + joined;
        }
    }
    collect(&c, NULL, job->depth * size_of(type) - done * size);
}

static void finish_block(void *context, const pm_block *block) {
    const product *job = context;
    const convolve_args a = *job->a;
    const int64_t first = job->group * a.columns + block->column;
    const int64_t count = least(block->columns, a.columns - block->column);
    for (int64_t row = 0; row < block->rows; row++) {
        const float *sums = (const float *)block->sums + row * block->pitch;
        const int64_t at = (block->row + row) * a.groups * a.columns + first;
        float *out = (float *)pixel_at(&job->w, block->row + row).out + first;
        EACH_VECTOR(count, {
            vf v = vload(sums + i);
            if (a.bias) v = add(a.type, v, vget(a.bias + first + i, n));
            if (a.addend) v += vget(a.addend + at + i, n);
            vput(out + i, n, a.type == PM_INT8 ? v : clamped(v, a.low, a.high));
        });
    }
}

static int convolve_groups(const void *arguments) {
    const convolve_args *a = arguments;
    product job = {a, window_of(a), 0, round_up(a->kernel_y * a->kernel_x * a->channels, 32)};
    pm_gemm gemm = {
        .precision = a->type,
        .rows = pixel_count(&job.w),
        .depth = job.depth,
        .columns = round_up(a->columns, group_of(a->type)),
        .source = read_window,
        .sink = finish_block,
        .context = &job,
    };
    for (; job.group < a->groups; job.group++) {
        gemm.weights = a->weights + job.group * gemm.depth * gemm.columns * size_of(a->type);
        const int result = PM_NAME(pm_gemm_run)(&gemm);
        if (result) return result;
    }
    return 0;
}

static int depthwise_pixels(const void *context, int64_t first, int64_t end);

/* Each fp32 channel with its own kernel. The weights are [kernel row][kernel column][channel]. */
WINDOW_KERNEL(convolve_depthwise, WINDOW_FIELDS int64_t channels; const float *weights;
              const float *bias; const float *addend; double low; double high;) {
    const window w = window_of(a);
    return share(pixel_count(&w), 1, a->kernel_y * a->kernel_x * a->channels, depthwise_pixels, a);
}

/* `vectors` at once from channel `at` on, each of n lanes. */
INLINE void depthwise_strip(int vectors, int n, const convolve_depthwise_args *a, const window *w,
                            const pixel *p, int64_t index, int64_t at) {
    vf sums[4];
    unrolled_for (int j = 0; j < vectors; j++)
        sums[j] = a->bias ? vget(a->bias + at + j * LANES, n) : (vf){0};
    for (int64_t ky = p->y.first; ky < p->y.end; ky++) {
        for (int64_t kx = p->x.first; kx < p->x.end; kx++) {
            const float *x = (const float *)tap_at(w, p, ky, kx) + at;
            const float *weights = a->weights + (ky * w->kernel_x + kx) * a->channels + at;
            unrolled_for (int j = 0; j < vectors; j++)
                sums[j] = vfma(vget(x + j * LANES, n), vget(weights + j * LANES, n), sums[j]);
        }
    }
    unrolled_for (int j = 0; j < vectors; j++, at += LANES) {
        if (a->addend) sums[j] += vget(a->addend + index * a->channels + at, n);
        vput((float *)p->out + at, n, clamped(sums[j], a->low, a->high));
    }
}

static int depthwise_pixels(const void *context, int64_t first, int64_t end) {
    const convolve_depthwise_args a = *(const convolve_depthwise_args *)context;
    const window w = window_of(context);
    for (int64_t index = first; index < end; index++) {
        const pixel p = pixel_at(&w, index);
        int64_t at = 0;
        for (; at + 4 * LANES <= a.channels; at += 4 * LANES)
            depthwise_strip(4, LANES, &a, &w, &p, index, at);
        EACH_VECTOR(a.channels - at, depthwise_strip(1, n, &a, &w, &p, index, at + i));
    }
    return 0;
}

static int pool_pixels(const void *context, int64_t first, int64_t end);

/* Of fp32. With `divisors`, which has one for each pixel of an output image, it averages. Without, it
 * finds the largest, which is NaN if any value is. Padding takes no part in either. */
WINDOW_KERNEL(pool, WINDOW_FIELDS int64_t channels; const float *divisors;) {
    const window w = window_of(a);
    return share(pixel_count(&w), 1, 4 * a->kernel_y * a->kernel_x * a->channels, pool_pixels, a);
}

INLINE vf pooled(bool averages, const window *w, const pixel *p, int64_t at, int n) {
    const vf start = vsplat(averages ? 0 : -INFINITY);
    vf total = start;
    for (int64_t ky = p->y.first; ky < p->y.end; ky++) {
        vf row = averages ? start : total; /* a sum for each row keeps a large window's digits */
        for (int64_t kx = p->x.first; kx < p->x.end; kx++) {
            const vf v = vget((const float *)tap_at(w, p, ky, kx) + at, n);
            row = averages ? row + v : vselect((v > row) | (v != v), v, row);
        }
        total = averages ? total + row : row;
    }
    return total;
}

static int pool_pixels(const void *context, int64_t first, int64_t end) {
    const pool_args a = *(const pool_args *)context;
    const window w = window_of(context);
    for (int64_t index = first; index < end; index++) {
        const pixel p = pixel_at(&w, index);
        float *out = (float *)p.out;
        if (a.divisors) {
            const float divisor = a.divisors[index % (w.out_height * w.out_width)];
            EACH_VECTOR(a.channels, vput(out + i, n, pooled(true, &w, &p, i, n) / divisor));
        } else {
            EACH_VECTOR(a.channels, vput(out + i, n, pooled(false, &w, &p, i, n)));
        }
    }
    return 0;
}
