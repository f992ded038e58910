/* What moves while a rank stays outside MPI. Ranks signal through files, and watch their own buffers. */
#include "process.h"
#include "signals.h"

/* As with a large threadprivate array. It must not use up the stack of ferry's thread. */
_Thread_local char private_array[2 * MiB];

static size_t large_size(void)
{
    return (arguments[0] ? atoi(arguments[0]) : 16) * MiB;
}

static void compute_until_landed(const volatile char *buffer, size_t bytes, uint64_t seed)
{
    for (double start = now(); first_difference((const void *) buffer, bytes, seed) < bytes; usleep(2000))
        CHECK_THAT(now() - start < 30, "message %d has not landed in 30 s", (int) seed);
}

static void transfer(bool sender_computes, bool receiver_computes, uint64_t seed)
{
    size_t bytes = large_size();
    char *buffer = allocate(bytes);
    MPI_Request request;
    if (rank == 0) {
        fill(buffer, bytes, seed);
        await("posted");
        MPI_Isend(buffer, bytes, MPI_BYTE, 1, 0, WORLD, &request);
        if (sender_computes)
            await("landed");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Irecv(buffer, bytes, MPI_BYTE, seed % 2 ? 0 : MPI_ANY_SOURCE, 0, WORLD, &request);
        announce("posted");
        if (receiver_computes)
            compute_until_landed(buffer, bytes, seed);
        else
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (sender_computes)
            announce("landed");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        VERIFY(buffer, bytes, seed);
    }
    free(buffer);
}

/* The first is also a first contact. */
static void large(void)
{
    transfer(true, true, 1);
    transfer(true, false, 2);
    transfer(false, true, 3);
}

/* After a ping-pong, which leaves a socket hot, a ring in use or a mailbox watched. */
static void after_traffic(void)
{
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 100; i++) {
            (rank ? tell : hear)(!rank);
            (rank ? hear : tell)(!rank);
        }
        MPI_Request request;
        if (rank == 1) {
            MPI_Irecv(NULL, 0, MPI_BYTE, 0, 0, WORLD, &request);
            usleep(round * 30000);
            announce("posted");
            await("answered");
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        } else {
            await("posted");
            MPI_Ssend(NULL, 0, MPI_BYTE, 1, 0, WORLD);
            announce("answered");
        }
    }
}

/* Every other word at both ends: as a vector, and as a list of blocks. */
static void derived(void)
{
    int words = large_size() / 16 / 8, *places = allocate(words * sizeof(int));
    for (int i = 0; i < words; i++)
        places[i] = 2 * (i ^ 1);
    MPI_Datatype types[2];
    MPI_Type_vector(words, 1, 2, MPI_UINT64_T, &types[0]);
    MPI_Type_create_indexed_block(words, 1, places, MPI_UINT64_T, &types[1]);
    for (int kind = 0; kind < 2; kind++) {
        volatile uint64_t *buffer = allocate(16 * words);
        MPI_Request request;
        MPI_Type_commit(&types[kind]);
        for (int i = 0; rank == 0 && i < 2 * words; i++)
            buffer[i] = i + 1;
        if (rank == 0)
            MPI_Isend((void *) buffer, 1, types[kind], 1, 0, WORLD, &request);
        else
            MPI_Irecv((void *) buffer, 1, types[kind], 0, 0, WORLD, &request);
        MPI_Type_free(&types[kind]);
        double start = now();
        for (int i = 0; rank == 1 && i < 2 * words; i++)
            for (; buffer[i] != (i % 2 ? 0 : i + 1u); usleep(2000))
                CHECK_THAT(now() - start < 30, "word %d is still wrong", i);
        (rank ? announce : await)("landed");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
}

/* The host hears of this caller only in MPI_Finalize, and must still close its connection in good order. */
static void only_contact(void)
{
    if (rank == 0) {
        MPI_Send(&rank, 1, MPI_INT, 1, 0, WORLD);
        announce("sent");
    } else {
        int value = 1;
        await("sent");
        usleep(100000);
        MPI_Recv(&value, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_EQ(value, 0);
    }
}

static void nothing_moves(void)
{
    size_t bytes = MiB;
    char *buffer = allocate(bytes);
    MPI_Request request;
    MPI_Barrier(WORLD);
    if (rank == 0) {
        fill(buffer, bytes, 1);
        await("posted");
        MPI_Send(buffer, bytes, MPI_BYTE, 1, 0, WORLD);
    } else {
        MPI_Irecv(buffer, bytes, MPI_BYTE, 0, 0, WORLD, &request);
        announce("posted");
        usleep(300000);
        CHECK_EQ(first_difference(buffer, bytes, 1), 0);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        VERIFY(buffer, bytes, 1);
    }
}

/* With no traffic, the other threads wake only for their timers. */
static void idle(void)
{
    transfer(false, false, 4);
    MPI_Barrier(WORLD);
    usleep(200000);
    /* Over verbs, the first ping may come only in the second of these. */
    for (int second = 0; second < 2; second++) {
        long before = wakeups_of_other_threads();
        sleep(1);
        CHECK_IS(wakeups_of_other_threads() - before, <, 20);
    }
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(large), SCENARIO(after_traffic), SCENARIO(derived), SCENARIO(idle),
                         SCENARIO(only_contact), SCENARIO(nothing_moves));
}
