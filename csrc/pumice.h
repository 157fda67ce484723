/* What every C file shares: element types, the kernel calling convention and the thread pool.
 *
 * A kernel is a function of one struct. PM_KERNEL declares the struct and registers the text of
 * its fields, from which Python builds the same struct, so a signature is written once.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define PM_EXPORT __attribute__((visibility("default")))

#define PM_JOIN_(a, b) a##_##b
#define PM_JOIN(a, b) PM_JOIN_(a, b)
#define PM_TEXT_(x) #x
#define PM_TEXT(x) PM_TEXT_(x)

#ifndef PM_ISA
#define PM_ISA any
#endif
/* Names a function that kernel files share, once for each instruction set. */
#define PM_NAME(name) PM_JOIN(name, PM_ISA)

/* Element types, numbered as the NPU's precision fields number them. */
enum { PM_INT8, PM_INT16, PM_FLOAT16, PM_BFLOAT16, PM_INT32, PM_FLOAT32, PM_INT4, PM_TF32 };
/* Types that only the CPU's kernels take. */
enum { PM_BOOL = PM_TF32 + 1, PM_UINT8, PM_UINT16, PM_UINT32, PM_INT64 };

/* Returns 0, a negated errno, or a positive code of the kernel's own. */
typedef int (*pm_function)(const void *arguments);

typedef struct {
    const char *name, *instruction_set, *fields;
    pm_function function;
} pm_kernel;

/* Each field stands alone and is a pointer, an int64_t or a double. The body sees them as `a`. */
#define PM_KERNEL(name, fields)                                                                    \
    typedef struct {                                                                               \
        fields                                                                                     \
    } name##_args;                                                                                 \
    static int name##_body(const name##_args *a);                                                  \
    static int name##_entry(const void *a) { return name##_body(a); }                              \
    static const pm_kernel name##_kernel = {#name, PM_TEXT(PM_ISA), #fields, name##_entry};        \
    __attribute__((used, section("pm_kernels"))) static const pm_kernel *const name##_listed =     \
        &name##_kernel;                                                                            \
    static int name##_body(const name##_args *a)

/* Where a matrix's 16-byte atoms lie. These three strides describe rows, cubes and panels alike. */
typedef struct {
    char *base;
    int64_t period;  /* rows whose atoms are adjacent */
    int64_t line;    /* bytes from one such run of rows to the next */
    int64_t surface; /* bytes from one atom of a row to its next */
} pm_atoms;

static inline char *pm_atom(const pm_atoms *m, int64_t row, int64_t atom) {
    return m->base + row / m->period * m->line + row % m->period * 16 + atom * m->surface;
}

/* Columns [first, first + count) of a matrix. */
typedef struct {
    pm_atoms atoms;
    int64_t first, count;
} pm_piece;

/* Which bodies an `Each` step runs. Without `numbers` it runs body 0, `count` times. The executor
 * reads `count` again after every body, and keeps its place in `at`, where the bodies may read it. */
typedef struct {
    const int64_t *numbers;
    int64_t count, at;
} pm_list;

/* How this CPU encodes VNNI's dot product, if it has it. Tests set it, to run the other builds. */
enum { PM_NO_VNNI, PM_AVX_VNNI, PM_AVX512_VNNI };
PM_EXPORT extern int64_t pm_vnni;

/* Calls work(context, i) for each i below count, over the pool's threads. Any thread may call it;
 * while the pool is busy the caller does all of the work itself. */
void pm_parallel(int64_t count, void (*work)(void *context, int64_t index), void *context);
PM_EXPORT int64_t pm_threads(void);
PM_EXPORT void pm_set_threads(int64_t count);
/* Confines the calling thread to the fastest kind of core that the process may use. */
PM_EXPORT void pm_use_big_cores(void);

/* The calling thread's one block of working memory, or NULL. It lasts until that thread asks again,
 * which pm_gemm_run does: a sink must not. */
void *pm_scratch(size_t size);

/* One open file of a kernel driver, real or emulated. `ioctl` returns -errno on failure. */
typedef struct {
    int (*ioctl)(void *context, unsigned long request, void *argument);
    void *context;
} pm_port;
