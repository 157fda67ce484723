/* How a dense row of values becomes NPU operands. Features and weights go the same way. */
#pragma once

#include "kernels/common.h"

#define can_encode PM_NAME(pm_can_encode)
#define to_floats PM_NAME(pm_to_floats)
#define rotate PM_NAME(pm_rotate)
#define magnitude PM_NAME(pm_magnitude)
#define extent_of PM_NAME(pm_extent_of)
#define raise_peak PM_NAME(pm_raise_peak)
#define scale_for PM_NAME(pm_scale_for)
#define encode PM_NAME(pm_encode)
#define cast PM_NAME(pm_cast)

enum {
    COPY,     /* a plain cast */
    SCALE,    /* to fp16, by the power of two that puts the largest value in [2^14, 2^15) */
    QUANTIZE, /* to int8, in steps of the largest magnitude over 127 */
};

enum { ROTATION = 64, INFINITY_BITS = 0x7f800000 };

/* What SCALE notes about a row, for the check that follows a product. */
enum {
    FAINT = 1,      /* a value is so far below the largest that it loses bits in fp16 */
    EMPTY = 2,      /* every value is zero */
    NOT_FINITE = 4, /* a value is NaN or infinite */
};

/* The largest finite magnitude of some values, and the smallest that isn't zero. */
typedef struct {
    float largest, smallest;
    bool finite;
} extent;

/* As integers, magnitudes keep their order, and NaN is above infinity. */
INLINE vi magnitude_bits(vf v) { return (vi)vabs(v); }

/* Reverses that order but leaves zero lowest, so a maximum finds the smallest other magnitude.
 * It is its own inverse. */
INLINE vi reversed(vi bits) { return (vi)(0x80000000u - (vu)bits); }

INLINE vi highest_of_four(const vi v[4]) {
    return vmax_int(vmax_int(v[0], v[1]), vmax_int(v[2], v[3]));
}

INLINE bool is_faint(float magnitude, float scale) { return magnitude * 0x1p14f < scale; }

INLINE uint8_t marks_for(extent e, float scale) {
    if (!e.finite) return NOT_FINITE; /* as is every result that the row feeds */
    return e.largest == 0 ? EMPTY : is_faint(e.smallest, scale) ? FAINT : 0;
}

bool can_encode(int64_t mode, int64_t type, int64_t out_type);

void to_floats(const void *x, int64_t type, int64_t count, float *out);

/* The orthonormal Hadamard transform of each block. Zeros fill the last block: the result has
 * round_up(count, ROTATION) values. `out` may be x, if that is fp32. */
void rotate(const void *x, int64_t type, int64_t count, float *out);

/* The largest magnitude. SCALE passes over infinity and NaN; QUANTIZE gives infinity for them. */
float magnitude(int64_t mode, const float *x, int64_t count);

extent extent_of(const float *x, int64_t count);

/* Raises `peak` to the largest magnitude among fp16 or bf16 values, or to infinity if one is not
 * finite. They lie in `rows` runs of `count`. Threads may share a peak. */
void raise_peak(const void *x, int64_t type, int64_t rows, int64_t stride, int64_t count,
                float *peak);

/* The factor that turns encoded values of this largest magnitude back into real ones. */
float scale_for(int64_t mode, float largest);

/* x / scale, as fp16 for SCALE, or for QUANTIZE as int8 in whole blocks. */
void encode(int64_t mode, const float *x, int64_t count, float scale, void *out);

/* Host elements to device elements: between floats, from int4 to int8, or to the same type. */
void cast(const void *x, int64_t type, int64_t count, int64_t out_type, void *out);

/* x itself if it is fp32, or else a copy in `spare`. */
INLINE const float *as_floats(const void *x, int64_t type, int64_t count, float *spare) {
    if (type == PM_FLOAT32) return x;
    to_floats(x, type, count, spare);
    return spare;
}
