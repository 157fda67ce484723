/* Copies one strided matrix to another, with a cast between float types if they differ. */
#include "kernels/encode.h"
#include "kernels/moves.h"

enum { BLOCK_VALUES = 4096, BLOCK_SIDE = 64 };

typedef struct {
    strided x, out;
    int64_t rows, width, block_rows, block_width;
} plan;

static void convert_row(const plan *p, const char *x, int64_t width, char *out) {
    _Alignas(CACHE_LINE) char values[4 * BLOCK_VALUES];
    const int size = item_size(p->out.type);
    if (p->x.type != p->out.type) {
        cast(x, p->x.type, width, p->out.type, has_dense_rows(p->out) ? out : values);
        if (has_dense_rows(p->out)) return;
        x = values;
    }
    const strided column = {x, p->out.type, size, 0};
    copy_block(column, width, 1, out, p->out.column_stride);
}

static int convert_blocks(const void *context, int64_t first, int64_t end) {
    const plan *p = context;
    const int64_t across = divide_up(p->width, p->block_width);
    _Alignas(CACHE_LINE) char spare[8 * BLOCK_VALUES];
    for (int64_t index = first; index < end; index++) {
        const int64_t row = index / across * p->block_rows,
                      column = index % across * p->block_width;
        const int64_t rows = least(p->block_rows, p->rows - row),
                      width = least(p->block_width, p->width - column);
        char *out = (char *)offset_by(p->out, row, column).base;
        strided x = offset_by(p->x, row, column);
        x = with_dense_rows(x, rows, width, spare, width * item_size(x.type));
        if (x.type == p->out.type && has_dense_rows(p->out))
            copy_block(x, rows, width, out, p->out.row_stride);
        else
            for (int64_t i = 0; i < rows; i++)
                convert_row(p, offset_by(x, i, 0).base, width, out + i * p->out.row_stride);
    }
    return 0;
}

static strided transposed(strided x) {
    return (strided){x.base, x.type, x.column_stride, x.row_stride};
}

PM_KERNEL(convert, const void *x; int64_t x_type; int64_t x_row_stride; int64_t x_column_stride;
          void *out; int64_t out_type; int64_t out_row_stride; int64_t out_column_stride;
          int64_t rows; int64_t width;) {
    if (!can_encode(COPY, a->x_type, a->out_type)) return -EINVAL;
    if (a->rows == 0 || a->width == 0) return 0;
    plan p = {
        .x = {a->x, a->x_type, a->x_row_stride, a->x_column_stride},
        .out = {a->out, a->out_type, a->out_row_stride, a->out_column_stride},
        .rows = a->rows,
        .width = a->width,
    };
    if (!has_dense_rows(p.out) && has_dense_rows(transposed(p.out)))
        p = (plan){
            .x = transposed(p.x), .out = transposed(p.out), .rows = p.width, .width = p.rows};
    p.block_width = least(p.width, has_dense_rows(p.x) ? BLOCK_VALUES : BLOCK_SIDE);
    p.block_rows = least(p.rows, BLOCK_VALUES / p.block_width);
    const int64_t blocks = divide_up(p.rows, p.block_rows) * divide_up(p.width, p.block_width);
    return share(blocks, 1, 4 * p.block_rows * p.block_width, convert_blocks, &p);
}
