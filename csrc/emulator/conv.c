/* A convolution task: the MAC array is the CPU's matrix multiplication, and the DPU is its sink. */
#include <stdlib.h>
#include <string.h>

#include "emulator/dpu.h"

static int32_t *sum_rows(const pm_gemm *gemm) {
    int32_t *sums = calloc((size_t)gemm->rows, sizeof *sums);
    for (int64_t row = 0; sums && row < gemm->rows; row++) {
        for (int64_t atom = 0; atom < gemm->depth / ATOM; atom++) {
            const int8_t *x = (const int8_t *)pm_atom(&gemm->features, row, atom);
            for (int i = 0; i < ATOM; i++) sums[row] += x[i];
        }
    }
    return sums;
}

/* Turns each infinity and NaN of fp16 or bf16 into a number from 1 to 2, by clearing the top bit of
 * its exponent. A board's junk is unreported; this junk is too small for a later overflow to show. */
static void make_finite(uint16_t *x, int64_t count, int64_t precision) {
    const uint16_t exponent = precision == PM_FLOAT16 ? 0x7c00 : 0x7f80;
    for (int64_t i = 0; i < count; i++) x[i] &= (x[i] & exponent) == exponent ? 0xbfff : 0xffff;
}

/* Runs a 16-bit float product on finite copies of its operands. */
static int run_on_finite_copies(pm_gemm gemm) {
    const int64_t pitch = 2 * gemm.depth, rows = gemm.rows + gemm.columns;
    char *const features = malloc((size_t)(rows * pitch));
    if (!features) return -ENOMEM;
    for (int64_t row = 0; row < gemm.rows; row++) {
        for (int64_t atom = 0; atom < pitch / ATOM; atom++) {
            memcpy(features + row * pitch + atom * ATOM, pm_atom(&gemm.features, row, atom), ATOM);
        }
    }
    char *const weights = features + gemm.rows * pitch;
    memcpy(weights, gemm.weights, (size_t)(gemm.columns * pitch));
    make_finite((uint16_t *)features, rows * gemm.depth, gemm.precision);
    gemm.features = (pm_atoms){features, 1, pitch, ATOM};
    gemm.weights = weights;
    const int result = PM_NAME(pm_gemm_run)(&gemm);
    free(features);
    return result;
}

/* With `finite`, an infinity or a NaN in an operand gives finite junk, as it does on a board. */
DPU_KERNEL(npu_convolve, DPU_FIELDS int64_t precision; char *features; int64_t period; int64_t line;
           int64_t surface; const void *weights; int64_t rows; int64_t depth; int64_t columns;
           int64_t finite;) {
    dpu d = DPU_FROM(a);
    d.float_sums = is_float(a->precision);
    const pm_gemm gemm = {
        .precision = a->precision,
        .features = {a->features, a->period, a->line, a->surface},
        .weights = a->weights,
        .rows = a->rows,
        .depth = a->depth,
        .columns = a->columns,
        .sink = PM_NAME(dpu_sink),
        .context = &d,
    };
    if (a->finite && (a->precision == PM_FLOAT16 || a->precision == PM_BFLOAT16)) {
        return run_on_finite_copies(gemm);
    }
    int32_t *row_sums = NULL;
    if (a->step_count && a->steps[0].op == STEP_ZERO_POINT) {
        if (!(d.row_sums = row_sums = sum_rows(&gemm))) return -ENOMEM;
    }
    const int result = PM_NAME(pm_gemm_run)(&gemm);
    free(row_sums);
    return result;
}

/* Copies the first `bytes` of each row into rows of `pitch` bytes. The rest of `out` is kept. */
PM_KERNEL(npu_pad_features, char *features; int64_t period; int64_t line; int64_t surface;
          int64_t rows; int64_t bytes; char *out; int64_t pitch;) {
    const pm_atoms atoms = {a->features, a->period, a->line, a->surface};
    for (int64_t row = 0; row < a->rows; row++) {
        for (int64_t done = 0; done < a->bytes; done += ATOM) {
            const size_t size = (size_t)least(ATOM, a->bytes - done);
            memcpy(a->out + row * a->pitch + done, pm_atom(&atoms, row, done / ATOM), size);
        }
    }
    return 0;
}

/* Spreads a dense stream whose last group and last block are partial over whole ones. A kernel has
 * `bytes`, in blocks of `block` bytes. The rest of `out` is kept. */
PM_KERNEL(npu_pad_weights, const char *weights; int64_t kernels; int64_t group; int64_t bytes;
          int64_t block; char *out;) {
    const char *from = a->weights;
    char *to = a->out;
    for (int64_t first = 0; first < a->kernels; first += a->group) {
        const int64_t kernels = least(a->group, a->kernels - first);
        for (int64_t done = 0; done < a->bytes; done += a->block, to += a->group * a->block) {
            const size_t size = (size_t)least(a->block, a->bytes - done);
            for (int64_t k = 0; k < kernels; k++) memcpy(to + k * a->block, from + k * size, size);
            from += kernels * size;
        }
    }
    return 0;
}
