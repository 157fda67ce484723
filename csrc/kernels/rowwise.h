/* Row operations that stand alone as kernels and also open `stage`, with the same bits. */
#pragma once

#include "kernels/common.h"

#define normalise_row PM_NAME(pm_normalise_row)
#define gate_row PM_NAME(pm_gate_row)

/* rms_norm(x) * weight. The weight may be NULL, and `out` may be x. */
void normalise_row(const float *x, const float *weight, double eps, int64_t width, float *out);

/* silu(gate) * x. `out` may be either. */
void gate_row(const float *gate, const float *x, int64_t width, float *out);
