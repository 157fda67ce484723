/* Keeps a driver's steps away from memory that is being freed.
 *
 * The vendor kernel trusts the object addresses that it is given, and neither kernel survives a
 * file that closes under a job. So each step passes through a gate, and closing waits at it.
 */
#pragma once

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "pumice.h"

/* The steps note their failures here, since Ctrl-C may keep Python from hearing of one. */
typedef struct {
    _Atomic int64_t inside, shut;
    _Atomic int64_t failed; /* a job has, and no known job has passed since */
    _Atomic int64_t adrift; /* a wait has, so its job may still be running */
} pm_gate;

/* Between these two, a signal that would end the process waits: see signals.c. */
void pm_hold_signals(void);
void pm_release_signals(void);

/* What the process does last when such a signal ends it: see objects.c. */
void pm_destroy_objects(void);

static inline void pm_gate_leave(pm_gate *gate) {
    atomic_fetch_sub(&gate->inside, 1);
    pm_release_signals();
}

/* A step that is turned away returns -ESHUTDOWN. */
static inline bool pm_gate_enter(pm_gate *gate) {
    pm_hold_signals();
    atomic_fetch_add(&gate->inside, 1);
    if (!atomic_load(&gate->shut)) return true;
    pm_gate_leave(gate);
    return false;
}

/* An interrupted request has done nothing, so it is made again. Only rknpu's submit differs. */
static inline int pm_ioctl(const pm_port *port, int64_t request, void *argument) {
    int result;
    do result = port->ioctl(port->context, (unsigned long)request, argument);
    while (result == -EINTR);
    return result;
}
