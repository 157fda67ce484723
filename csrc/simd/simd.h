/* The vectors that every kernel is written over.
 *
 * A vf is also the type of a vector whose bits are only moved, or hold integers of several sizes.
 * Arithmetic, comparisons and casts are the compiler's vector operators. One header for each
 * instruction set adds what those cannot say:
 *
 *   vfma(a, b, c)            a * b + c, fused where the CPU can
 *   vmax(a, b), vmax_int     unspecified if either is NaN
 *   vmax_int16(a, b)         of the two int16 in each lane
 *   vany(mask)               whether a comparison holds in any lane
 *   vround(v)                to the nearest integer, ties to even
 *   vload_f16, vstore_f16, vload_u16, vload_i16      LANES narrow elements
 *   vstore_i8(p, v)          four vectors of values that fit an int8
 *   vswap(v, distance)       exchanges lane i with lane i ^ distance
 *   vtranspose(v)            of LANES vectors
 *   vload_atoms(p, stride)   fills each 16 bytes of a vector from its own address
 *   vzip(a, b, size, high)   interleaves the low or high elements of each 16 bytes
 *   vheld(v)                 v, which the compiler is to have in a register by now
 *   vrepeat_atom(p)          fills each 16 bytes of a vector from one address
 *   vbytes(packed, part)     int8 weights as an operand of vdot. With two BYTE_PARTS, a part is the
 *                            even or the odd ones, each at the top of an int16
 *   vdot(w, x, sums)         adds each lane's dot product
 *   vnibbles(packed, part)   the low or high int4 of each byte, as an operand of vdot_nibbles
 *   vdot_nibbles(w, x, sums) adds each lane's products with four int8. NARROW_SUMS hold eight such
 *   vnibble_sums(sums)       those sums as int32
 *   WEIGHTS_ARE_BIASED       whether vnibbles adds 8 to each weight, and vbytes of one part 128
 *   vaccumulate              vfma for the sums of a matrix product
 *   vlanes, vaccumulate_lane, vdot_lane      the same products, by one lane of a vector in memory
 */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define unrolled_for _Pragma("GCC unroll 32") for
#define rolled_for _Pragma("GCC unroll 1") for

#ifdef PM_AVX2
#define LANES 8
#else
#define LANES 4
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef float vf_unaligned __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

INLINE vf vload(const void *p) { return *(const vf_unaligned *)p; }
INLINE void vstore(void *p, vf v) { *(vf_unaligned *)p = v; }

/* No arithmetic touches x, which may be an integer's bits. */
INLINE vf vsplat(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (vf)((vi){0} + bits);
}

INLINE vf vfloat(vi v) { return __builtin_convertvector(v, vf); }
INLINE vf vabs(vf v) { return (vf)((vi)v & INT32_MAX); }
INLINE vf vselect(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

#if defined(PM_AVX2)
#include "simd/avx2.h"
#elif defined(PM_NEON)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

INLINE vf vload_bf16(const void *p) { return (vf)(vload_u16(p) << 16); }

INLINE vi vlane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return (vi)vload(numbers);
}

INLINE float vsum(vf v) {
    unrolled_for (int distance = LANES / 2; distance; distance /= 2) v += vswap(v, distance);
    return v[0];
}

INLINE float vlargest(vf v) {
    unrolled_for (int distance = LANES / 2; distance; distance /= 2)
        v = vmax(v, vswap(v, distance));
    return v[0];
}

/* e^x, for x up to 88. Gives 0 below e^-87, so never a subnormal. */
INLINE vf vexp_bounded(vf x) {
    const vf shifted = vfma(x, vsplat(1.44269504f), vsplat(0x1.8p23f + 127));
    const vf n = shifted - (0x1.8p23f + 127);
    /* ln 2 comes in two parts, of which the first times n is exact. */
    const vf r = vfma(n, vsplat(2.12194440e-4f), vfma(n, vsplat(-0.693359375f), x));
    static const float series[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vf sum = vsplat(1.0f / 5040);
    unrolled_for (int i = 0; i < 7; i++) sum = vfma(sum, r, vsplat(series[i]));
    return (vf)((vi)(sum * (vf)((vu)shifted << 23)) & ~(x < -87.0f));
}

/* The same for any x. Gives infinity above e^88. */
INLINE vf vexp(vf x) { return vselect(x > 88.0f, vsplat(INFINITY), vexp_bounded(x)); }

/* Near zero, 1 - e^-2x would lose its digits, so Taylor's series takes over. */
INLINE vf vtanh(vf x) {
    static const float series[] = {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3};
    const vf size = vabs(x), square = x * x, power = vexp(-2 * size);
    vf sum = vsplat(-1382.0f / 155925);
    unrolled_for (int i = 0; i < 4; i++) sum = vfma(sum, square, vsplat(series[i]));
    const vf near = vfma(size * square, sum, size), far = (1 - power) / (1 + power);
    return (vf)((vi)vselect(size < 0.35f, near, far) | ((vi)x & INT32_MIN));
}

/* Runs a statement for each vector of `count` elements, with `i` its first element and `n` its
 * length. The compiler sees n == LANES in all but the tail. */
#define EACH_VECTOR(count, ...)                                                                    \
    do {                                                                                           \
        const int64_t count_ = (count);                                                            \
        int64_t i = 0;                                                                             \
        for (const int n = LANES; i + n <= count_; i += n) {                                       \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        const int n = count_ & (LANES - 1);                                                        \
        if (n) {                                                                                   \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

/* The first n lanes; the rest are zero. */
INLINE vf vget(const void *p, int n) {
    if (n == LANES) return vload(p);
    vf v = {0};
    memcpy(&v, p, n * sizeof(float));
    return v;
}

INLINE void vput(void *p, int n, vf v) {
    if (n == LANES)
        vstore(p, v);
    else
        memcpy(p, &v, n * sizeof(float));
}
