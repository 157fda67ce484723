/* The rknpu objects that this process holds, so that a signal's handler can destroy them.
 *
 * oRKLLM/ork-driver reports that the kernel loses addresses until a reboot when a process dies with
 * objects in several IOMMU domains. Its cure is to destroy each object before a signal ends the
 * process. The mappings stay, so other threads can read their arrays to the last.
 */
#include <pthread.h>
#include <sys/ioctl.h>

#include "gate.h"

typedef struct {
    uint32_t handle, reserved;
    uint64_t obj_addr;
} mem_destroy;

#define MEM_DESTROY _IOWR('d', 0x44, mem_destroy)

/* Any more are left to the kernel. Only threads that hold the GIL add and remove objects. */
enum { MOST_OBJECTS = 1 << 16 };

static struct {
    _Atomic uint32_t handle; /* 0 in a free slot */
    int descriptor;
    uint64_t obj_addr;
} objects[MOST_OBJECTS];
static _Atomic int slots_used;

PM_EXPORT void pm_remember_object(int descriptor, uint32_t handle, uint64_t obj_addr) {
    int slot = 0;
    while (slot < slots_used && objects[slot].handle) slot++;
    if (slot == MOST_OBJECTS) return;
    objects[slot].descriptor = descriptor;
    objects[slot].obj_addr = obj_addr;
    objects[slot].handle = handle;
    if (slot == slots_used) slots_used++;
}

/* A handle of 0 stands for all of the file's objects. */
PM_EXPORT void pm_forget_object(int descriptor, uint32_t handle) {
    for (int slot = 0; slot < slots_used; slot++)
        if (objects[slot].descriptor == descriptor && (!handle || objects[slot].handle == handle))
            objects[slot].handle = 0;
}

/* The first objects lie in the default domain, so they go last. A failure ends the work, since
 * each refusal to switch domains takes 6 s. */
void pm_destroy_objects(void) {
    for (int slot = slots_used - 1; slot >= 0; slot--) {
        const int descriptor = objects[slot].descriptor;
        mem_destroy request = {.obj_addr = objects[slot].obj_addr};
        request.handle = atomic_exchange(&objects[slot].handle, 0);
        if (request.handle && ioctl(descriptor, MEM_DESTROY, &request)) return;
    }
}

static void forget_parents_objects(void) { slots_used = 0; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_parents_objects);
}
