/* Plain byte moves as steps of a program. */
#include <string.h>

#include "pumice.h"

PM_KERNEL(fill_bytes, void *out; int64_t value; int64_t size;) {
    memset(a->out, (int)a->value, (size_t)a->size);
    return 0;
}

/* Tells steps that several programs share where this program's rows lie. */
PM_KERNEL(point_at_rows, const void *x; int64_t stride; int64_t *out;) {
    a->out[0] = (int64_t)a->x;
    a->out[1] = a->stride;
    return 0;
}

PM_KERNEL(copy_bytes, const void *x; void *out; int64_t size;) {
    memcpy(a->out, a->x, (size_t)a->size);
    return 0;
}
