/* Cuts a range into portions that are worth handing to another thread. */
#include <stdatomic.h>

#include "kernels/common.h"

/* A portion takes a few microseconds at least. Several for each thread even out their speeds. */
enum { LEAST_COST = 48 << 10, PORTIONS_PER_THREAD = 8 };

typedef struct {
    range_work work;
    const void *context;
    int64_t count, step, steps, portions;
    atomic_int result;
} shared_range;

static void run_portion(void *context, int64_t index) {
    shared_range *s = context;
    const int64_t first = s->steps * index / s->portions * s->step;
    const int64_t end = s->steps * (index + 1) / s->portions * s->step;
    const int result = s->work(s->context, first, least(end, s->count));
    if (result) s->result = result;
}

int share(int64_t count, int64_t step, int64_t cost, range_work work, const void *context) {
    if (count <= 0) return 0;
    const int64_t threads = pm_threads(), steps = divide_up(count, step);
    int64_t portions =
        least(least(steps, count * cost / LEAST_COST), threads * PORTIONS_PER_THREAD);
    if (threads == 1 || portions < 2) return work(context, 0, count);
    if (portions > threads && portions < steps) portions -= portions % threads;
    shared_range s = {work, context, count, step, steps, portions, 0};
    pm_parallel(portions, run_portion, &s);
    return s.result;
}
