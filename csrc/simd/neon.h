/* The primitives of simd.h on Armv8.2 with the dot product, as the Cortex-A76 has it. */
#pragma once

#include <arm_neon.h>

/* Four rows of 16 sums keep both vector pipes full with five loads in eight cycles. */
enum { TILE_ROWS = 4, DOT_ROWS = 4 };
enum { BYTE_PARTS = 1, NARROW_SUMS = false, WEIGHTS_ARE_BIASED = false };

INLINE vf vfma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf vmax(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE vi vmax_int(vi a, vi b) { return vmaxq_s32(a, b); }
INLINE vi vmax_int16(vi a, vi b) { return (vi)vmaxq_s16((int16x8_t)a, (int16x8_t)b); }
INLINE bool vany(vi mask) { return vmaxvq_u32((uint32x4_t)mask); }
INLINE vi vround(vf v) { return vcvtnq_s32_f32(v); }

INLINE vf vload_f16(const void *p) { return vcvt_f32_f16((float16x4_t)vld1_u8(p)); }
INLINE void vstore_f16(void *p, vf v) { vst1_u8(p, (uint8x8_t)vcvt_f16_f32(v)); }
INLINE vu vload_u16(const void *p) { return vmovl_u16((uint16x4_t)vld1_u8(p)); }
INLINE vi vload_i16(const void *p) { return vmovl_s16((int16x4_t)vld1_u8(p)); }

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

INLINE vf vheld(vf v) { return v; }
INLINE vf vrepeat_atom(const char *p) { return vload(p); }

INLINE vf vbytes(vf packed, int part) {
    (void)part;
    return packed;
}

/* Given intrinsics, GCC hoists loads until it spills, and moves sums from register to register on
 * the pipes that multiply. As assembly, each sum stays put and the order is the source's. */
#define ACCUMULATE(instruction) __asm__ volatile(instruction : "+w"(sums) : "w"(a), "w"(b))
#define ACCUMULATE_LANE(instruction)                                                               \
    if (lane == 0) ACCUMULATE(instruction "[0]");                                                  \
    if (lane == 1) ACCUMULATE(instruction "[1]");                                                  \
    if (lane == 2) ACCUMULATE(instruction "[2]");                                                  \
    if (lane == 3) ACCUMULATE(instruction "[3]")

INLINE vf vaccumulate(vf a, vf b, vf sums) {
    ACCUMULATE("fmla %0.4s, %1.4s, %2.4s");
    return sums;
}

INLINE vf vdot(vf a, vf b, vf sums) {
    ACCUMULATE("sdot %0.4s, %1.16b, %2.16b");
    return sums;
}

/* A nibble at the top of its byte is an int8 of 16 times its value, which takes one instruction. */
INLINE vf vnibbles(vf packed, int part) {
    return part ? (vf)((vu)packed & 0xf0f0f0f0) : (vf)vshlq_n_u8((uint8x16_t)packed, 4);
}

INLINE vf vdot_nibbles(vf w, vf x, vf sums) { return vdot(w, x, sums); }
INLINE vu vnibble_sums(vf sums) { return (vu)((vi)sums >> 4); }

typedef vf vlanes;
INLINE vlanes vload_lanes(const void *p) { return vload(p); }

INLINE vf vaccumulate_lane(vf a, vlanes b, int lane, vf sums) {
    ACCUMULATE_LANE("fmla %0.4s, %1.4s, %2.s");
    return sums;
}

INLINE vf vdot_lane(vf a, vlanes b, int lane, vf sums) {
    ACCUMULATE_LANE("sdot %0.4s, %1.16b, %2.4b");
    return sums;
}
