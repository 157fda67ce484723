/* Matrix multiplication on the NPU's weight layout, for the CPU device and the emulator.
 *
 * Weights are [columns / G][depth / 32][G][32], where G is 32 for int8, 64 for int4 and 16 for the
 * rest (tf32 has 16 in place of 32). An int4 byte holds the even element in its low nibble. A tf32
 * operand is an fp32 whose low 13 bits are ignored. fp32, which only the CPU has, lies as tf32 does.
 * Integer sums wrap at 32 bits.
 */
#pragma once

#include "pumice.h"

/* A finished block of the product: int32_t sums for integer operands, float for the others. It
 * starts on a group of weights. The sink may overwrite `sums`. */
typedef struct {
    int64_t row, rows, column, columns;
    void *sums;
    int64_t pitch; /* elements from one row of `sums` to the next */
} pm_block;

typedef struct {
    int64_t precision; /* PM_INT4, PM_INT8, PM_INT16, PM_FLOAT16, PM_BFLOAT16, PM_TF32 or PM_FLOAT32 */
    pm_atoms features;
    const void *weights;
    int64_t rows, depth, columns; /* depth is a multiple of 32 (tf32: 16), columns of G */
    void (*sink)(void *context, const pm_block *block); /* called from several threads at once */
    void *context;
    int64_t int8_features; /* beside int4 weights */
    /* For int8 or fp32, it may stand in for `features`. It writes a row's bytes to `out` a vector
     * at a time, with `stride` bytes from each vector to the next. */
    void (*source)(void *context, int64_t row, char *out, int64_t stride);
} pm_gemm;

/* Returns 0 or -ENOMEM. */
int PM_NAME(pm_gemm_run)(const pm_gemm *gemm);
