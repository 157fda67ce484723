/* What imported graphs need beside the vector kernels: the C library's functions, and arithmetic on
 * any integer type. It wraps round, as C's does. Steps are as in `combine`. */
#include "kernels/elements.h"

static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

/* In the order of `FUNCTIONS` in opset/scalars.py. */
static float (*const functions[])(float) = {
    fabsf, sqrtf, logf,  log1pf, expm1f, erff,  floorf, ceilf,  rintf,  sinf,     cosf,
    tanf,  asinf, acosf, atanf,  sinhf,  coshf, asinhf, acoshf, atanhf, softplus,
};

static int apply_range(const void *context, int64_t first, int64_t end);

PM_KERNEL(apply, const float *x; int64_t function; float *out; int64_t count;) {
    if ((uint64_t)a->function >= sizeof functions / sizeof *functions) return -EINVAL;
    return share(a->count, CACHE_LINE, 64, apply_range, a);
}

static int apply_range(const void *context, int64_t first, int64_t end) {
    const apply_args a = *(const apply_args *)context;
    for (int64_t i = first; i < end; i++) a.out[i] = functions[a.function](a.x[i]);
    return 0;
}

/* In the order of `OPERATIONS` in opset/scalars.py. Floats have the first five. */
enum { MAXIMUM, MINIMUM, POWER, FMOD, MODULO, ADD, SUBTRACT, MULTIPLY, DIVIDE, AND, OR, XOR };
enum { DIVIDED_BY_ZERO = 1 };

static int pairwise_rows(const void *context, int64_t first, int64_t end);

PM_KERNEL(pairwise, const void *x; int64_t x_stride; int64_t x_step; const void *y;
          int64_t y_stride; int64_t y_step; int64_t type; int64_t operation; void *out;
          int64_t rows; int64_t width;) {
    const int64_t last = a->type == PM_FLOAT32 ? MODULO : XOR;
    if (!is_element(a->type) || a->operation < 0 || a->operation > last) return -EINVAL;
    return share(a->rows, 1, 32 * a->width, pairwise_rows, a);
}

INLINE float of_floats(int64_t operation, float x, float y) {
    if (operation == MAXIMUM) return x > y || isnan(x) ? x : y;
    if (operation == MINIMUM) return x < y || isnan(x) ? x : y;
    if (operation == POWER) return powf(x, y);
    const float rest = fmodf(x, y);
    if (operation == FMOD) return rest;
    return rest == 0 ? copysignf(0, y) : (rest < 0) != (y < 0) ? rest + y : rest;
}

/* A negative exponent gives the whole part of the reciprocal. */
INLINE int64_t power(int64_t x, int64_t y) {
    if (y < 0 && x != 1 && x != -1) return 0;
    uint64_t result = 1, factor = x;
    for (uint64_t bits = y; bits; bits >>= 1, factor *= factor) result *= bits & 1 ? factor : 1;
    return result;
}

INLINE int64_t of_integers(int64_t operation, int64_t x, int64_t y) {
    switch (operation) {
    case MAXIMUM: return most(x, y);
    case MINIMUM: return least(x, y);
    case POWER: return power(x, y);
    case ADD: return (uint64_t)x + y;
    case SUBTRACT: return (uint64_t)x - y;
    case MULTIPLY: return (uint64_t)x * y;
    case AND: return x & y;
    case OR: return x | y;
    case XOR: return x ^ y;
    }
    /* The least integer over -1 would trap. */
    if (operation == DIVIDE) return y == -1 ? (int64_t)-(uint64_t)x : x / y;
    const int64_t rest = y == -1 ? 0 : x % y;
    return operation == MODULO && rest && (rest < 0) != (y < 0) ? rest + y : rest;
}

static int pairwise_rows(const void *context, int64_t first, int64_t end) {
    const pairwise_args a = *(const pairwise_args *)context;
    const bool divides = a.operation == DIVIDE || a.operation == FMOD || a.operation == MODULO;
    for (int64_t row = first; row < end; row++) {
        const void *x = row_at(a.x, row, a.x_stride), *y = row_at(a.y, row, a.y_stride);
        for (int64_t i = 0, at = row * a.width; i < a.width; i++, at++) {
            const int64_t left = a.x_step ? i : 0, right = a.y_step ? i : 0;
            if (a.type == PM_FLOAT32) {
                const float *p = x, *q = y;
                ((float *)a.out)[at] = of_floats(a.operation, p[left], q[right]);
                continue;
            }
            int64_t other = whole_at(y, a.type, right);
            /* Another process may be changing y, so the compiler must not read it twice. */
            __asm__("" : "+r"(other));
            if (divides && !other) return DIVIDED_BY_ZERO;
            put_whole(a.out, a.type, at, of_integers(a.operation, whole_at(x, a.type, left), other));
        }
    }
    return 0;
}

/* Each element of a row becomes the sum of those up to it. Floats are added in double. */
PM_KERNEL(running_sum, const void *x; int64_t type; void *out; int64_t rows; int64_t width;) {
    if (!is_element(a->type)) return -EINVAL;
    for (int64_t row = 0; row < a->rows; row++) {
        double real = 0;
        uint64_t whole = 0;
        for (int64_t at = row * a->width; at < (row + 1) * a->width; at++) {
            if (a->type == PM_FLOAT32)
                ((float *)a->out)[at] = real += ((const float *)a->x)[at];
            else
                put_whole(a->out, a->type, at, whole += whole_at(a->x, a->type, at));
        }
    }
    return 0;
}

/* fp32 to an integer type, towards zero. NaN, and whatever int64 can't hold, gives zero. */
PM_KERNEL(truncate_floats, const float *x; void *out; int64_t out_type; int64_t count;) {
    if (!is_whole(a->out_type)) return -EINVAL;
    for (int64_t i = 0; i < a->count; i++)
        put_whole(a->out, a->out_type, i, fabsf(a->x[i]) < 0x1p63f ? (int64_t)a->x[i] : 0);
    return 0;
}
