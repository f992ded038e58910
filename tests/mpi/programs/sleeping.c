/* With SPIN set, every kind of blocking call sleeps, and news wakes it. A second argument asks for threads. */
#include <pthread.h>

#include "signals.h"

static const double DELAY = 0.4;

static double processor_seconds(void)
{
    return (double) clock() / CLOCKS_PER_SEC;
}

static void receive(void)
{
    hear(1);
}

static void probe(void)
{
    MPI_Probe(1, TOKEN_TAG, WORLD, MPI_STATUS_IGNORE);
    hear(1);
}

static void wait_any(void)
{
    MPI_Request request;
    MPI_Irecv(NULL, 0, MPI_BYTE, 1, TOKEN_TAG, WORLD, &request);
    MPI_Waitany(1, &request, &(int) { 0 }, MPI_STATUS_IGNORE);
}

static void wait_some(void)
{
    MPI_Request request;
    MPI_Irecv(NULL, 0, MPI_BYTE, 1, TOKEN_TAG, WORLD, &request);
    MPI_Waitsome(1, &request, &(int) { 0 }, &(int) { 0 }, &(MPI_Status) { 0 });
}

static void barrier(void)
{
    MPI_Barrier(WORLD);
}

static void check_asleep(void (*wait)(void))
{
    double start = processor_seconds();
    wait();
    CHECK_THAT(processor_seconds() - start < DELAY / 3, "waiting took %.2f s of a core", processor_seconds() - start);
}

static void every_wait(void)
{
    void (*waits[])(void) = { receive, probe, wait_any, wait_some, barrier };
    MPI_Barrier(WORLD);
    for (int i = 0; i < COUNT_OF(waits); i++) {
        /* This puts a ring in use. */
        for (int trip = 0; trip < 40; trip++)
            (rank ? tell : hear)(!rank);
        if (rank == 0) {
            check_asleep(waits[i]);
        } else {
            usleep(DELAY * 1e6);
            waits[i] == barrier ? barrier() : tell(0);
        }
    }
}

/* By then a sleep would last 50 ms if nothing ended it. Each prints how late it was. */
static void report_lateness(double since)
{
    dprintf(STDOUT_FILENO, "%s late=%.6f\n", scenario, now() - since);
}

static void woken_by_message(void)
{
    double sent;
    for (int i = 0; i < 3; i++) {
        MPI_Barrier(WORLD);
        if (rank == 0) {
            MPI_Recv(&sent, 1, MPI_DOUBLE, 1, 0, WORLD, MPI_STATUS_IGNORE);
            report_lateness(sent);
        } else {
            usleep(DELAY * 1e6);
            sent = now();
            MPI_Send(&sent, 1, MPI_DOUBLE, 0, 0, WORLD);
        }
    }
}

static double completed_at;

static void *send_to_self(void *unused)
{
    usleep(DELAY * 1e6);
    completed_at = now();
    tell(rank);
    return unused;
}

static void *complete(void *request)
{
    usleep(DELAY * 1e6);
    completed_at = now();
    MPI_Grequest_complete(*(MPI_Request *) request);
    return NULL;
}

static int query(void *state, MPI_Status *status) { return (void) state, (void) status, MPI_SUCCESS; }
static int release(void *state) { return (void) state, MPI_SUCCESS; }
static int cancel(void *state, int is_complete) { return (void) state, (void) is_complete, MPI_SUCCESS; }

static void await_thread(bool is_generalized)
{
    pthread_t thread;
    MPI_Request request, copy;
    if (is_generalized)
        MPI_Grequest_start(query, release, cancel, NULL, &request);
    else
        MPI_Irecv(NULL, 0, MPI_BYTE, rank, TOKEN_TAG, WORLD, &request);
    copy = request;
    CHECK(pthread_create(&thread, NULL, is_generalized ? complete : send_to_self, &copy) == 0);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    report_lateness(completed_at);
    pthread_join(thread, NULL);
}

static void woken_by_own_send(void)
{
    await_thread(false);
}

static void woken_by_generalized_request(void)
{
    await_thread(true);
}

static void *ping_pong(void *number)
{
    for (int i = 0, tag = (intptr_t) number, value; i < 200; i++) {
        if (rank == i % 2) {
            usleep(i % 7 * 100);
            MPI_Send(&i, 1, MPI_INT, !rank, tag, WORLD);
        } else {
            MPI_Probe(!rank, tag, WORLD, MPI_STATUS_IGNORE);
            MPI_Recv(&value, 1, MPI_INT, !rank, tag, WORLD, MPI_STATUS_IGNORE);
            CHECK_EQ(value, i);
        }
    }
    return NULL;
}

static void many_sleepers(void)
{
    pthread_t threads[4];
    for (intptr_t i = 0; i < COUNT_OF(threads); i++)
        CHECK(pthread_create(&threads[i], NULL, ping_pong, (void *) i) == 0);
    for (int i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
}

int main(int argc, char **argv)
{
    MPI_Init_thread(NULL, NULL, argc > 2 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &(int) { 0 });
    return RUN_SCENARIOS(argc, argv, SCENARIO(every_wait), SCENARIO(woken_by_message), SCENARIO(woken_by_own_send),
                         SCENARIO(woken_by_generalized_request), SCENARIO(many_sleepers));
}
