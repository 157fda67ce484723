/* The output stage. Python lowers its registers to a list of steps, which run here on tiles.
 *
 * Values are doubles: they hold the integer path's 49-bit products exactly, and rounding one to
 * float after each step gives what the float path's fp32 units give.
 */
#pragma once

#include "kernels/common.h"
#include "kernels/gemm.h"

/* `length` items in runs of `period`: `step` bytes apart in a run, `pitch` between runs. */
typedef struct {
    int64_t length, period, step, pitch;
} dpu_axis;

typedef struct {
    int64_t precision;
    dpu_axis rows, surfaces;
} dpu_layout;

/* The memory streams, as `Stream` of pipeline.py numbers them. */
enum {
    DPU_OUTPUT,
    DPU_SOURCE,
    DPU_OPERAND,
    DPU_ODD_OPERAND,
    DPU_BS,
    DPU_BN,
    DPU_ZERO_POINTS,
    DPU_MULTIPLIERS,
    DPU_STREAMS,
};

/* As `Op` of pipeline.py, which says what each does. */
enum {
    STEP_AFFINE,
    STEP_BY_SIGN,
    STEP_CLAMP,
    STEP_ROUND,
    STEP_FLOOR,
    STEP_SINGLE,
    STEP_FETCH,
    STEP_FILL,
    STEP_ADD,
    STEP_MULTIPLY,
    STEP_DIVIDE,
    STEP_MAX,
    STEP_MIN,
    STEP_ZERO_POINT,
    STEP_LOOK_UP,
};

typedef struct {
    double op, on_operand, p, q;
} dpu_step;

typedef struct {
    const dpu_layout *layouts;
    char *bases[DPU_STREAMS];
    const dpu_step *steps;
    int64_t step_count;
    int64_t minus_exp;       /* taken from the exponent bits of an fp16 result */
    const int16_t *table;    /* LE, then LO */
    int64_t index_select;    /* entries are 2 to this power apart */
    int64_t le_start;        /* the index of LE's first entry */
    int64_t lo_start;        /* and of LO's */
    const int32_t *row_sums; /* of a convolution's features, for the weight zero point */
    int64_t float_sums;      /* whether a convolution's sums are floats */
} dpu;

/* The fields from which a kernel builds its `dpu`. */
#define DPU_FIELDS                                                                                 \
    const dpu_layout *layouts;                                                                     \
    const dpu_step *steps;                                                                         \
    int64_t step_count;                                                                            \
    int64_t minus_exp;                                                                             \
    const int16_t *table;                                                                          \
    int64_t index_select;                                                                          \
    int64_t le_start;                                                                              \
    int64_t lo_start;                                                                              \
    char *output;                                                                                  \
    char *source;                                                                                  \
    char *operand;                                                                                 \
    char *odd_operand;                                                                             \
    char *bs;                                                                                      \
    char *bn;                                                                                      \
    char *zero_points;                                                                             \
    char *multipliers;

/* PM_KERNEL with DPU_FIELDS expanded before their text is taken. */
#define DPU_KERNEL(name, fields) PM_KERNEL(name, fields)

#define DPU_FROM(a)                                                                                \
    (dpu) {                                                                                        \
        .layouts = a->layouts, .steps = a->steps, .step_count = a->step_count,                     \
        .minus_exp = a->minus_exp, .table = a->table, .index_select = a->index_select,             \
        .le_start = a->le_start, .lo_start = a->lo_start,                                          \
        .bases = {a->output, a->source, a->operand,     a->odd_operand,                            \
                  a->bs,     a->bn,     a->zero_points, a->multipliers},                           \
    }

/* Takes a block of a convolution's sums through the steps and writes it. `context` is a `dpu`. */
void PM_NAME(dpu_sink)(void *context, const pm_block *block);
