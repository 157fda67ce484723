/* Sums of rows, their k largest values, and LayerNorm. */
#include "kernels/elements.h"

static int sum_rows(const void *context, int64_t first, int64_t end);
static int top_rows(const void *context, int64_t first, int64_t end);
static int layer_norm_rows(const void *context, int64_t first, int64_t end);

/* An fp32 result is summed in double, and divided by `divisor`. An integer result wraps round. */
PM_KERNEL(row_sum, const void *x; int64_t type; int64_t divisor; void *out; int64_t out_type;
          int64_t rows; int64_t width;) {
    if (!is_element(a->type) || !is_element(a->out_type)) return -EINVAL;
    if (is_whole(a->out_type) && (!is_whole(a->type) || a->divisor != 1)) return -EINVAL;
    return share(a->rows, 1, 8 * a->width + 8, sum_rows, a);
}

static int sum_rows(const void *context, int64_t first, int64_t end) {
    const row_sum_args a = *(const row_sum_args *)context;
    for (int64_t row = first; row < end; row++) {
        const void *x = row_at(a.x, row, a.width * item_size(a.type));
        if (a.type == PM_FLOAT32) {
            ((float *)a.out)[row] = WIDE_SUM(a.width, ((const float *)x)[i]) / a.divisor;
        } else if (a.out_type == PM_FLOAT32) {
            ((float *)a.out)[row] = WIDE_SUM(a.width, whole_at(x, a.type, i)) / a.divisor;
        } else {
            uint64_t sum = 0;
            for (int64_t i = 0; i < a.width; i++) sum += whole_at(x, a.type, i);
            put_whole(a.out, a.out_type, row, sum);
        }
    }
    return 0;
}

/* The k largest of each row, from the largest down. NaN is the largest, and of equal values the
 * first comes first. The type is fp32, or an integer that fits an int32. */
PM_KERNEL(top_k, const void *x; int64_t x_stride; int64_t type; int64_t k; void *values;
          int32_t *indices; int64_t rows; int64_t width;) {
    if (!is_element(a->type) || a->type == PM_UINT32 || a->type == PM_INT64) return -EINVAL;
    if (a->k < 0 || a->k > a->width || a->width > INT32_MAX) return -EINVAL;
    return a->k ? share(a->rows, 1, 16 * a->width, top_rows, a) : 0;
}

/* One number that orders elements: the value's rank lies above the index, which counts down. */
INLINE int64_t key_of(const void *x, int64_t type, int64_t i) {
    int32_t rank;
    if (type == PM_FLOAT32) {
        memcpy(&rank, (const float *)x + i, sizeof rank);
        const int32_t size = rank & INT32_MAX;
        rank = size > 0x7f800000 ? INT32_MAX : rank < 0 ? -size : size;
    } else {
        rank = whole_at(x, type, i);
    }
    return rank * ((int64_t)1 << 32) + (INT32_MAX - i);
}

/* Puts a key into the hole at `at` of a heap whose top is its least. */
static void sift(int64_t *heap, int64_t count, int64_t at, int64_t key) {
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (key < heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

static int top_rows(const void *context, int64_t first, int64_t end) {
    const top_k_args a = *(const top_k_args *)context;
    const int size = item_size(a.type);
    int64_t *heap = pm_scratch(a.k * sizeof *heap);
    if (!heap) return -ENOMEM;
    for (int64_t row = first; row < end; row++) {
        const char *x = row_at(a.x, row, a.x_stride);
        for (int64_t i = a.k - 1; i >= 0; i--) sift(heap, a.k, i, key_of(x, a.type, i));
        for (int64_t i = a.k; i < a.width; i++) {
            const int64_t key = key_of(x, a.type, i);
            if (key > heap[0]) sift(heap, a.k, 0, key);
        }
        for (int64_t last = a.k - 1; last >= 0; last--) {
            const int64_t index = INT32_MAX - (heap[0] & INT32_MAX), place = row * a.k + last;
            memcpy(row_at(a.values, place, size), x + index * size, size);
            a.indices[place] = index;
            sift(heap, last, 0, heap[last]);
        }
    }
    return 0;
}

/* Computes in double, where no float's square overflows or vanishes. */
PM_KERNEL(layer_norm, const float *x; int64_t x_stride; const float *weight; const float *bias;
          double eps; float *out; int64_t rows; int64_t width;) {
    return share(a->rows, 1, 16 * a->width, layer_norm_rows, a);
}

static int layer_norm_rows(const void *context, int64_t first, int64_t end) {
    const layer_norm_args a = *(const layer_norm_args *)context;
    for (int64_t row = first; row < end; row++) {
        const float *x = row_at(a.x, row, a.x_stride);
        float *out = a.out + row * a.width;
        const double mean = WIDE_SUM(a.width, x[i]) / a.width;
        const double variance = WIDE_SUM(a.width, (x[i] - mean) * (x[i] - mean)) / a.width;
        const double factor = 1 / sqrt(variance + a.eps);
        for (int64_t i = 0; i < a.width; i++)
            out[i] = (x[i] - mean) * factor * a.weight[i] + a.bias[i];
    }
    return 0;
}
