/* A 64-bit digest of memory, at the speed of reading it, which tells whether a weight has changed.
 *
 * Each word is mixed with its position and the terms are summed, so the digest doesn't depend on
 * how threads share the words. It guards against accidents, not against an adversary.
 */
#include <stdatomic.h>
#include <string.h>

#include "kernels/common.h"

static const uint64_t GOLDEN_RATIO = UINT64_C(0x9E3779B97F4A7C15);

typedef struct {
    const char *bytes;
    _Atomic uint64_t *sum;
} digest;

static inline uint64_t mix(uint64_t word, uint64_t key) {
    const uint64_t keyed = word ^ key;
    return (uint64_t)(uint32_t)keyed * (uint32_t)(keyed >> 32) + word;
}

/* Keys rise evenly, so after one round the changes to regular values, such as signs, can cancel. */
static inline uint64_t term(uint64_t word, uint64_t key) { return mix(mix(word, key), key); }

static int add_words(const void *context, int64_t first, int64_t end) {
    const digest *d = context;
    uint64_t sum = 0, key = (uint64_t)(first + 1) * GOLDEN_RATIO;
    for (int64_t i = first; i < end; i++, key += GOLDEN_RATIO) {
        uint64_t word;
        memcpy(&word, d->bytes + 8 * i, 8);
        sum += term(word, key);
    }
    *d->sum += sum;
    return 0;
}

PM_KERNEL(fingerprint, const char *x; int64_t size; uint64_t *out;) {
    const int64_t words = a->size / 8;
    uint64_t rest = 0;
    if (a->size % 8) memcpy(&rest, a->x + 8 * words, (size_t)(a->size % 8));
    _Atomic uint64_t sum = term(rest, (uint64_t)(words + 1) * GOLDEN_RATIO);
    const digest d = {a->x, &sum};
    share(words, 64, 2, add_words, &d);
    *a->out = sum;
    return 0;
}
