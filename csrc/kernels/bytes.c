/* Plain byte moves as steps of a program. */
#include <string.h>

#include "pumice.h"

PM_KERNEL(fill_bytes, void *out; int64_t value; int64_t size;) {
    memset(a->out, (int)a->value, (size_t)a->size);
    return 0;
}

PM_KERNEL(copy_bytes, const void *x; void *out; int64_t size;) {
    memcpy(a->out, a->x, (size_t)a->size);
    return 0;
}
