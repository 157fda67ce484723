/* The primitives of simd.h in plain C, for any little-endian CPU. */
#pragma once

enum { TILE_ROWS = 2, DOT_ROWS = 2 };
enum { BYTE_PARTS = 1, NARROW_SUMS = false, WEIGHTS_ARE_BIASED = false };

INLINE vf vfma(vf a, vf b, vf c) { return a * b + c; }
INLINE vf vaccumulate(vf a, vf b, vf sums) { return vfma(a, b, sums); }
INLINE vf vmax(vf a, vf b) { return vselect(a > b, a, b); }
INLINE vi vmax_int(vi a, vi b) { return (vi)vselect(a > b, (vf)a, (vf)b); }

INLINE vi vmax_int16(vi a, vi b) {
    typedef int16_t halves __attribute__((vector_size(sizeof(vi))));
    return (vi)vselect((vi)((halves)a > (halves)b), (vf)a, (vf)b);
}

INLINE bool vany(vi mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

/* Adding 1.5 * 2^23 leaves no bits for a fraction. This serves magnitudes below 2^22. */
INLINE vi vround(vf v) { return (vi)((vu)(v + 0x1.8p23f) - (vu)vsplat(0x1.8p23f)); }

INLINE void vstore_i8(void *p, const vi v[4]) {
    for (int i = 0; i < 4 * LANES; i++) ((int8_t *)p)[i] = (int8_t)v[i / LANES][i % LANES];
}

INLINE vu vload_u16(const void *p) {
    uint16_t x[LANES];
    memcpy(x, p, sizeof x);
    return (vu){x[0], x[1], x[2], x[3]};
}

INLINE vi vload_i16(const void *p) { return (vi)(vload_u16(p) << 16) >> 16; }

/* With its bits in a float's places, a finite half is 2^112 too small. */
INLINE vf vload_f16(const void *p) {
    const vu half = vload_u16(p), magnitude = (half & 0x7fff) << 13;
    const vf value = (vf)magnitude * 0x1p112f;
    const vf special = (vf)(magnitude | 0x7f800000);
    return (vf)((vu)vselect(value >= 65536.0f, special, value) | (half & 0x8000) << 16);
}

INLINE void vstore_f16(void *p, vf v) {
    const vf magnitude = vabs(v);
    const vu bits = (vu)magnitude, sign = ((vu)v >> 16) & 0x8000;
    const vu normal = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
    const vu subnormal = (vu)vround(magnitude * 0x1p24f);
    const vu special = 0x7c00 | ((vu)(magnitude != magnitude) & 0x200);
    const vf finite = vselect(magnitude < 0x1p-14f, (vf)subnormal, (vf)normal);
    const vu half = (vu)vselect(magnitude < 65536.0f, finite, (vf)special) | sign;
    const uint16_t x[LANES] = {half[0], half[1], half[2], half[3]};
    memcpy(p, x, sizeof x);
}

INLINE vf vswap(vf v, int distance) {
    return (vf){v[0 ^ distance], v[1 ^ distance], v[2 ^ distance], v[3 ^ distance]};
}

INLINE vf vload_atoms(const char *p, int64_t stride) {
    (void)stride;
    return vload(p);
}

INLINE vf vzip(vf a, vf b, int size, bool high) {
    char out[16];
    for (int i = 0; i < 8; i += size) {
        memcpy(out + 2 * i, (char *)&a + 8 * high + i, size);
        memcpy(out + 2 * i + size, (char *)&b + 8 * high + i, size);
    }
    return vload(out);
}

INLINE void vtranspose(vf v[LANES]) {
    const vi a = (vi)v[0], b = (vi)v[1], c = (vi)v[2], d = (vi)v[3];
    unrolled_for (int i = 0; i < LANES; i++) v[i] = (vf)(vi){a[i], b[i], c[i], d[i]};
}

INLINE vf vheld(vf v) { return v; }
INLINE vf vrepeat_atom(const char *p) { return vload(p); }

INLINE vf vbytes(vf packed, int part) {
    (void)part;
    return packed;
}

/* The product of two int8 fits an int16. */
INLINE vf vdot(vf w, vf x, vf sums) {
    typedef int16_t halves __attribute__((vector_size(sizeof(vi))));
    unrolled_for (int shift = 0; shift <= 8; shift += 8) {
        const vu products = (vu)(((halves)((vu)w << shift) >> 8) * ((halves)((vu)x << shift) >> 8));
        sums = (vf)((vu)sums + (vu)(((vi)(products << 16) >> 16) + ((vi)products >> 16)));
    }
    return sums;
}

/* A nibble at the top of its byte is an int8 of 16 times its value. */
INLINE vf vnibbles(vf packed, int part) { return (vf)((vu)packed << 4 * !part & 0xf0f0f0f0); }
INLINE vf vdot_nibbles(vf w, vf x, vf sums) { return vdot(w, x, sums); }
INLINE vu vnibble_sums(vf sums) { return (vu)((vi)sums >> 4); }

typedef vf vlanes;
INLINE vlanes vload_lanes(const void *p) { return vload(p); }
INLINE vf vaccumulate_lane(vf a, vlanes b, int lane, vf sums) { return a * b[lane] + sums; }

INLINE vf vdot_lane(vf a, vlanes b, int lane, vf sums) { return vdot(a, vsplat(b[lane]), sums); }
