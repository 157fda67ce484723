/* Row operations that stand alone as kernels and also open other passes, with the same bits. */
#pragma once

#include "kernels/common.h"

#define normalise_row PM_NAME(pm_normalise_row)
#define norm_factor PM_NAME(pm_norm_factor)
#define gate_row PM_NAME(pm_gate_row)
#define turn_row PM_NAME(pm_turn_row)

INLINE vf sigmoid(vf x) { return 1 / (1 + vexp(-x)); }
INLINE vf silu(vf x) {
    const vi far = x < -87.0f; /* e^-x overflows, though x e^x may still be a float */
    if (__builtin_expect(!vany(far), true)) return x / (1 + vexp_bounded(-x));
    const vf root = vexp(x * 0.5f);
    return vselect(far, x * root * root, x / (1 + vexp(-x)));
}
INLINE vf silu_slope(vf x) { return sigmoid(x) * (1 + x * (1 - sigmoid(x))); }

/* 1 / sqrt(mean(x * x) + eps). */
float norm_factor(const float *x, double eps, int64_t width);

/* rms_norm(x) * weight. The weight may be NULL, and `out` may be x. */
void normalise_row(const float *x, const float *weight, double eps, int64_t width, float *out);

/* silu(gate) * x. `out` may be either. */
void gate_row(const float *gate, const float *x, int64_t width, float *out);

/* Rotates the pairs (i, i + half) of one head, and copies the rest. `out` may be x. */
void turn_row(const float *x, const float *cos, const float *sin, int64_t half, int64_t width,
              float *out);
