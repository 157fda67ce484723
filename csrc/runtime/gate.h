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

typedef struct {
    _Atomic int64_t inside, shut;
} pm_gate;

static inline void pm_gate_leave(pm_gate *gate) { atomic_fetch_sub(&gate->inside, 1); }

/* A step that is turned away returns -ESHUTDOWN. */
static inline bool pm_gate_enter(pm_gate *gate) {
    atomic_fetch_add(&gate->inside, 1);
    if (!atomic_load(&gate->shut)) return true;
    pm_gate_leave(gate);
    return false;
}

static inline int pm_ioctl(const pm_port *port, int64_t request, void *argument) {
    return port->ioctl(port->context, (unsigned long)request, argument);
}
