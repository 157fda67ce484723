/* Makes a signal that would end the process wait for the jobs in flight.
 *
 * Death closes the device's files, and rocket's must not close under a job. Jobs are in flight on
 * several threads, so masks can't help, and Python's own handlers run only on its main thread. The
 * handler here stands in for the default action alone, which Python goes on reporting, and it ends
 * the process by that same action.
 */
#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "gate.h"

static const int ENDING[] = {SIGTERM, SIGHUP, SIGINT};

static _Atomic int holds, pending;
/* The emulated kernel runs Python, whose finalizers can make a step inside a step. */
static _Thread_local int depth;

/* rocket lets go of a job only some time after it has ended: see SETTLE_SECONDS in rocket.py. */
static void end_process(void) {
    struct timespec left = {.tv_nsec = 20000000};
    while (nanosleep(&left, &left) && errno == EINTR) continue;
    pm_destroy_objects();
    sigaction(pending, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    kill(getpid(), pending);
}

static void handle(int number);

static bool is_handled_by(int number, void (*handler)(int)) {
    struct sigaction present;
    return !sigaction(number, NULL, &present) && present.sa_handler == handler;
}

static void handle(int number) {
    /* Some handlers call the one that they replaced, unless that was the default action. */
    if (!is_handled_by(number, handle)) return;
    pending = number;
    if (!holds) end_process();
}

void pm_release_signals(void) {
    if (!--depth && !--holds && pending) end_process();
}

/* Once a signal is pending, a new step goes no further. */
void pm_hold_signals(void) {
    if (depth++) return;
    holds++;
    if (!pending) return;
    pm_release_signals();
    for (;;) nanosleep(&(struct timespec){.tv_sec = 1}, NULL);
}

/* Call it before each run: a program that restores a handler of its own drops this one. */
PM_EXPORT void pm_defer_signals(void) {
    for (size_t i = 0; i < sizeof ENDING / sizeof *ENDING; i++) {
        /* A container's first process outlives a default action. */
        if (!is_handled_by(ENDING[i], SIG_DFL) || getpid() == 1) continue;
        struct sigaction ours = {.sa_handler = handle, .sa_flags = SA_RESTART}, before;
        sigaction(ENDING[i], &ours, &before);
        if (before.sa_handler != SIG_DFL) sigaction(ENDING[i], &before, NULL);
    }
}

static void forget_parents_jobs(void) {
    holds = depth > 0;
    pending = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_parents_jobs);
}
