/* The primitives of simd.h on Armv8.2 with the dot product, as the Cortex-A76 has it. */
#pragma once

#include <arm_neon.h>

/* Four rows of 16 sums keep both vector pipes full with five loads in eight cycles. */
enum { DOT = 4, TILE_ROWS = 4 };
typedef int8x16_t vdot_values;

INLINE vf vfma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf vmax(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE vi vmax_int(vi a, vi b) { return vmaxq_s32(a, b); }
INLINE vi vround(vf v) { return vcvtnq_s32_f32(v); }

INLINE vf vload_f16(const void *p) { return vcvt_f32_f16((float16x4_t)vld1_u8(p)); }
INLINE void vstore_f16(void *p, vf v) { vst1_u8(p, (uint8x8_t)vcvt_f16_f32(v)); }
INLINE vu vload_u16(const void *p) { return vmovl_u16((uint16x4_t)vld1_u8(p)); }

INLINE void vstore_i8(void *p, const vi v[4]) {
    const int16x8_t low = vuzp1q_s16((int16x8_t)v[0], (int16x8_t)v[1]);
    const int16x8_t high = vuzp1q_s16((int16x8_t)v[2], (int16x8_t)v[3]);
    vst1q_s8(p, vuzp1q_s8((int8x16_t)low, (int8x16_t)high));
}

INLINE vf vswap(vf v, int distance) { return distance == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2); }

INLINE vf vload_atoms(const char *p, int64_t stride) {
    (void)stride;
    return vload(p);
}

#define ZIP(suffix, type)                                                                          \
    (vf)(high ? vzip2q_##suffix((type)a, (type)b) : vzip1q_##suffix((type)a, (type)b))
INLINE vf vzip(vf a, vf b, int size, bool high) {
    if (size == 1) return ZIP(u8, uint8x16_t);
    if (size == 2) return ZIP(u16, uint16x8_t);
    return ZIP(u32, uint32x4_t);
}

INLINE void vtranspose(vf v[LANES]) {
    vf pairs[4];
    unrolled_for (int i = 0; i < 4; i++) pairs[i] = vzip(v[i / 2], v[i / 2 + 2], 4, i % 2);
    unrolled_for (int i = 0; i < 4; i++) v[i] = vzip(pairs[i / 2], pairs[i / 2 + 2], 4, i % 2);
}

INLINE vi vload_dot(const void *p) { return (vi)vload(p); }
INLINE vi vdot(vi a, vi b, vi sums) { return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b); }

typedef vf vlanes;
INLINE vlanes vload_lanes(const vf *p) { return *p; }

/* The lane is part of the instruction, so the intrinsics want a literal. */
#define BY_LANE(f, ...)                                                                            \
    (lane == 0   ? f(__VA_ARGS__, 0)                                                               \
     : lane == 1 ? f(__VA_ARGS__, 1)                                                               \
     : lane == 2 ? f(__VA_ARGS__, 2)                                                               \
                 : f(__VA_ARGS__, 3))

INLINE vf vfma_lane(vf a, vlanes b, int lane, vf sums) {
    return BY_LANE(vfmaq_laneq_f32, sums, a, b);
}

INLINE vi vdot_lane(vi a, vlanes b, int lane, vi sums) {
    return BY_LANE(vdotq_laneq_s32, sums, (int8x16_t)a, (int8x16_t)b);
}
