/* A thread for what a card does by itself, whatever the program is doing: retries, flushes, and changes to
 * its ports. It starts on first need. */
#include "card.h"

#include <signal.h>
#include <time.h>

#define SECOND (1000 * MILLISECOND)

pthread_mutex_t card_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_set = PTHREAD_COND_INITIALIZER;

uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

/* Returns when the next thing is. */
static uint64_t do_what_is_due(void)
{
    uint64_t next = make_changes(), time = now();
    struct qp *qp;
    LIST_FOREACH(qp, &queue_pairs, link) {
        if (qp->retry_at <= time)
            retry(qp);
        if (qp->flush_at <= time)
            flush(qp);
    }
    /* A second pass, because one queue pair's turn can stop another. */
    LIST_FOREACH(qp, &queue_pairs, link)
        next = MIN(next, MIN(qp->retry_at, qp->flush_at));
    return next;
}

static void *run_clock(void *unused)
{
    LOCKED;
    for (;;) {
        uint64_t next = do_what_is_due();
        struct timespec until = { next / SECOND, next % SECOND };
        pthread_cond_clockwait(&alarm_set, &card_lock, CLOCK_MONOTONIC, &until);
    }
    return unused;
}

void wake_clock(void)
{
    static bool is_running;
    if (is_running) {
        pthread_cond_signal(&alarm_set);
        return;
    }
    /* The program's signals are not for this thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_clock, NULL);
    if (error)
        give_up("cannot start the clock's thread: %s", strerror(error));
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    is_running = true;
}
