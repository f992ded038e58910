/* Senders that run ahead of rank 0. The arguments are the size of a message, and how many each sends. */
#include "process.h"
#include "signals.h"

static size_t bytes;
static int count;
static char *buffer;

static void prepare(void)
{
    bytes = atol(arguments[0]), count = atoi(arguments[1]);
    buffer = allocate(bytes);
    MPI_Barrier(WORLD);
}

static void send_all(int to)
{
    for (int i = 0; i < count; i++) {
        fill(buffer, bytes, i);
        MPI_Send(buffer, bytes, MPI_BYTE, to, 0, WORLD);
    }
}

static void receive_one(int from, int i)
{
    MPI_Recv(buffer, bytes, MPI_BYTE, from, 0, WORLD, MPI_STATUS_IGNORE);
    VERIFY(buffer, bytes, i);
}

/* In turns it polls much, so that the rank takes messages in, and computes, so that the thread does. */
static void slow_receiver(void)
{
    prepare();
    long long before = memory_status("VmRSS:");
    if (rank > 0)
        return send_all(0);
    for (int i = 0; i < count; i++) {
        int phase = i * 8LL / count;
        if (i % (count / 8) == 0)
            for (double start = now(); now() - start < 0.1;)
                phase % 2 ? usleep(100000) : MPI_Iprobe(1, 1, WORLD, &(int) { 0 }, MPI_STATUS_IGNORE);
        for (int from = 1; from < ranks; from++)
            receive_one(from, i);
    }
    printf("growth=%lld\n", memory_status("VmHWM:") - before);
}

/* A valid program, which needs no buffering: the last message must get past all that are held. */
static void last_first(void)
{
    prepare();
    if (rank == 0) {
        hear(1);
        for (int i = count - 1; i >= 0; i--) {
            MPI_Recv(buffer, bytes, MPI_BYTE, 1, i, WORLD, MPI_STATUS_IGNORE);
            VERIFY(buffer, bytes, i);
        }
        return;
    }
    char *all = allocate(bytes * count);
    MPI_Request *requests = allocate(count * sizeof *requests);
    for (int i = 0; i < count; i++) {
        fill(all + i * bytes, bytes, i);
        MPI_Isend(all + i * bytes, bytes, MPI_BYTE, 0, i, WORLD, &requests[i]);
        MPI_Iprobe(0, 0, WORLD, &(int) { 0 }, MPI_STATUS_IGNORE);
    }
    tell(0);
    for (int i = 0; i < count; i++)
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
}

static void both_send_first(void)
{
    prepare();
    send_all(!rank);
    for (int i = 0; i < count; i++)
        receive_one(!rank, i);
}

static void receiver_waits_outside_mpi(void)
{
    prepare();
    if (rank == 1) {
        usleep(50000);
        for (int i = 0; i < count; i++, usleep(1000)) {
            fill(buffer, bytes, i);
            MPI_Send(buffer, bytes, MPI_BYTE, 0, 0, WORLD);
        }
    }
    (rank ? announce : await)("sent");
    for (int i = 0; rank == 0 && i < count; i++)
        receive_one(1, i);
}

static void limit_memory(void)
{
    rlim_t most = memory_status("VmSize:") + 32 * MiB;
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit) { most, most }) == 0);
}

static void print_error(int error)
{
    char text[MPI_MAX_ERROR_STRING];
    CHECK(error != MPI_SUCCESS);
    MPI_Error_string(error, text, &(int) { 0 });
    printf("error: %s\n", text);
}

static void out_of_memory(void)
{
    prepare();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int error = MPI_SUCCESS;
    if (rank == 0)
        limit_memory();
    for (int i = 0; rank == ranks - 1 && i < count && !error; i++)
        error = MPI_Send(buffer, bytes, MPI_BYTE, 0, 0, WORLD);
    if (rank == 0)
        print_error(ranks == 1 ? error : MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, WORLD, MPI_STATUS_IGNORE));
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(slow_receiver), SCENARIO(last_first), SCENARIO(both_send_first),
                         SCENARIO(receiver_waits_outside_mpi), SCENARIO(out_of_memory));
}
