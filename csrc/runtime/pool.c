/* The thread pool: one job at a time, whose indices go to whichever thread asks next.
 *
 * A thread claims an index by counting `unclaimed` down, and only then reads the job. The job
 * cannot end while a claim is open, so the caller waits for claims alone, never for a worker to
 * wake up.
 */
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "pumice.h"

enum { MOST_THREADS = 256, SPIN_NANOSECONDS = 100000, POLLS_PER_YIELD = 64 };

/* A counter that threads wait on. Raising it costs a system call only if one of them sleeps. */
typedef struct {
    _Alignas(64) atomic_uint count;
    atomic_uint sleepers;
} event;

static struct {
    void (*work)(void *context, int64_t index);
    void *context;
    int64_t count;
    _Atomic int64_t unclaimed, unfinished;
    event posted, finished;
} job;

static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER;
static pthread_t workers[MOST_THREADS];
static int64_t worker_count;
static _Atomic int64_t thread_count;
static atomic_bool stopping;
static cpu_set_t allowed_cores, big_cores;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* YIELD takes no time on Cortex cores */
#endif
}

static void announce(event *e, int64_t waiters) {
    e->count++;
    if (e->sleepers) syscall(SYS_futex, &e->count, FUTEX_WAKE_PRIVATE, (int)waiters, NULL, NULL, 0);
}

/* Returns once the count differs from `seen`. Yielding gives the core to any thread that needs it.
 */
static void await(event *e, unsigned seen) {
    const int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int poll = 0; poll < POLLS_PER_YIELD; poll++) {
            if (e->count != seen) return;
            relax();
        }
        sched_yield();
    } while (nanoseconds() < deadline);
    e->sleepers++;
    while (e->count == seen) syscall(SYS_futex, &e->count, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    e->sleepers--;
}

static void take_part(void) {
    int64_t left = job.unclaimed;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&job.unclaimed, &left, left - 1)) continue;
        job.work(job.context, job.count - left);
        if (--job.unfinished == 0) announce(&job.finished, 1);
        left = job.unclaimed;
    }
}

static void *serve(void *unused) {
    const cpu_set_t *cores = thread_count <= CPU_COUNT(&big_cores) ? &big_cores : &allowed_cores;
    sched_setaffinity(0, sizeof *cores, cores);
    for (;;) {
        const unsigned seen = job.posted.count;
        if (stopping) return unused;
        take_part();
        await(&job.posted, seen);
    }
}

/* Workers inherit a full signal mask, so that Ctrl-C reaches a thread that Python runs on. */
static void start_workers(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (worker_count < thread_count - 1 &&
           pthread_create(&workers[worker_count], NULL, serve, NULL) == 0)
        pthread_setname_np(workers[worker_count++], "pumice-pool");
    thread_count = worker_count + 1;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void pm_parallel(int64_t count, void (*work)(void *context, int64_t index), void *context) {
    if (count < 2 || thread_count < 2 || pthread_mutex_trylock(&in_use) != 0) {
        for (int64_t index = 0; index < count; index++) work(context, index);
        return;
    }
    if (worker_count < thread_count - 1) start_workers();
    const unsigned seen = job.finished.count;
    job.work = work;
    job.context = context;
    job.count = count;
    job.unfinished = count;
    job.unclaimed = count;
    announce(&job.posted, count <= worker_count ? count - 1 : worker_count);
    take_part();
    await(&job.finished, seen);
    pthread_mutex_unlock(&in_use);
}

PM_EXPORT int64_t pm_threads(void) { return thread_count; }

/* A count below 1 restores the default: a thread for each big core. */
PM_EXPORT void pm_set_threads(int64_t count) {
    if (count < 1) count = CPU_COUNT(&big_cores) ? CPU_COUNT(&big_cores) : 1;
    pthread_mutex_lock(&in_use);
    stopping = true;
    announce(&job.posted, INT_MAX);
    while (worker_count > 0) pthread_join(workers[--worker_count], NULL);
    stopping = false;
    thread_count = count < MOST_THREADS ? count : MOST_THREADS;
    pthread_mutex_unlock(&in_use);
}

PM_EXPORT void pm_use_big_cores(void) { sched_setaffinity(0, sizeof big_cores, &big_cores); }

static long core_property(int core, const char *name) {
    char path[96];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/%s", core, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    long value;
    if (fscanf(file, "%ld", &value) != 1) value = 0;
    fclose(file);
    return value;
}

/* The RK3588's two big clusters differ by a few percent, and its little cores' clock is 75 to 80%
 * of theirs, so a big core is one within 15% of the fastest. */
static void find_big_cores(void) {
    static long speeds[CPU_SETSIZE];
    long fastest = 0;
    sched_getaffinity(0, sizeof allowed_cores, &allowed_cores);
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &allowed_cores)) continue;
        speeds[core] = core_property(core, "cpu_capacity");
        if (!speeds[core]) speeds[core] = core_property(core, "cpufreq/cpuinfo_max_freq");
        if (speeds[core] > fastest) fastest = speeds[core];
    }
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed_cores) && speeds[core] >= 0.85 * fastest)
            CPU_SET(core, &big_cores);
}

/* A child of fork has no workers, and no job even if its parent was in the middle of one. */
static void forget_workers(void) {
    pthread_mutex_init(&in_use, NULL);
    worker_count = 0;
    stopping = false;
    job.unclaimed = 0;
    job.posted.sleepers = job.finished.sleepers = 0;
}

__attribute__((constructor)) static void set_up(void) {
    find_big_cores();
    pm_set_threads(0);
    pthread_atfork(NULL, NULL, forget_workers);
}
