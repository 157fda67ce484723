/* One job on mainline rocket, from its submit to the proof that it ran.
 *
 * The kernel reports a job that it cancelled or never queued as a success. So the step marks an
 * atom that only the last task writes, and the job has run if the mark is gone. Each run has a new
 * 128-bit mark, which neither an old result nor a right one repeats.
 */
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>

#include "gate.h"

enum { MARK_SURVIVED = 1 };

typedef struct {
    uint32_t handle, reserved;
    int64_t deadline_ns;
} prep_bo;

typedef struct {
    uint32_t handle, reserved;
} fini_bo;

#define SUBMIT _IOW('d', 0x41, uint64_t[3])
#define PREP_BO _IOW('d', 0x42, prep_bo)
#define FINI_BO _IOW('d', 0x43, fini_bo)

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Waits for a buffer's writers, then invalidates it. A signal doesn't move the deadline. */
static int acquire(const pm_port *port, uint32_t handle, int64_t patience_ns) {
    prep_bo argument = {.handle = handle, .deadline_ns = now_ns() + patience_ns};
    int result = pm_ioctl(port, PREP_BO, &argument);
    return result < 0 ? result : 0;
}

/* Waits for a job that is adrift, if there is one. It works behind a shut gate too. */
PM_KERNEL(rocket_drain, const pm_port *port; int64_t handle; int64_t patience_ns;) {
    pm_hold_signals();
    int result = acquire(a->port, (uint32_t)a->handle, a->patience_ns);
    pm_release_signals();
    return result;
}

/* `handles` are the buffers to invalidate, and the first of them holds `atom`, if there is one. If
 * `stale`, the CPU may cache an old copy of its line, which the mark must not carry to memory. */
PM_KERNEL(rocket_job, pm_gate *gate; const pm_port *port; void *submit; const uint32_t *handles;
          int64_t count; char *atom; int64_t stale; int64_t seed; int64_t patience_ns;) {
    if (!pm_gate_enter(a->gate)) return -ESHUTDOWN;
    const uint64_t mark[2] = {(uint64_t)a->seed, (uint64_t)now_ns() * 0x9e3779b97f4a7c15u};
    int result = a->stale ? acquire(a->port, a->handles[0], a->patience_ns) : 0;
    if (result >= 0 && a->atom) {
        memcpy(a->atom, mark, sizeof mark);
        result = pm_ioctl(a->port, FINI_BO, &(fini_bo){.handle = a->handles[0]});
    }
    if (result >= 0) result = pm_ioctl(a->port, SUBMIT, a->submit);
    for (int64_t i = 0; i < a->count && result >= 0; i++) {
        result = acquire(a->port, a->handles[i], a->patience_ns);
        if (result) a->gate->adrift = true;
    }
    if (result >= 0) result = a->atom && !memcmp(a->atom, mark, sizeof mark) ? MARK_SURVIVED : 0;
    if (result) a->gate->failed = true;
    pm_gate_leave(a->gate);
    return result;
}
