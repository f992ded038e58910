/* Jobs that hang, or are slow, each for one reason. A rank that is about to hang prints its process id. */
#include "check.h"

static void introduce(void)
{
    printf("rank %d is process %d\n", rank, getpid());
}

static void compute_for_ever(void)
{
    introduce();
    sleep(120);
    FAIL("nobody ended this job");
}

static void receive(int source, int tag, MPI_Comm comm)
{
    introduce();
    MPI_Recv(&(long) { 0 }, 1, MPI_LONG, source, tag, comm, MPI_STATUS_IGNORE);
    FAIL("it has matched");
}

/* Rank 1 passes the token on with the wrong tag. */
static void ring(void)
{
    long token = 0;
    if (rank == 1)
        MPI_Recv(&token, 1, MPI_LONG, 0, 8, WORLD, MPI_STATUS_IGNORE);
    if (rank <= 1)
        MPI_Send(&token, 1, MPI_LONG, rank + 1, rank == 1 ? 7 : 8, WORLD);
    if (rank == 1)
        compute_for_ever();
    receive((rank + ranks - 1) % ranks, 8, WORLD);
}

/* Its ranks are the world's in reverse, and its name would clear a terminal. */
static void wrong_communicator(void)
{
    MPI_Comm reversed;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Comm_set_name(reversed, "\"rows\"\033[2J\n");
    if (rank == 0)
        receive(0, 5, reversed);
    MPI_Send(NULL, 0, MPI_BYTE, 0, 5, WORLD);
    compute_for_ever();
}

static void wrong_collective(void)
{
    introduce();
    if (rank == 0)
        MPI_Barrier(WORLD);
    else
        MPI_Bcast(&(int) { 0 }, 1, MPI_INT, 1, WORLD);
    sleep(120);
}

static void both_send(void)
{
    introduce();
    MPI_Send(allocate(MiB), MiB, MPI_BYTE, !rank, 3, WORLD);
}

static void both_send_synchronously(void)
{
    introduce();
    MPI_Ssend(allocate(80), 80, MPI_BYTE, !rank, 3, WORLD);
}

/* Between its probes, rank 0 computes and rank 1 sleeps. */
static void rare_polls(void)
{
    introduce();
    for (double start = now(); now() - start < 120;) {
        MPI_Iprobe(MPI_ANY_SOURCE, 9, WORLD, &(int) { 0 }, MPI_STATUS_IGNORE);
        for (double from = now(); now() - from < 0.01;)
            if (rank == 1)
                usleep(5000);
    }
}

static void lone_fence(void)
{
    MPI_Win window;
    MPI_Win_create(NULL, 0, 1, MPI_INFO_NULL, WORLD, &window);
    if (rank == 1)
        compute_for_ever();
    introduce();
    MPI_Win_fence(0, window);
}

static void probe_behind_a_flood(void)
{
    for (int tag = 100; rank == 1 && tag < 20100; tag++)
        MPI_Send(&(long) { 0 }, 1, MPI_LONG, 0, tag, WORLD);
    MPI_Barrier(WORLD);
    if (rank == 1)
        compute_for_ever();
    introduce();
    MPI_Probe(MPI_ANY_SOURCE, 9, WORLD, MPI_STATUS_IGNORE);
}

/* Rank 1 keeps the lock of rank 0, which rank 2 wants. */
static void kept_lock(void)
{
    static long cell;
    MPI_Win window;
    MPI_Win_create(&cell, sizeof cell, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_name(window, "grid\n");
    if (rank == 1) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Put(&cell, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window);
        MPI_Win_flush(0, window);
    }
    MPI_Barrier(WORLD);
    if (rank != 2)
        compute_for_ever();
    introduce();
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Put(&cell, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window);
    MPI_Win_unlock(0, window);
}

static void busy(void)
{
    introduce();
    for (long round = 0, *value = &round; round < 100000000; round++)
        MPI_Sendrecv_replace(value, 1, MPI_LONG, !rank, 0, !rank, 0, WORLD, MPI_STATUS_IGNORE);
}

/* Rank 0 polls all the time, and nothing that it does ends in an event. */
static void producer(void)
{
    int is_stopped = 0;
    MPI_Status status = {.MPI_TAG = 0 };
    for (double start = now(); rank == 0 && !is_stopped; usleep(10000)) {
        MPI_Iprobe(1, 0, WORLD, &is_stopped, MPI_STATUS_IGNORE);
        is_stopped = now() - start > 1.5;
        MPI_Send(NULL, 0, MPI_BYTE, 1, is_stopped, WORLD);
    }
    while (rank == 1 && status.MPI_TAG == 0)
        MPI_Recv(NULL, 0, MPI_BYTE, 0, MPI_ANY_TAG, WORLD, &status);
}

/* Rank 0 waits twice for longer than a second, and then as long in short waits. It never stalls while it computes. */
static void late_twice(void)
{
    static const int milliseconds[] = { 2200, 1300, 400, 400, 400 };
    for (int tag = 0; tag < COUNT_OF(milliseconds); tag++) {
        if (rank == 1) {
            MPI_Iprobe(0, 0, WORLD, &(int) { 0 }, MPI_STATUS_IGNORE);
            usleep(1000 * milliseconds[tag]);
            MPI_Send(NULL, 0, MPI_BYTE, 0, tag, WORLD);
        } else {
            MPI_Recv(NULL, 0, MPI_BYTE, 1, tag, WORLD, MPI_STATUS_IGNORE);
        }
    }
}

/* The others wait for rank 0, which waits for the one that the argument names. */
static void straggler(void)
{
    for (int round = 0; round < 10; round++) {
        usleep(rank == atoi(arguments[0]) ? 100000 : 0);
        for (int other = 1; other < ranks; other++)
            if (rank == 0)
                MPI_Recv(NULL, 0, MPI_BYTE, other, 0, WORLD, MPI_STATUS_IGNORE);
        for (int other = 1; other < ranks; other++)
            if (rank == 0)
                MPI_Send(NULL, 0, MPI_BYTE, other, 0, WORLD);
        if (rank > 0)
            MPI_Sendrecv(NULL, 0, MPI_BYTE, 0, 0, NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    }
}

static void early_flood(void)
{
    char *buffer = allocate(4 * KiB);
    if (rank == 0)
        usleep(300000);
    for (int index = 0; index < 2000; index++)
        if (rank == 1)
            MPI_Send(buffer, 4 * KiB, MPI_BYTE, 0, 0, WORLD);
        else
            MPI_Recv(buffer, 4 * KiB, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
    free(buffer);
}

/* A put and a get, each to itself and to the other rank. */
static void one_sided(void)
{
    char *memory, *buffer = allocate(2 * MiB);
    MPI_Win window;
    MPI_Win_allocate(3 * MiB, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    MPI_Win_lock_all(0, window);
    for (int target = 0; target < ranks; target++) {
        MPI_Put(&rank, 1, MPI_INT, target, rank * sizeof rank, 1, MPI_INT, window);
        MPI_Get(buffer + target * MiB, MiB, MPI_BYTE, target, MiB, MiB, MPI_BYTE, window);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    free(buffer);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(ring), SCENARIO(wrong_communicator), SCENARIO(wrong_collective),
                         SCENARIO(both_send), SCENARIO(probe_behind_a_flood), SCENARIO(kept_lock), SCENARIO(busy),
                         SCENARIO(producer), SCENARIO(late_twice), SCENARIO(straggler), SCENARIO(early_flood),
                         SCENARIO(both_send_synchronously), SCENARIO(rare_polls), SCENARIO(lone_fence), SCENARIO(one_sided));
}
