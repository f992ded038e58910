/* A first MPI program for ferry. Every rank exchanges checked messages with every other; then rank 0
 * says which transport carried them, and times the link to rank 1.
 *
 *     mpicc -O2 examples/hello.c -o hello
 *     MPIR_CVAR_NOLOCAL=1 mpiexec -n 4 ./hello
 *
 * Ranks on one machine use shared memory unless MPIR_CVAR_NOLOCAL=1 sends them through ferry. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { SMALL = 8, MEDIUM = 4096, LARGE = 1 << 20 };
enum { TAG_DATA, TAG_AGAIN, TAG_STOP };

static int rank, ranks;
static unsigned char outgoing[LARGE], incoming[LARGE];

static unsigned char expected_byte(int from, int to, int offset)
{
    return (unsigned char) (offset % 251 + 16 * from + to + 1);
}

/* Sends `size` bytes to each other rank, and checks what each of them sent here. */
static void exchange(int size)
{
    for (int distance = 1; distance < ranks; distance++) {
        int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;
        for (int i = 0; i < size; i++)
            outgoing[i] = expected_byte(rank, to, i);
        MPI_Sendrecv(outgoing, size, MPI_BYTE, to, TAG_DATA, incoming, size, MPI_BYTE, from, TAG_DATA,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < size; i++)
            if (incoming[i] != expected_byte(from, rank, i)) {
                fprintf(stderr, "hello: rank %d got a wrong byte from rank %d, at %d of %d\n", rank, from, i, size);
                MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
            }
    }
}

/* One of ferry's MPI_T performance variables, summed over the job; 0 if this MPI does not have it. */
static unsigned long long job_level(const char *name)
{
    unsigned long long mine = 0, total;
    int index, count;
    if (MPI_T_pvar_get_index(name, MPI_T_PVAR_CLASS_LEVEL, &index) == MPI_SUCCESS) {
        MPI_T_pvar_session session;
        MPI_T_pvar_handle handle;
        MPI_T_pvar_session_create(&session);
        MPI_T_pvar_handle_alloc(session, index, NULL, &handle, &count);
        MPI_T_pvar_read(session, handle, &mine);
        MPI_T_pvar_handle_free(session, &handle);
        MPI_T_pvar_session_free(&session);
    }
    MPI_Allreduce(&mine, &total, 1, MPI_UNSIGNED_LONG_LONG, MPI_SUM, MPI_COMM_WORLD);
    return total;
}

/* Rank 0: the seconds that `size` bytes take to reach rank 1. It measures for a fixed time and not
 * a fixed count, which suits a fast card and an emulated one alike. */
static double time_one_way(int size)
{
    double start = 0, elapsed = 0;
    int trips = 0;
    for (int warm = 0; elapsed < 0.25; warm = 1) {
        MPI_Send(outgoing, size, MPI_BYTE, 1, TAG_AGAIN, MPI_COMM_WORLD);
        MPI_Recv(incoming, size, MPI_BYTE, 1, TAG_AGAIN, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (warm) {
            trips++;
            elapsed = MPI_Wtime() - start;
        } else {
            start = MPI_Wtime();
        }
    }
    return elapsed / trips / 2;
}

/* Rank 1: returns every message to rank 0, until told to stop. */
static void echo(void)
{
    for (;;) {
        MPI_Status status;
        int size;
        MPI_Recv(incoming, LARGE, MPI_BYTE, 0, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
        if (status.MPI_TAG == TAG_STOP)
            return;
        MPI_Get_count(&status, MPI_BYTE, &size);
        MPI_Send(incoming, size, MPI_BYTE, 0, TAG_AGAIN, MPI_COMM_WORLD);
    }
}

/* A barrier that sleeps, to leave the cores of a small machine to the two ranks being timed. */
static void doze_until_all_arrive(void)
{
    MPI_Request request;
    int done;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    while (MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done)
        nanosleep(&(struct timespec) {.tv_nsec = 20 * 1000 * 1000}, NULL);
}

static int run(void)
{
    exchange(SMALL);
    exchange(MEDIUM);
    exchange(LARGE);

    /* Both ends count a connection. */
    unsigned long long tcp = job_level("ferry_tcp_connections") / 2;
    unsigned long long verbs = job_level("ferry_verbs_connections") / 2;
    if (tcp + verbs == 0) {
        if (rank == 0)
            fputs("hello: ferry carried nothing. It takes two ranks or more, an MPICH with ferry as its\n"
                  "netmod and, on a single machine, MPIR_CVAR_NOLOCAL=1.\n", stderr);
        return EXIT_FAILURE;
    }

    if (rank == 0) {
        printf("data:      correct between all %d ranks\n", ranks);
        printf("transport: %s (%llu connections)\n", !tcp ? "verbs" : !verbs ? "tcp" : "verbs and tcp", tcp + verbs);
        printf("latency:   %.1f us (8 bytes, one way)\n", time_one_way(SMALL) * 1e6);
        printf("bandwidth: %.0f MB/s (1 MiB at a time)\n", LARGE / time_one_way(LARGE) / 1e6);
        MPI_Send(NULL, 0, MPI_BYTE, 1, TAG_STOP, MPI_COMM_WORLD);
    } else if (rank == 1) {
        echo();
    }
    doze_until_all_arrive();
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    int provided;
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int status = run();
    MPI_T_finalize();
    MPI_Finalize();
    return status;
}
