/* What gemm needs for int4 weights. */
#pragma once

#include "kernels/common.h"
#include "kernels/gemm.h"

#define stream_nibbles PM_NAME(pm_stream_nibbles)

enum { NIBBLE_ROWS = 16 };

/* Multiplies up to NIBBLE_ROWS rows by int4 weights where they lie. Returns 0 or -ENOMEM. */
int stream_nibbles(const pm_gemm *gemm);

/* One run of a row of features, in the order of a run of weights: low nibbles, then high ones. */
INLINE void even_then_odd(const pm_gemm *gemm, const char *row, int64_t run, int8_t out[2 * ATOM]) {
    const int64_t surface = gemm->features.surface;
    int8_t x[2 * ATOM];
    if (gemm->int8_features) {
        memcpy(x, row + 2 * run * surface, ATOM);
        memcpy(x + ATOM, row + (2 * run + 1) * surface, ATOM);
        for (int i = 0; i < ATOM; i++) out[i] = x[2 * i], out[ATOM + i] = x[2 * i + 1];
    } else {
        memcpy(x, row + run * surface, ATOM);
        for (int i = 0; i < ATOM; i++) out[i] = ((x[i] & 15) ^ 8) - 8, out[ATOM + i] = x[i] >> 4;
    }
}
