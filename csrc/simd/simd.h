/* The vectors that every kernel is written over.
 *
 * Arithmetic, comparisons and casts are the compiler's vector operators. One header for each
 * instruction set adds what those cannot say:
 *
 *   vfma(a, b, c)            a * b + c, fused where the CPU can
 *   vmax(a, b)               unspecified if either is NaN
 *   vround(v)                to the nearest integer, ties to even
 *   vload_f16, vstore_f16, vload_i8, vstore_i8, vload_u16      LANES narrow elements
 *   vswap(v, distance)       exchanges lane i with lane i ^ distance
 *   vtranspose(v)            of LANES vectors
 *   vload_atoms(p, stride)   fills each 16 bytes of a vector from its own address
 *   vzip(a, b, size, high)   interleaves the low or high elements of each 16 bytes
 *   vload_dot(p), vdot       int8 values, DOT to a lane; adds each lane's dot product
 *   vlanes, vfma_lane, vdot_lane      the same products, by one lane of a vector in memory
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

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
INLINE vf vsplat(float x) { return x - (vf){0}; }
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
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) v += vswap(v, distance);
    return v[0];
}

INLINE float vlargest(vf v) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) v = vmax(v, vswap(v, distance));
    return v[0];
}
