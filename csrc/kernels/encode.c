/* Casts, rotation, scaling and quantisation of dense rows. */
#include "kernels/encode.h"

#include <float.h>

enum { BLOCK_VECTORS = ROTATION / LANES };

bool can_encode(int64_t mode, int64_t type, int64_t out_type) {
    if (mode == SCALE) return is_float(type) && out_type == PM_FLOAT16;
    if (mode == QUANTIZE) return is_float(type) && out_type == PM_INT8;
    if (mode != COPY) return false;
    if (is_float(type)) return is_float(out_type);
    return type == out_type || (type == PM_INT4 && out_type == PM_INT8);
}

INLINE vf load_floats(int type, const char *x, int n) {
    if (size_of(type) == 4) return vget(x, n);
    uint16_t tail[LANES] = {0};
    if (n < LANES) x = memcpy(tail, x, 2 * n);
    return type == PM_FLOAT16 ? vload_f16(x) : vload_bf16(x);
}

INLINE void store_halves(char *out, int n, vf v) {
    uint16_t tail[LANES];
    vstore_f16(n < LANES ? (char *)tail : out, v);
    if (n < LANES) memcpy(out, tail, 2 * n);
}

void to_floats(const void *x, int64_t type, int64_t count, float *out) {
    if (type == PM_FLOAT16)
        EACH_VECTOR(count, vput(out + i, n, load_floats(PM_FLOAT16, row_at(x, i, 2), n)));
    else if (type == PM_BFLOAT16)
        EACH_VECTOR(count, vput(out + i, n, load_floats(PM_BFLOAT16, row_at(x, i, 2), n)));
    else if (x != out)
        memcpy(out, x, count * sizeof(float));
}

INLINE void rotate_block(int type, const char *x, float *out) {
    vf v[BLOCK_VECTORS];
    unrolled_for (int i = 0; i < BLOCK_VECTORS; i++) {
        v[i] = load_floats(type, x + i * LANES * size_of(type), LANES) * 0.125f;
        unrolled_for (int distance = 1; distance < LANES; distance *= 2) {
            const vf signs = vselect((vlane_numbers() & distance) == 0, vsplat(1), vsplat(-1));
            v[i] = vfma(v[i], signs, vswap(v[i], distance));
        }
    }
    unrolled_for (int round = 0; round < __builtin_ctz(BLOCK_VECTORS); round++) {
        const int distance = 1 << round;
        unrolled_for (int i = 0; i < BLOCK_VECTORS; i++) {
            if (i & distance) continue;
            const vf first = v[i], second = v[i + distance];
            v[i] = first + second;
            v[i + distance] = first - second;
        }
    }
    unrolled_for (int i = 0; i < BLOCK_VECTORS; i++) vstore(out + i * LANES, v[i]);
}

INLINE void rotate_blocks(int type, const char *x, int64_t count, float *out) {
    for (int64_t i = 0; i < count; i += ROTATION)
        rotate_block(type, x + i * size_of(type), out + i);
}

void rotate(const void *x, int64_t type, int64_t count, float *out) {
    const int64_t tail = count % ROTATION, whole = count - tail;
    if (type == PM_FLOAT16)
        rotate_blocks(PM_FLOAT16, x, whole, out);
    else if (type == PM_BFLOAT16)
        rotate_blocks(PM_BFLOAT16, x, whole, out);
    else
        rotate_blocks(PM_FLOAT32, x, whole, out);
    if (!tail) return;
    float last[ROTATION] = {0};
    to_floats(row_at(x, whole, size_of(type)), type, tail, last);
    rotate(last, PM_FLOAT32, ROTATION, out + whole);
}

INLINE vi counted_bits(bool finite_only, vf v) {
    const vi bits = magnitude_bits(v);
    return finite_only ? bits & (bits < INFINITY_BITS) : bits;
}

INLINE float largest_of(bool finite_only, const float *x, int64_t count) {
    vi bits = {0};
    for (; count >= 4 * LANES; count -= 4 * LANES, x += 4 * LANES) {
        vi v[4];
        unrolled_for (int i = 0; i < 4; i++) v[i] = counted_bits(finite_only, vload(x + i * LANES));
        bits = vmax_int(bits, highest_of_four(v));
    }
    EACH_VECTOR(count, bits = vmax_int(bits, counted_bits(finite_only, vget(x + i, n))));
    return vlargest(vselect(bits < INFINITY_BITS, (vf)bits, vsplat(INFINITY)));
}

float magnitude(int64_t mode, const float *x, int64_t count) {
    const float largest = largest_of(false, x, count);
    return mode == SCALE && isinf(largest) ? largest_of(true, x, count) : largest;
}

INLINE int32_t highest(vi v) {
    unrolled_for (int distance = LANES / 2; distance; distance /= 2)
        v = vmax_int(v, (vi)vswap((vf)v, distance));
    return v[0];
}

extent extent_of(const float *x, int64_t count) {
    vi top = {0}, bottom = reversed(top);
    const int64_t whole = count & -(4 * LANES);
    for (const float *at = x; at < x + whole; at += 4 * LANES) {
        vi v[4];
        unrolled_for (int i = 0; i < 4; i++) v[i] = magnitude_bits(vload(at + i * LANES));
        top = vmax_int(top, highest_of_four(v));
        unrolled_for (int i = 0; i < 4; i++) v[i] = reversed(v[i]);
        bottom = vmax_int(bottom, highest_of_four(v));
    }
    EACH_VECTOR(count - whole, {
        const vi bits = magnitude_bits(vget(x + whole + i, n));
        top = vmax_int(top, bits);
        bottom = vmax_int(bottom, reversed(bits));
    });
    const vi ends = {highest(top), highest(bottom)};
    const bool finite = ends[0] < INFINITY_BITS;
    const float largest = finite ? ((vf)ends)[0] : largest_of(true, x, count);
    return (extent){largest, ((vf)reversed(ends))[1], finite};
}

void raise_peak(const void *x, int64_t type, int64_t rows, int64_t stride, int64_t count,
                float *peak) {
    const int64_t bytes = 2 * count, whole = bytes & -(4 * (int64_t)sizeof(vf));
    vi top = {0};
    for (int64_t row = 0; row < rows; row++) {
        const char *start = row_at(x, row, stride), *at = start;
        for (; at < start + whole; at += 4 * sizeof(vf))
            unrolled_for (int i = 0; i < 4; i++)
                top = vmax_int16(top, (vi)vload(at + i * sizeof(vf)) & 0x7fff7fff);
        for (; at + sizeof(vf) <= start + bytes; at += sizeof(vf))
            top = vmax_int16(top, (vi)vload(at) & 0x7fff7fff);
        if (at == start + bytes) continue;
        vi tail = {0};
        memcpy(&tail, at, start + bytes - at);
        top = vmax_int16(top, tail & 0x7fff7fff);
    }
    const uint16_t halves[LANES] = {highest(vmax_int(top >> 16, top & 0xffff))};
    const vf value = type == PM_FLOAT16 ? vload_f16(halves) : vload_bf16(halves);
    float found = isfinite(value[0]) ? value[0] : INFINITY, known;
    __atomic_load(peak, &known, __ATOMIC_RELAXED);
    while (known < found && !__atomic_compare_exchange(peak, &known, &found, true, __ATOMIC_RELAXED,
                                                       __ATOMIC_RELAXED)) {
    }
}

float scale_for(int64_t mode, float largest) {
    if (largest == 0) return 1;
    if (mode == QUANTIZE) return isinf(largest) ? NAN : fmaxf(largest / 127, FLT_MIN);
    /* In a double even a subnormal float is normal, and clearing the fraction leaves its power. */
    union {
        double value;
        uint64_t bits;
    } power = {largest};
    power.bits = power.bits >> 52 << 52;
    return power.value > 0x1p-135 ? power.value * 0x1p-14 : 0x1p-149;
}

static void quantize(const float *x, int64_t count, float scale, int8_t *out) {
    if (isnan(scale)) {
        memset(out, 0, count);
        return;
    }
    const float inverse = 1 / scale;
    for (int64_t i = 0; i < count; i += 4 * LANES) {
        vi v[4];
        unrolled_for (int j = 0; j < 4; j++) v[j] = vround(vload(x + i + j * LANES) * inverse);
        vstore_i8(out + i, v);
    }
}

void encode(int64_t mode, const float *x, int64_t count, float scale, void *out) {
    if (mode == QUANTIZE) {
        quantize(x, count, scale, out);
    } else if (scale >= FLT_MIN) {
        const float inverse = 1 / scale;
        for (; count >= 4 * LANES; count -= 4 * LANES, x += 4 * LANES, out += 8 * LANES)
            unrolled_for (int i = 0; i < 4 * LANES; i += LANES)
                vstore_f16(row_at(out, i, 2), vload(x + i) * inverse);
        EACH_VECTOR(count, store_halves(row_at(out, i, 2), n, vget(x + i, n) * inverse));
    } else { /* The inverse of a subnormal scale is no float. */
        EACH_VECTOR(count, store_halves(row_at(out, i, 2), n, vget(x + i, n) / scale));
    }
}

static void to_bfloat16(const void *x, int64_t count, void *out) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, row_at(x, i, 4), 4);
        const bool is_nan = (bits & INT32_MAX) > INFINITY_BITS;
        const uint16_t half = (is_nan ? bits | 1 << 22 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        memcpy(row_at(out, i, 2), &half, 2);
    }
}

static void cast_int4(const uint8_t *x, int64_t count, int64_t out_type, uint8_t *restrict out) {
    if (out_type == PM_INT8) {
        for (int64_t i = 0; i < count; i++) out[i] = ((x[i] & 15) ^ 8) - 8;
        return;
    }
    for (int64_t i = 0; i < count / 2; i++) out[i] = (x[2 * i] & 15) | x[2 * i + 1] << 4;
    if (count % 2) out[count / 2] = x[count - 1] & 15;
}

void cast(const void *x, int64_t type, int64_t count, int64_t out_type, void *out) {
    if (type == PM_INT4) {
        cast_int4(x, count, out_type, out);
    } else if (type == out_type) {
        memcpy(out, x, count * size_of(type));
    } else if (size_of(out_type) == 4) {
        to_floats(x, type, count, out);
    } else if (size_of(type) == 2) {
        float floats[256];
        for (int64_t i = 0; i < count; i += 256) {
            to_floats(row_at(x, i, 2), type, least(256, count - i), floats);
            cast(floats, PM_FLOAT32, least(256, count - i), out_type, row_at(out, i, 2));
        }
    } else if (out_type == PM_FLOAT16) {
        encode(SCALE, x, count, 1, out);
    } else {
        to_bfloat16(x, count, out);
    }
}
