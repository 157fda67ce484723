/* A convolution task: the MAC array is the CPU's matrix multiplication, and the DPU is its sink.
 *
 * A kernel's taps lie inside each block of 32 channels, so the weights are already those of a matrix
 * product. Each window is copied into one row of that product, in the same order.
 */
#include <stdlib.h>
#include <string.h>

#include "emulator/dpu.h"
#include "kernels/sweep.h"

enum { ROWS_AT_ONCE = 528 }; /* two of gemm's slabs */

static void sum_rows(const pm_gemm *gemm, int32_t *sums) {
    for (int64_t row = 0; row < gemm->rows; row++) {
        for (int64_t atom = 0; atom < gemm->depth / ATOM; atom++) {
            const int8_t *x = (const int8_t *)pm_atom(&gemm->features, row, atom);
            for (int i = 0; i < ATOM; i++) sums[row] += x[i];
        }
    }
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

/* A task's product, of which the rows from `first` are being computed. */
typedef struct {
    dpu dpu;
    int32_t *row_sums;
    bool finite;
    int64_t first;
    pm_atoms image;
    const sweep *sweeps;
    const char *pad;
    int64_t taps, block_atoms, blocks;
    pm_atoms windows;
} product;

static void finish_block(void *context, const pm_block *block) {
    product *p = context;
    pm_block placed = *block;
    placed.row += p->first;
    PM_NAME(dpu_sink)(&p->dpu, &placed);
}

static int multiply(const product *p, const pm_gemm *gemm) {
    if (p->row_sums) sum_rows(gemm, p->row_sums + p->first);
    return p->finite ? run_on_finite_copies(*gemm) : PM_NAME(pm_gemm_run)(gemm);
}

static int copy_windows(const void *context, int64_t first, int64_t end) {
    const product *p = context;
    const char *pixels[MOST_TAPS * MOST_TAPS];
    const int64_t block_bytes = p->block_atoms * ATOM;
    for (int64_t row = first; row < end; row++) {
        find_window(&p->image, p->sweeps, p->first + row, pixels);
        for (int64_t tap = 0; tap < p->taps; tap++) {
            const char *from = pixels[tap] ? pixels[tap] : p->pad;
            const int64_t step = pixels[tap] ? p->image.surface : ATOM;
            char *to = p->windows.base + row * p->windows.line + tap * block_bytes;
            for (int64_t block = 0; block < p->blocks; block++, to += p->taps * block_bytes) {
                for (int64_t i = 0; i < block_bytes; i += ATOM, from += step)
                    memcpy(to + i, from, ATOM);
            }
        }
    }
    return 0;
}

static int multiply_windows(product *p, pm_gemm gemm) {
    const int64_t rows = gemm.rows, step = divide_up(rows, divide_up(rows, ROWS_AT_ONCE));
    p->taps = p->sweeps[0].taps * p->sweeps[1].taps;
    p->block_atoms = run_bytes(gemm.precision) / ATOM;
    p->blocks = gemm.depth / run_of(gemm.precision);
    const int64_t pitch = p->taps * p->blocks * p->block_atoms * ATOM;
    gemm.depth *= p->taps;
    gemm.features = p->windows = (pm_atoms){malloc((size_t)(step * pitch)), 1, pitch, ATOM};
    int result = p->windows.base ? 0 : -ENOMEM;
    for (; !result && p->first < rows; p->first += step) {
        gemm.rows = least(step, rows - p->first);
        share(gemm.rows, 1, pitch, copy_windows, p);
        result = multiply(p, &gemm);
    }
    free(p->windows.base);
    return result;
}

/* Without `sweeps` each pixel is its own window. `pad` is a pixel outside the image. With `finite`,
 * an infinity or a NaN in an operand gives finite junk, as it does on a board. */
DPU_KERNEL(npu_convolve, DPU_FIELDS int64_t precision; char *features; int64_t period; int64_t line;
           int64_t surface; const sweep *sweeps; const char *pad; const void *weights; int64_t rows;
           int64_t depth; int64_t columns; int64_t finite; int64_t sums_rows;) {
    product p = {
        .dpu = DPU_FROM(a),
        .finite = a->finite && (a->precision == PM_FLOAT16 || a->precision == PM_BFLOAT16),
        .image = {a->features, a->period, a->line, a->surface},
        .sweeps = a->sweeps,
        .pad = a->pad,
    };
    p.dpu.float_sums = is_float(a->precision);
    const pm_gemm gemm = {
        .precision = a->precision,
        .features = p.image,
        .weights = a->weights,
        .rows = a->rows,
        .depth = a->depth,
        .columns = a->columns,
        .sink = finish_block,
        .context = &p,
    };
    if (a->sums_rows && !(p.dpu.row_sums = p.row_sums = calloc((size_t)a->rows, sizeof(int32_t))))
        return -ENOMEM;
    const int result = a->sweeps ? multiply_windows(&p, gemm) : multiply(&p, &gemm);
    free(p.row_sums);
    return result;
}

/* Copies the first `bytes` of each row into a dense cube. The rest of `out` is kept. */
PM_KERNEL(npu_pad_features, char *features; int64_t period; int64_t line; int64_t surface;
          int64_t rows; int64_t bytes; char *out;) {
    const pm_atoms atoms = {a->features, a->period, a->line, a->surface};
    for (int64_t row = 0; row < a->rows; row++) {
        for (int64_t done = 0; done < a->bytes; done += ATOM) {
            const size_t size = (size_t)least(ATOM, a->bytes - done);
            memcpy(a->out + row * ATOM + done * a->rows, pm_atom(&atoms, row, done / ATOM), size);
        }
    }
    return 0;
}

/* The same for a packed image, whose pixels have `bytes` each. `flip` is XORed with every byte. */
PM_KERNEL(npu_unpack_image, const uint8_t *image; int64_t height; int64_t width; int64_t line;
          int64_t bytes; int64_t flip; uint8_t *out;) {
    uint8_t *to = a->out;
    for (int64_t y = 0; y < a->height; y++) {
        const uint8_t *from = a->image + y * a->line;
        for (int64_t x = 0; x < a->width; x++, to += ATOM)
            for (int64_t i = 0; i < a->bytes; i++) to[i] = (uint8_t)(*from++ ^ a->flip);
    }
    return 0;
}

/* Spreads a dense stream whose last group and last block are partial over whole ones. Each tap of a
 * kernel has `bytes`, in blocks of `block` bytes. The rest of `out` is kept. */
PM_KERNEL(npu_pad_weights, const char *weights; int64_t kernels; int64_t group; int64_t taps;
          int64_t bytes; int64_t block; char *out;) {
    const char *from = a->weights;
    char *to = a->out;
    for (int64_t first = 0; first < a->kernels; first += a->group) {
        const int64_t kernels = least(a->group, a->kernels - first);
        for (int64_t done = 0; done < a->bytes; done += a->block) {
            const size_t size = (size_t)least(a->block, a->bytes - done);
            for (int64_t tap = 0; tap < a->taps; tap++, to += a->group * a->block)
                for (int64_t k = 0; k < kernels; k++, from += size)
                    memcpy(to + k * a->block, from, size);
        }
    }
    return 0;
}
