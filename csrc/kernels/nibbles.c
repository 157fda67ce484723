/* Sums packed int4 weights, two to a byte, for the certificate of their slices. */
#include "kernels/common.h"

/* A tile has 16 bytes for each of 64 columns. */
enum { GROUP = 64, TILE_VECTORS = GROUP * ATOM / sizeof(vf) };

static int total_groups(const void *context, int64_t first, int64_t end);

/* For each slice of `slice` rows and each column, the sum of the positive weights and the sum of
 * all of them. Both results are [slices][columns]. */
PM_KERNEL(int4_totals, const char *weights; int64_t depth; int64_t columns; int64_t slice;
          int16_t *positive; int16_t *total;) {
    if (a->depth % 32 || a->columns % GROUP || a->slice % 32) return -EINVAL;
    if (a->slice <= 0 || a->slice > 4096) return -EINVAL; /* or a sum might not fit */
    return share(a->columns, GROUP, a->depth, total_groups, a);
}

/* Each half of a lane gets the sum of its four nibbles. */
INLINE vu sum_nibbles(vu x) {
    const vu bytes = (x & 0x0f0f0f0f) + (x >> 4 & 0x0f0f0f0f);
    return (bytes + (bytes >> 8)) & 0x00ff00ff;
}

static int total_groups(const void *context, int64_t column, int64_t end) {
    const int4_totals_args *a = context;
    for (; column < end; column += GROUP) {
        const char *weights = row_at(a->weights, column, a->depth / 2);
        for (int64_t k = 0; k < a->depth; k += a->slice) {
            const int64_t depth = least(a->slice, a->depth - k);
            union {
                vu vectors[TILE_VECTORS];
                uint16_t halves[GROUP][8];
            } positive = {0}, raised = {0};
            for (int64_t run = 0; run < depth / 32; run++) {
                for (int i = 0; i < TILE_VECTORS; i++, weights += sizeof(vf)) {
                    const vu x = (vu)vload(weights), no_sign = ~x & 0x88888888;
                    positive.vectors[i] += sum_nibbles(x & (no_sign - (no_sign >> 3)));
                    raised.vectors[i] += sum_nibbles(x ^ 0x88888888); /* each weight plus 8 */
                }
            }
            for (int i = 0; i < GROUP; i++) {
                int32_t above = 0, all = -8 * depth;
                for (int j = 0; j < 8; j++)
                    above += positive.halves[i][j], all += raised.halves[i][j];
                a->positive[k / a->slice * a->columns + column + i] = above;
                a->total[k / a->slice * a->columns + column + i] = all;
            }
        }
    }
    return 0;
}
