/* Working memory that a thread keeps from call to call, so that hot paths allocate nothing. */
#include <pthread.h>
#include <stdlib.h>

#include "pumice.h"

static _Thread_local size_t capacity;
static pthread_key_t memory;

__attribute__((constructor)) static void set_up(void) { pthread_key_create(&memory, free); }

void *pm_scratch(size_t size) {
    void *block = pthread_getspecific(memory);
    if (block && size <= capacity) return block;
    free(block);
    capacity = (size / 4096 + 1) * 4096;
    block = aligned_alloc(4096, capacity);
    pthread_setspecific(memory, block);
    return block;
}
