/* The emulated kernel's ioctl entry: it repeats what Python has already decided once.
 *
 * Python leaves a memo for each sync and submit that it has served. A request with the same key,
 * whose descriptors and commands still hold the same bytes, runs from the memo. Any other goes to
 * Python. emulator/fast_path.py mirrors the structs and owns their memory.
 */
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "pumice.h"

enum { CORES = 3, BUCKETS = 1 << 13, KEY_LIMIT = 1 << 18, FIRST_VALID_ADDRESS = 4096 };

typedef struct {
    uint32_t flags, reserved;
    uint64_t object, offset, size;
} rknpu_sync;

typedef struct {
    uint32_t flags, timeout, task_start, task_number, task_counter, priority;
    uint64_t task_object;
    uint32_t domain, reserved;
    uint64_t task_base;
    int64_t elapsed;
    uint32_t core_mask, fence, ranges[10];
} rknpu_submit;

typedef struct {
    uint64_t tasks, inputs, outputs;
    uint32_t task_count, task_size, input_count, output_count;
} rocket_job;

typedef struct {
    uint64_t jobs;
    uint32_t job_count, job_size;
    uint64_t reserved;
} rocket_submit;

#define RKNPU_SUBMIT _IOWR('d', 0x41, rknpu_submit)
#define RKNPU_MEM_SYNC _IOWR('d', 0x45, rknpu_sync)
#define ROCKET_SUBMIT _IOW('d', 0x41, rocket_submit)
#define ROCKET_PREP_BO _IOW('d', 0x42, uint64_t[2])
#define ROCKET_FINI_BO _IOW('d', 0x43, uint64_t)

typedef struct {
    const void *live, *seen;
    int64_t size;
} watch;

typedef struct {
    pm_function function;
    const void *arguments;
} step;

typedef struct memo {
    struct memo *next;
    const char *key;
    int64_t key_size, used, domain, result;
    uint64_t buffer_size; /* of a sync; a submit has the rest */
    const watch *watches;
    const step *steps;
    int64_t watch_count, step_count, core, tasks, macs, nanoseconds, elapsed, status;
    uint32_t *status_address;
} memo;

typedef struct {
    int64_t bypass, domain, submits, tasks, macs, bytes_synced, nanoseconds[CORES];
    /* Python sees no further. */
    pthread_mutex_t lock;
    memo *buckets[BUCKETS];
    size_t key_size;
    char key[KEY_LIMIT];
} table;

typedef struct {
    table *table;
    int64_t number;
} file;

typedef struct {
    int64_t file;
    uint64_t request;
    void *argument;
    int64_t result;
} message;

static void (*plain_handler)(message *), (*main_handler)(void);
static pthread_t main_thread;
static message *main_message;

PM_EXPORT message *pm_fast_main_message(void) { return main_message; }

PM_EXPORT void pm_fast_set_handlers(void (*plain)(message *), void (*on_main)(void),
                                    unsigned long thread) {
    plain_handler = plain;
    main_handler = on_main;
    main_thread = (pthread_t)thread;
}

PM_EXPORT table *pm_fast_new(void) {
    table *t = calloc(1, sizeof *t);
    if (t) pthread_mutex_init(&t->lock, NULL);
    return t;
}

PM_EXPORT void pm_fast_free(table *t) { free(t); }

static bool append(table *t, const void *bytes, size_t size) {
    if (size == 0) return true;
    if ((uintptr_t)bytes < FIRST_VALID_ADDRESS || size > KEY_LIMIT - t->key_size) return false;
    memcpy(t->key + t->key_size, bytes, size);
    t->key_size += size;
    return true;
}

static bool append_rocket_jobs(table *t, const rocket_submit *submit) {
    if (submit->reserved || submit->job_size < sizeof(rocket_job)) return false;
    if (submit->jobs < FIRST_VALID_ADDRESS) return false;
    for (size_t i = 0; i < submit->job_count; i++) {
        const char *bytes = (const char *)submit->jobs + i * submit->job_size;
        const size_t pointers = offsetof(rocket_job, task_count);
        rocket_job job;
        memcpy(&job, bytes, sizeof job);
        if (!append(t, bytes + pointers, submit->job_size - pointers) ||
            !append(t, (void *)job.tasks, (size_t)job.task_count * job.task_size) ||
            !append(t, (void *)job.inputs, job.input_count * sizeof(uint32_t)) ||
            !append(t, (void *)job.outputs, job.output_count * sizeof(uint32_t)))
            return false;
    }
    return append(t, &submit->job_size, sizeof submit->job_size);
}

/* Gathers all that the kernel would read of a request, bar a sync's range and a wait's deadline. */
static bool make_key(const file *f, unsigned long request, const void *argument) {
    table *t = f->table;
    t->key_size = 0;
    if ((uintptr_t)argument < FIRST_VALID_ADDRESS) return false;
    append(t, &f->number, sizeof f->number);
    append(t, &request, sizeof request);
    switch (request) {
    case RKNPU_MEM_SYNC:
        return append(t, argument, offsetof(rknpu_sync, offset));
    case RKNPU_SUBMIT: {
        rknpu_submit inputs = *(const rknpu_submit *)argument;
        inputs.elapsed = inputs.task_counter = 0;
        return append(t, &inputs, sizeof inputs);
    }
    case ROCKET_PREP_BO:
    case ROCKET_FINI_BO:
        return append(t, argument, 2 * sizeof(uint32_t));
    case ROCKET_SUBMIT:
        return append_rocket_jobs(t, argument);
    }
    return false;
}

/* The link that points at the memo with this key, or else at the end of its bucket. */
static memo **find(table *t, const char *key, size_t size) {
    uint64_t hash = 0;
    for (size_t i = 0; i + sizeof(uint32_t) <= size; i += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, key + i, sizeof word);
        hash = (hash + word) * 0x9e3779b97f4a7c15;
    }
    memo **link = &t->buckets[(hash >> 40) % BUCKETS];
    while (*link && ((size_t)(*link)->key_size != size || memcmp((*link)->key, key, size)))
        link = &(*link)->next;
    return link;
}

/* Copies as much of a request's key as fits, and returns its size: 0 if it can have no memo. */
PM_EXPORT size_t pm_fast_key(const file *f, unsigned long request, const void *argument, char *key,
                             size_t room) {
    table *t = f->table;
    pthread_mutex_lock(&t->lock);
    size_t size = make_key(f, request, argument) ? t->key_size : 0;
    memcpy(key, t->key, size < room ? size : room);
    pthread_mutex_unlock(&t->lock);
    return size;
}

/* Drops the memo with m's key, if there is one, and with `keep` puts m in its place. */
PM_EXPORT void pm_fast_update(table *t, memo *m, int keep) {
    pthread_mutex_lock(&t->lock);
    memo **link = find(t, m->key, (size_t)m->key_size);
    if (*link) *link = (*link)->next;
    if (keep) {
        m->next = *link;
        *link = m;
    }
    pthread_mutex_unlock(&t->lock);
}

static bool replay_submit(table *t, const memo *m, rknpu_submit *reply) {
    for (const watch *w = m->watches; w < m->watches + m->watch_count; w++)
        if (memcmp(w->live, w->seen, (size_t)w->size)) return false;
    /* Should a step fail, Python runs the job and says why. */
    for (const step *s = m->steps; s < m->steps + m->step_count; s++)
        if (s->function(s->arguments)) return false;
    t->submits++;
    t->tasks += m->tasks;
    t->macs += m->macs;
    t->nanoseconds[m->core] += m->nanoseconds;
    if (reply) {
        reply->task_counter = reply->task_number;
        reply->elapsed = m->elapsed;
        *m->status_address = (uint32_t)m->status;
    }
    return true;
}

static bool replay(const file *f, unsigned long request, void *argument, int *result) {
    table *t = f->table;
    memo *m = make_key(f, request, argument) ? *find(t, t->key, t->key_size) : NULL;
    if (!m || m->domain != t->domain) return false; /* only Python switches IOMMU domains */
    m->used = 1;
    *result = (int)m->result;
    if (request == RKNPU_SUBMIT) return replay_submit(t, m, argument);
    if (request == ROCKET_SUBMIT) return replay_submit(t, m, NULL);
    uint64_t size = m->buffer_size;
    if (request == RKNPU_MEM_SYNC) {
        const rknpu_sync *sync = argument;
        if (!sync->size || sync->offset > size || sync->size > size - sync->offset) return false;
        size = sync->size;
    }
    t->bytes_synced += (int64_t)size;
    return true;
}

static int ask_python(const file *f, unsigned long request, void *argument) {
    message m = {f->number, request, argument, -EIO};
    /* The main handler can't be entered twice, which a finalizer inside it would do. */
    if (pthread_equal(pthread_self(), main_thread) && !main_message) {
        main_message = &m;
        main_handler();
        main_message = NULL;
    } else {
        plain_handler(&m);
    }
    return (int)m.result;
}

PM_EXPORT int pm_fast_ioctl(void *context, unsigned long request, void *argument) {
    const file *f = context;
    if (!__atomic_load_n(&f->table->bypass, __ATOMIC_RELAXED)) {
        int result;
        pthread_mutex_lock(&f->table->lock);
        bool served = replay(f, request, argument, &result);
        pthread_mutex_unlock(&f->table->lock);
        if (served) return result;
    }
    return ask_python(f, request, argument);
}
