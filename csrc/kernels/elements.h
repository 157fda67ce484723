/* Reads and writes single elements, for kernels that take any integer type, bool or fp32. */
#pragma once

#include "kernels/common.h"

/* Integers and bool. */
INLINE bool is_whole(int64_t type) { return type >= 0 && type <= PM_INT64 && !is_float(type); }
INLINE bool is_element(int64_t type) { return is_whole(type) || type == PM_FLOAT32; }

INLINE int64_t whole_at(const void *x, int64_t type, int64_t i) {
    switch (type) {
    case PM_BOOL: return ((const uint8_t *)x)[i] != 0;
    case PM_INT4: return ((((const uint8_t *)x)[i] & 15) ^ 8) - 8;
    case PM_INT8: return ((const int8_t *)x)[i];
    case PM_UINT8: return ((const uint8_t *)x)[i];
    case PM_INT16: return ((const int16_t *)x)[i];
    case PM_UINT16: return ((const uint16_t *)x)[i];
    case PM_INT32: return ((const int32_t *)x)[i];
    case PM_UINT32: return ((const uint32_t *)x)[i];
    default: return ((const int64_t *)x)[i];
    }
}

INLINE double real_at(const void *x, int64_t type, int64_t i) {
    return type == PM_FLOAT32 ? ((const float *)x)[i] : (double)whole_at(x, type, i);
}

/* An integer type keeps the low bits. */
INLINE void put_whole(void *out, int64_t type, int64_t i, int64_t value) {
    if (type == PM_FLOAT32)
        ((float *)out)[i] = value;
    else if (item_size(type) == 1)
        ((uint8_t *)out)[i] = type == PM_BOOL ? value != 0 : type == PM_INT4 ? value & 15 : value;
    else if (item_size(type) == 2)
        ((uint16_t *)out)[i] = value;
    else if (item_size(type) == 4)
        ((uint32_t *)out)[i] = value;
    else
        ((int64_t *)out)[i] = value;
}

enum { WIDE_LANES = 8 };

/* The sum in double of `term`, an expression of `i`, over [0, count). Its order is fixed. */
#define WIDE_SUM(count, term)                                                                      \
    ({                                                                                             \
        const int64_t count_ = (count), whole_ = count_ - count_ % WIDE_LANES;                     \
        double sums_[WIDE_LANES] = {0}, sum_ = 0;                                                  \
        for (int64_t start_ = 0; start_ < whole_; start_ += WIDE_LANES) {                          \
            for (int lane_ = 0; lane_ < WIDE_LANES; lane_++) {                                     \
                const int64_t i = start_ + lane_;                                                  \
                sums_[lane_] += (term);                                                            \
            }                                                                                      \
        }                                                                                          \
        for (int64_t i = whole_; i < count_; i++) sum_ += (term);                                  \
        for (int lane_ = 0; lane_ < WIDE_LANES; lane_++) sum_ += sums_[lane_];                     \
        sum_;                                                                                      \
    })
