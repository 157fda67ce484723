/* An ioctl as a step of a program, and the Port function that reaches a real device node. */
#include <errno.h>
#include <sys/ioctl.h>

#include "pumice.h"

PM_EXPORT int pm_system_ioctl(void *descriptor, unsigned long request, void *argument) {
    int result = ioctl((int)(intptr_t)descriptor, request, argument);
    return result < 0 ? -errno : result;
}

PM_KERNEL(port_ioctl, const pm_port *port; int64_t request; void *argument;) {
    int result = a->port->ioctl(a->port->context, (unsigned long)a->request, a->argument);
    return result < 0 ? result : 0;
}
