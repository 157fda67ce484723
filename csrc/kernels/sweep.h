/* A window's path over an image, for convolution and pooling. */
#pragma once

#include "kernels/common.h"

/* As `Sweep` of isa/windows.py. Kernels take two: down the image, and across it. */
typedef struct {
    int64_t size, outputs, taps, stride, dilation, pad, spread;
} sweep;

enum { MOST_TAPS = 31 };

/* The place that a tap reads, or -1 if it meets padding or falls between spread pixels. */
INLINE int64_t place_of(const sweep *s, int64_t output, int64_t tap) {
    int64_t place = output * s->stride - s->pad + tap * s->dilation;
    if (place < 0) return -1;
    if (s->spread > 1) place = place % s->spread ? s->size : place / s->spread;
    return place < s->size ? place : -1;
}

/* Lists the first atom of each pixel in the window of output `row`, with NULL for padding. A line's
 * pixels must be adjacent. */
INLINE void find_window(const pm_atoms *image, const sweep *sweeps, int64_t row,
                        const char **pixels) {
    const sweep *down = sweeps, *across = sweeps + 1;
    const int64_t y = row / across->outputs, x = row % across->outputs;
    for (int64_t i = 0; i < down->taps; i++) {
        const int64_t line = place_of(down, y, i);
        const char *first = line < 0 ? NULL : pm_atom(image, line * across->size, 0);
        for (int64_t j = 0; j < across->taps; j++) {
            const int64_t column = place_of(across, x, j);
            *pixels++ = first && column >= 0 ? first + column * ATOM : NULL;
        }
    }
}

/* Turns each infinity and NaN of fp16 or bf16 into a number from 1 to 2, by clearing the top bit of
 * its exponent. A board's junk is unreported; this junk is too small for a later overflow to show. */
INLINE void make_finite(uint16_t *x, int64_t count, int64_t precision) {
    const uint16_t exponent = precision == PM_FLOAT16 ? 0x7c00 : 0x7f80;
    for (int64_t i = 0; i < count; i++) x[i] &= (x[i] & exponent) == exponent ? 0xbfff : 0xffff;
}
