/* Replays a program: a flat list of steps that Python planned.
 *
 * The calling thread runs the CPU steps. A job is posted to its core's worker, which sleeps in the
 * blocking submit while the caller goes on. Without workers, a job runs where it is posted.
 */
#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "pumice.h"

enum { CORES = 3, CALLER = CORES, QUEUE = 8, COUNTS = 5 };
enum { CALL, POST, WAIT, EACH };

/* A decoded token posts a job every few hundred microseconds, and a wake-up from sleep costs tens. */
static const int64_t SPIN_NANOSECONDS = 200000;

typedef struct program program;

typedef struct {
    const program *const *bodies;
    uint64_t count;
} body_table;

typedef struct {
    const body_table *table;
    pm_list *list;
} each;

typedef struct {
    int64_t kind, core;
    union {
        pm_function function;
        int64_t later; /* of a wait: how many of the core's last jobs may still be unfinished */
    };
    const void *operand; /* a kernel's struct, a job's program, or an `each` */
    int64_t counts[COUNTS];
} step;

typedef struct {
    int64_t *field, position, offset;
} patch;

struct program {
    const step *steps;
    int64_t step_count;
    const patch *patches;
    int64_t patch_count;
};

typedef struct {
    const void *operand;
    int64_t thread, start, end;
} event;

/* What Python reads. Each array has an entry for each core and then the caller's. */
typedef struct {
    int64_t counts[CORES + 1][COUNTS];
    int64_t results[CORES + 1];
    const void *failed[CORES + 1];
    event *events;
    int64_t event_capacity;
    _Atomic int64_t event_count;
} report;

/* A number that one thread raises and another waits for. */
typedef struct {
    _Atomic uint32_t value;
    _Atomic bool awaited;
} counter;

typedef struct executor executor;

typedef struct {
    executor *owner;
    pthread_t thread;
    const program *queue[QUEUE]; /* NULL tells the worker to leave */
    counter posted, finished;
} worker;

struct executor {
    report *report;
    const int64_t *arguments;
    _Atomic bool stopping;
    int64_t worker_count;
    worker workers[CORES];
};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void advance(counter *c) {
    c->value++;
    if (c->awaited) syscall(SYS_futex, &c->value, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static void await(counter *c, uint32_t target) {
    const int64_t deadline = now() + SPIN_NANOSECONDS;
    for (uint32_t seen; (int32_t)((seen = c->value) - target) < 0;) {
        if (now() < deadline) {
            sched_yield();
            continue;
        }
        c->awaited = true;
        syscall(SYS_futex, &c->value, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        c->awaited = false;
    }
}

static void run(executor *e, const program *p, int64_t thread);

static void fail(executor *e, const step *s, int64_t thread, int result) {
    e->report->results[thread] = result;
    e->report->failed[thread] = s->operand;
    e->stopping = true;
}

static void call(executor *e, const step *s, int64_t thread) {
    report *r = e->report;
    const int64_t start = r->events ? now() : 0;
    const int result = s->function(s->operand);
    if (r->events) {
        const int64_t index = r->event_count++;
        if (index < r->event_capacity) r->events[index] = (event){s->operand, thread, start, now()};
    }
    if (result) fail(e, s, thread, result);
}

static void run_each(executor *e, const step *s, int64_t thread) {
    const each *x = s->operand;
    pm_list *l = x->list;
    for (l->at = 0; l->at < l->count && !e->stopping; l->at++) {
        const uint64_t number = l->numbers ? l->numbers[l->at] : 0;
        if (number < x->table->count)
            run(e, x->table->bodies[number], thread);
        else
            fail(e, s, thread, -ENOENT);
    }
}

static void enqueue(worker *w, const program *job) {
    await(&w->finished, w->posted.value + 1 - QUEUE);
    w->queue[w->posted.value % QUEUE] = job;
    advance(&w->posted);
}

static void run(executor *e, const program *p, int64_t thread) {
    for (int64_t i = 0; i < p->patch_count; i++)
        *p->patches[i].field = e->arguments[p->patches[i].position] + p->patches[i].offset;

    for (int64_t i = 0; i < p->step_count && !e->stopping; i++) {
        const step *s = &p->steps[i];
        worker *w = &e->workers[s->core];
        for (int c = 0; c < COUNTS; c++) e->report->counts[thread][c] += s->counts[c];
        if (s->kind == CALL) {
            call(e, s, thread);
        } else if (s->kind == EACH) {
            run_each(e, s, thread);
        } else if (!e->worker_count) {
            if (s->kind == POST) run(e, s->operand, s->core);
        } else if (s->kind == POST) {
            enqueue(w, s->operand);
        } else {
            await(&w->finished, w->posted.value - s->later);
        }
    }
}

static void *work(void *argument) {
    worker *w = argument;
    pm_use_big_cores();
    for (uint32_t next = 0;; next++) {
        await(&w->posted, next + 1);
        const program *job = w->queue[next % QUEUE];
        if (!job) return NULL;
        run(w->owner, job, w - w->owner->workers);
        advance(&w->finished);
    }
}

PM_EXPORT void pm_executor_close(executor *e) {
    for (int64_t core = 0; core < e->worker_count; core++) {
        enqueue(&e->workers[core], NULL);
        pthread_join(e->workers[core].thread, NULL);
    }
    free(e);
}

PM_EXPORT executor *pm_executor_open(report *r, bool with_workers) {
    executor *e = calloc(1, sizeof *e);
    if (!e) return NULL;
    e->report = r;
    if (!with_workers) return e;

    /* Workers take no signals: older vendor drivers abort a job whose submitter gets one. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (worker *w = e->workers; e->worker_count < CORES; w++, e->worker_count++) {
        w->owner = e;
        if (pthread_create(&w->thread, NULL, work, w)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (e->worker_count == CORES) return e;
    pm_executor_close(e);
    return NULL;
}

/* Returns whether a step failed. Either way no job is running when it returns. */
PM_EXPORT bool pm_executor_run(executor *e, const program *p, const int64_t *arguments) {
    e->arguments = arguments;
    e->stopping = false;
    run(e, p, CALLER);
    for (worker *w = e->workers; w < e->workers + e->worker_count; w++)
        await(&w->finished, w->posted.value);
    return e->stopping;
}
