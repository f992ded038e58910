/* A thread that gives up its core must let the rank's other threads into MPI. The sched_yield here takes the
 * place of the C library's, and does not return until another thread has sent a message. */
#include <pthread.h>
#include <semaphore.h>
#include <sys/syscall.h>

#include "signals.h"

enum { PATIENCE_SECONDS = 10 };

static sem_t has_yielded, has_sent;
static _Thread_local bool is_watched;

int sched_yield(void)
{
    if (is_watched) {
        is_watched = false;
        sem_post(&has_yielded);
        struct timespec deadline = { .tv_sec = time(NULL) + PATIENCE_SECONDS };
        CHECK_THAT(sem_timedwait(&has_sent, &deadline) == 0, "no other thread could send during a yield");
    }
    return syscall(SYS_sched_yield);
}

static void *send_during_yield(void *unused)
{
    sem_wait(&has_yielded);
    tell(1);
    sem_post(&has_sent);
    return unused;
}

static void yield_unlocked(void)
{
    /* Once connected, a small send needs the lock and no progress. */
    MPI_Barrier(WORLD);
    if (rank == 1) {
        hear(0);
        tell(0);
        return;
    }
    pthread_t sender;
    sem_init(&has_yielded, 0, 0);
    sem_init(&has_sent, 0, 0);
    CHECK_EQ(pthread_create(&sender, NULL, send_during_yield, NULL), 0);
    is_watched = true;
    hear(1);
    CHECK_EQ(pthread_join(sender, NULL), 0);
}

int main(int argc, char **argv)
{
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    CHECK_EQ(provided, MPI_THREAD_MULTIPLE);
    return RUN_SCENARIOS(argc, argv, SCENARIO(yield_unlocked));
}
