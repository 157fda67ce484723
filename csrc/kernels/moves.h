/* Moves blocks between dense rows, where kernels compute, and strided arrays or the NPU's atoms. */
#pragma once

#include "kernels/common.h"

#define copy_block PM_NAME(pm_copy_block)
#define read_atoms PM_NAME(pm_read_atoms)
#define add_atoms PM_NAME(pm_add_atoms)
#define write_atoms PM_NAME(pm_write_atoms)

/* A matrix as NumPy describes one. */
typedef struct {
    const char *base;
    int64_t type, row_stride, column_stride;
} strided;

INLINE strided offset_by(strided x, int64_t row, int64_t column) {
    x.base += row * x.row_stride + column * x.column_stride;
    return x;
}

INLINE bool has_dense_rows(strided x) { return x.column_stride == item_size(x.type); }

void copy_block(strided x, int64_t rows, int64_t width, char *out, int64_t pitch);

/* x itself if its rows are dense, or else a copy in `spare`. */
INLINE strided with_dense_rows(strided x, int64_t rows, int64_t width, char *spare, int64_t pitch) {
    if (has_dense_rows(x)) return x;
    copy_block(x, rows, width, spare, pitch);
    return (strided){spare, x.type, pitch, item_size(x.type)};
}

/* Transposes ATOM bytes from each of a vector's worth of columns into one vector for each row. */
INLINE void transpose_strip(int size, const char *x, int64_t stride, char *out, int64_t pitch) {
    const int count = ATOM / size;
    vf v[ATOM], zipped[ATOM];
    unrolled_for (int i = 0; i < count; i++) v[i] = vload_atoms(x + i * stride, count * stride);
    unrolled_for (int round = 0; round < __builtin_ctz(count); round++) {
        unrolled_for (int i = 0; i < count; i++)
            zipped[i] = vzip(v[i / 2], v[(i + count) / 2], size, i % 2);
        unrolled_for (int i = 0; i < count; i++) v[i] = zipped[i];
    }
    unrolled_for (int i = 0; i < count; i++) vstore(out + i * pitch, v[i]);
}

/* Half a line from each of 32 rows makes one run of a group of packed weights. */
INLINE void transpose_run(int type, const char *x, int64_t stride, char *out) {
    const int size = size_of(type), bytes = run_bytes(type);
    for (int half = 0; half < 2; half++, x += ATOM, out += group_of(type) / 2 * bytes)
        for (int done = 0; done < bytes; done += sizeof(vf))
            transpose_strip(size, x + done / size * stride, stride, out + done, bytes);
}

typedef struct {
    const pm_atoms *matrix;
    int64_t row, rows, atom, atoms;
} atom_block;

void read_atoms(const atom_block *block, void *out, int64_t pitch);
void add_atoms(const atom_block *block, bool floats, void *sums, int64_t pitch); /* 32-bit sums */
void write_atoms(const atom_block *block, const void *x, int64_t pitch);
