/* An ioctl as a step of a program, and the Port function that reaches a real device node. */
#include <pthread.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <time.h>

#include "gate.h"

PM_EXPORT int pm_system_ioctl(void *descriptor, unsigned long request, void *argument) {
    int result = ioctl((int)(intptr_t)descriptor, request, argument);
    return result < 0 ? -errno : result;
}

PM_KERNEL(gated_ioctl, pm_gate *gate; const pm_port *port; int64_t request; void *argument;) {
    if (!pm_gate_enter(a->gate)) return -ESHUTDOWN;
    int result = pm_ioctl(a->port, a->request, a->argument);
    pm_gate_leave(a->gate);
    return result < 0 ? result : 0;
}

/* Old vendor kernels abort a job when a signal interrupts its wait, so EINTR is a failure here. */
PM_KERNEL(rknpu_job, pm_gate *gate; const pm_port *port; int64_t request; void *argument;
          int64_t block_signals;) {
    if (!pm_gate_enter(a->gate)) return -ESHUTDOWN;
    sigset_t all, before;
    if (a->block_signals) {
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    int result = a->port->ioctl(a->port->context, (unsigned long)a->request, a->argument);
    if (a->block_signals) pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result < 0) a->gate->failed = true;
    pm_gate_leave(a->gate);
    return result < 0 ? result : 0;
}

/* Turns new steps away, and waits for those inside. */
PM_KERNEL(shut_gate, pm_gate *gate;) {
    atomic_store(&a->gate->shut, 1);
    while (atomic_load(&a->gate->inside)) nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    return 0;
}
