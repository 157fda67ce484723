/* The primitives of simd.h on AVX2 with FMA and F16C, and with VNNI if PM_VNNI is defined. */
#pragma once

#include <immintrin.h>

#include "pumice.h"

/* Six rows of 16 sums leave four of the 16 registers for operands. */
enum { TILE_ROWS = 6 };

INLINE vf vfma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vaccumulate(vf a, vf b, vf sums) { return vfma(a, b, sums); }
INLINE vf vmax(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vi vmax_int(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vi vmax_int16(vi a, vi b) { return (vi)_mm256_max_epi16((__m256i)a, (__m256i)b); }
INLINE bool vany(vi mask) { return _mm256_movemask_ps((vf)mask); }
INLINE vi vround(vf v) { return (vi)_mm256_cvtps_epi32(v); }

INLINE vf vload_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vu vload_u16(const void *p) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE vi vload_i16(const void *p) { return (vi)_mm256_cvtepi16_epi32(_mm_loadu_si128(p)); }

INLINE void vstore_f16(void *p, vf v) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vstore_i8(void *p, const vi v[4]) {
    const __m256i low = _mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]);
    const __m256i high = _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]);
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(p, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
}

INLINE vf vswap(vf v, int distance) {
    if (distance == 1) return _mm256_permute_ps(v, _MM_SHUFFLE(2, 3, 0, 1));
    if (distance == 2) return _mm256_permute_ps(v, _MM_SHUFFLE(1, 0, 3, 2));
    return _mm256_permute2f128_ps(v, v, 1);
}

INLINE vf vload_atoms(const char *p, int64_t stride) {
    const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)p));
    return (vf)_mm256_inserti128_si256(low, _mm_loadu_si128((const void *)(p + stride)), 1);
}

INLINE vf vzip(vf first, vf second, int size, bool high) {
    const __m256i a = (__m256i)first, b = (__m256i)second;
    if (size == 1) return (vf)(high ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
    if (size == 2) return (vf)(high ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b));
    return (vf)(high ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b));
}

INLINE void vtranspose(vf v[LANES]) {
    vf pairs[8], quads[8];
    unrolled_for (int i = 0; i < 8; i++)
        pairs[i] = vzip(v[i / 4 * 4 + i / 2 % 2], v[i / 4 * 4 + i / 2 % 2 + 2], 4, i % 2);
    unrolled_for (int i = 0; i < 8; i++)
        quads[i] = vzip(pairs[i / 4 * 4 + i / 2 % 2], pairs[i / 4 * 4 + i / 2 % 2 + 2], 4, i % 2);
    unrolled_for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

INLINE vf vrepeat_atom(const char *p) { return _mm256_broadcast_ps((const void *)p); }

INLINE vf vheld(vf v) {
    __asm__ volatile("" : "+x"(v));
    return v;
}

/* Each of x86's products of bytes has an unsigned side, which the weights take. */
enum { WEIGHTS_ARE_BIASED = true };

INLINE vf vnibbles(vf packed, int part) {
    return (vf)(((vu)packed ^ 0x88888888) >> 4 * part & 0x0f0f0f0f);
}

#ifdef PM_VNNI

enum { DOT_ROWS = 6, BYTE_PARTS = 1, NARROW_SUMS = false };

INLINE vf vbytes(vf packed, int part) {
    (void)part;
    return (vf)((vu)packed ^ 0x80808080);
}

/* PM_VNNI is the encoding. As assembly, this is the only instruction beyond AVX2 in the build. */
INLINE vf vdot(vf w, vf x, vf sums) {
    __asm__ volatile("%{" PM_TEXT(PM_VNNI) "%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(w), "x"(x));
    return sums;
}

INLINE vf vdot_nibbles(vf w, vf x, vf sums) { return vdot(w, x, sums); }
INLINE vu vnibble_sums(vf sums) { return (vu)sums; }

#else

/* VPMADDUBSW saturates on int8 weights, so those are widened for VPMADDWD. On int4 weights its
 * int16 sums hold eight times 2 * 15 * 128. */
enum { DOT_ROWS = 4, BYTE_PARTS = 2, NARROW_SUMS = true };

INLINE vf vbytes(vf packed, int part) {
    return part ? (vf)((vu)packed & 0xff00ff00) : (vf)_mm256_slli_epi16((__m256i)packed, 8);
}

/* Held sums keep the order of their additions. Regrouped, they need too many registers. */
INLINE vf vdot(vf w, vf x, vf sums) {
    return vheld((vf)_mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)w, (__m256i)x)));
}

INLINE vf vdot_nibbles(vf w, vf x, vf sums) {
    return vheld((vf)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)w, (__m256i)x)));
}

INLINE vu vnibble_sums(vf sums) {
    return (vu)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

#endif

typedef const float __attribute__((may_alias)) * vlanes;
INLINE vlanes vload_lanes(const void *p) { return p; }

INLINE vf vaccumulate_lane(vf a, vlanes b, int lane, vf sums) {
    return vfma(a, _mm256_broadcast_ss(b + lane), sums);
}

INLINE vf vdot_lane(vf w, vlanes x, int lane, vf sums) { return vdot(w, vsplat(x[lane]), sums); }
