/* Kernels that compare, pick and cast elements of any type. Steps are as in `combine`. */
#include "kernels/elements.h"

enum { EQUAL, LESS, LESS_EQUAL };
enum { OUT_OF_BOUNDS = 1 };

static int cast_range(const void *context, int64_t first, int64_t end);
static int take_range(const void *context, int64_t first, int64_t end);
static int compare_rows(const void *context, int64_t first, int64_t end);
static int choose_rows(const void *context, int64_t first, int64_t end);

/* From an integer or bool to any of those or fp32, or from fp32 to bool. */
PM_KERNEL(cast_elements, const void *x; int64_t type; void *out; int64_t out_type; int64_t count;) {
    if (!is_element(a->type) || !is_element(a->out_type)) return -EINVAL;
    if (a->type == PM_FLOAT32 && a->out_type != PM_BOOL) return -EINVAL;
    return share(a->count, CACHE_LINE, 16, cast_range, a);
}

static int cast_range(const void *context, int64_t first, int64_t end) {
    const cast_elements_args a = *(const cast_elements_args *)context;
    if (a.type == PM_FLOAT32)
        for (int64_t i = first; i < end; i++) ((uint8_t *)a.out)[i] = ((const float *)a.x)[i] != 0;
    else
        for (int64_t i = first; i < end; i++)
            put_whole(a.out, a.out_type, i, whole_at(a.x, a.type, i));
    return 0;
}

/* x is [outer, length] and the result is [outer, count], of items that have `size` bytes. A
 * negative index counts from the end. */
PM_KERNEL(take, const char *x; int64_t outer; int64_t length; int64_t size; const void *indices;
          int64_t index_type; int64_t count; char *out;) {
    if (!is_whole(a->index_type)) return -EINVAL;
    if (!a->count) return 0;
    return share(a->outer * a->count, 1, 2 * a->size + 16, take_range, a);
}

static int take_range(const void *context, int64_t first, int64_t end) {
    const take_args a = *(const take_args *)context;
    int64_t row = first / a.count, column = first % a.count;
    for (int64_t item = first; item < end; item++) {
        int64_t index = whole_at(a.indices, a.index_type, column);
        /* Another process may be changing the indices, so the compiler must not read one twice. */
        __asm__("" : "+r"(index));
        if (index < -a.length || index >= a.length) return OUT_OF_BOUNDS;
        if (index < 0) index += a.length;
        memcpy(a.out + item * a.size, a.x + (row * a.length + index) * a.size, a.size);
        if (++column == a.count) column = 0, row++;
    }
    return 0;
}

/* Writes bools. As in NumPy, integers compare exactly, and an integer meets a float as a double. */
PM_KERNEL(compare, const void *x; int64_t x_type; int64_t x_stride; int64_t x_step; const void *y;
          int64_t y_type; int64_t y_stride; int64_t y_step; int64_t relation; uint8_t *out;
          int64_t rows; int64_t width;) {
    if (!is_element(a->x_type) || !is_element(a->y_type)) return -EINVAL;
    if (a->relation < EQUAL || a->relation > LESS_EQUAL) return -EINVAL;
    return share(a->rows, 1, 16 * a->width, compare_rows, a);
}

#define COMPARE_ROW(read, x_type, y_type)                                                          \
    for (int64_t i = 0; i < a.width; i++) {                                                        \
        const __auto_type left = read(x, x_type, a.x_step ? i : 0);                                \
        const __auto_type right = read(y, y_type, a.y_step ? i : 0);                               \
        out[i] = (if_less & (left < right)) | (if_equal & (left == right));                        \
    }

static int compare_rows(const void *context, int64_t first, int64_t end) {
    const compare_args a = *(const compare_args *)context;
    const bool if_less = a.relation != EQUAL, if_equal = a.relation != LESS;
    for (int64_t row = first; row < end; row++) {
        const void *x = row_at(a.x, row, a.x_stride), *y = row_at(a.y, row, a.y_stride);
        uint8_t *out = a.out + row * a.width;
        if (a.x_type == PM_FLOAT32 && a.y_type == PM_FLOAT32) {
            COMPARE_ROW(real_at, PM_FLOAT32, PM_FLOAT32)
        } else if (a.x_type == PM_FLOAT32 || a.y_type == PM_FLOAT32) {
            COMPARE_ROW(real_at, a.x_type, a.y_type)
        } else {
            COMPARE_ROW(whole_at, a.x_type, a.y_type)
        }
    }
    return 0;
}

/* x where the mask's byte is not zero, and y elsewhere. Their elements have `size` bytes. */
PM_KERNEL(choose, const uint8_t *mask; int64_t mask_stride; int64_t mask_step; const char *x;
          int64_t x_stride; int64_t x_step; const char *y; int64_t y_stride; int64_t y_step;
          int64_t size; char *out; int64_t rows; int64_t width;) {
    if (a->size != 1 && a->size != 2 && a->size != 4 && a->size != 8) return -EINVAL;
    return share(a->rows, 1, 4 * a->size * a->width, choose_rows, a);
}

INLINE void choose_row(int size, choose_args a, int64_t row) {
    const uint8_t *mask = row_at(a.mask, row, a.mask_stride);
    const char *x = row_at(a.x, row, a.x_stride), *y = row_at(a.y, row, a.y_stride);
    char *out = a.out + row * a.width * size;
    for (int64_t i = 0; i < a.width; i++) {
        uint64_t yes = 0, no = 0;
        memcpy(&yes, x + (a.x_step ? i * size : 0), size);
        memcpy(&no, y + (a.y_step ? i * size : 0), size);
        const uint64_t chosen = mask[a.mask_step ? i : 0] ? yes : no;
        memcpy(out + i * size, &chosen, size);
    }
}

static int choose_rows(const void *context, int64_t first, int64_t end) {
    const choose_args a = *(const choose_args *)context;
    for (int64_t row = first; row < end; row++) {
        unrolled_for (int power = 0; power < 4; power++)
            if (a.size == 1 << power) choose_row(1 << power, a, row);
    }
    return 0;
}
