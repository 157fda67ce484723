/* The block moves of moves.h. Each finishes a cache line before it starts another, since strides
 * that are powers of two let the cache hold only a few of them. */
#include "kernels/moves.h"

INLINE void copy_elements(int size, strided x, int64_t rows, int64_t width, char *out,
                          int64_t pitch) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < width; column++)
            memcpy(out + row * pitch + column * size, offset_by(x, row, column).base, size);
}

INLINE void copy_sized(int size, strided x, int64_t rows, int64_t width, char *out, int64_t pitch) {
    const int down = ATOM / size, across = sizeof(vf) / size;
    const int64_t tall = x.row_stride == size ? rows - rows % down : 0,
                  wide = width - width % across;
    for (int64_t column = 0; tall && column < wide; column += across) {
        for (int i = 0; i < across; i++)
            prefetch(offset_by(x, 0, column + 32 + i).base, tall * size);
        for (int64_t row = 0; row < tall; row += down)
            transpose_strip(size, offset_by(x, row, column).base, x.column_stride,
                            out + row * pitch + column * size, pitch);
    }
    copy_elements(size, offset_by(x, 0, wide), tall, width - wide, out + wide * size, pitch);
    copy_elements(size, offset_by(x, tall, 0), rows - tall, width, out + tall * pitch, pitch);
}

void copy_block(strided x, int64_t rows, int64_t width, char *out, int64_t pitch) {
    const int size = item_size(x.type);
    if (has_dense_rows(x))
        for (int64_t row = 0; row < rows; row++)
            memcpy(out + row * pitch, offset_by(x, row, 0).base, width * size);
    else if (size == 1)
        copy_sized(1, x, rows, width, out, pitch);
    else if (size == 2)
        copy_sized(2, x, rows, width, out, pitch);
    else if (size == 4)
        copy_sized(4, x, rows, width, out, pitch);
    else
        copy_elements(8, x, rows, width, out, pitch);
}

typedef enum { READ, WRITE, ADD_FLOATS, ADD_INTEGERS } move;
typedef float atom_floats __attribute__((vector_size(ATOM), aligned(1), may_alias));
typedef uint32_t atom_integers __attribute__((vector_size(ATOM), aligned(1), may_alias));

enum { LINE_ATOMS = CACHE_LINE / ATOM };

INLINE void move_atom(move how, char *atom, char *dense) {
    if (how == READ) memcpy(dense, atom, ATOM);
    if (how == WRITE) memcpy(atom, dense, ATOM);
    if (how == ADD_FLOATS) *(atom_floats *)dense += *(atom_floats *)atom;
    if (how == ADD_INTEGERS) *(atom_integers *)dense += *(atom_integers *)atom;
}

/* Rows whose atoms are adjacent. */
INLINE void move_run(move how, char *atom, int64_t surface, int64_t rows, int64_t atoms,
                     char *dense, int64_t pitch) {
    for (; atoms >= LINE_ATOMS;
         atoms -= LINE_ATOMS, atom += LINE_ATOMS * surface, dense += CACHE_LINE) {
        /* No hardware prefetcher follows a cube from one surface to the next. */
        for (int64_t row = 0; surface > CACHE_LINE && row < rows; row += LINE_ATOMS)
            unrolled_for (int i = 0; i < LINE_ATOMS; i++)
                __builtin_prefetch(atom + row * ATOM + (2 * LINE_ATOMS + i) * surface);
        for (int64_t row = 0; row < rows; row++)
            unrolled_for (int i = 0; i < LINE_ATOMS; i++)
                move_atom(how, atom + row * ATOM + i * surface, dense + row * pitch + i * ATOM);
    }
    for (; atoms > 0; atoms--, atom += surface, dense += ATOM)
        for (int64_t row = 0; row < rows; row++)
            move_atom(how, atom + row * ATOM, dense + row * pitch);
}

INLINE void move_atoms(move how, const atom_block *block, char *dense, int64_t pitch) {
    const pm_atoms m = *block->matrix;
    const int64_t atoms = block->atoms;
    char *line = m.base + block->row / m.period * m.line + block->atom * m.surface;
    int64_t skipped = block->row % m.period;
    for (int64_t left = block->rows; left > 0; line += m.line, skipped = 0) {
        const int64_t rows = least(left, m.period - skipped);
        if (rows == 1)
            move_run(how, line + skipped * ATOM, m.surface, 1, atoms, dense, pitch);
        else
            move_run(how, line + skipped * ATOM, m.surface, rows, atoms, dense, pitch);
        dense += rows * pitch;
        left -= rows;
    }
}

void read_atoms(const atom_block *block, void *out, int64_t pitch) {
    move_atoms(READ, block, out, pitch);
}

void add_atoms(const atom_block *block, bool floats, void *sums, int64_t pitch) {
    if (floats)
        move_atoms(ADD_FLOATS, block, sums, pitch);
    else
        move_atoms(ADD_INTEGERS, block, sums, pitch);
}

void write_atoms(const atom_block *block, const void *x, int64_t pitch) {
    move_atoms(WRITE, block, (char *)x, pitch);
}
