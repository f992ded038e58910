/* Traffic that must come through whatever happens to its paths, and that times them. */
#include "faults.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>

/* Whether rank 0 has seen the flag. */
static bool agree_on(const char *flag)
{
    int is_set = flag_is_set(flag);
    MPI_Bcast(&is_set, 1, MPI_INT, 0, WORLD);
    return is_set;
}

/* Two ranks use every kind of transfer until the test sets "enough". Rank 0 says how long its longest round took. */
static void mixed(void)
{
    const size_t sizes[] = { 8, 200, 5000, 40 * KiB, 300 * KiB }, room = 300 * KiB;
    char *memory, *out = allocate(room), *in = allocate(room);
    MPI_Win window;
    MPI_Win_allocate(room + sizeof(long), 1, MPI_INFO_NULL, WORLD, &memory, &window);
    memset(memory + room, 0, sizeof(long));
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, window);
    printf("rank %d is connected\n", rank);
    double longest = 0, last = now();
    long rounds = 0, one = 1, count;
    for (; !agree_on("enough"); rounds++) {
        size_t bytes = sizes[rounds % 5];
        fill(out, bytes, 2 * rounds + rank);
        MPI_Sendrecv(out, bytes, MPI_BYTE, !rank, 0, in, bytes, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
        VERIFY(in, bytes, 2 * rounds + !rank);
        MPI_Put(out, bytes, MPI_BYTE, !rank, 0, bytes, MPI_BYTE, window);
        MPI_Fetch_and_op(&one, &count, MPI_LONG, !rank, room, MPI_SUM, window);
        MPI_Win_flush(!rank, window);
        CHECK_EQ(count, rounds);
        MPI_Get(in, bytes, MPI_BYTE, !rank, 0, bytes, MPI_BYTE, window);
        MPI_Win_flush(!rank, window);
        VERIFY(in, bytes, 2 * rounds + rank);
        longest = now() - last > longest ? now() - last : longest;
        last = now();
        /* For the test to see that traffic flows. */
        if (rank == 0 && rounds % 5 == 4)
            set_flag("moved");
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    if (rank == 0)
        printf("rounds=%ld longest=%.3f\n", rounds, longest);
}

/* The launcher's do not close on exec. */
static int own_tcp_connections(void)
{
    int count = 0;
    for (int socket = 0; socket < 1024; socket++) {
        struct tcp_info info;
        count += fcntl(socket, F_GETFD) == FD_CLOEXEC &&
            !getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t) { sizeof info }) && info.tcpi_state != TCP_LISTEN;
    }
    return count;
}

/* Each rank swaps small and large messages with every other, and is then left with no socket. */
static void everyone(void)
{
    for (int round = 0; round < 2; round++)
        for (int mask = 1; mask < ranks; mask++)
            swap_with(rank ^ mask, round ? number_argument(0) : 8, WORLD);
    CHECK_EQ(connections(), ranks - 1);
    MPI_Barrier(WORLD);
    /* A peer that had no core for a second has been called. */
    for (double start = now(); own_tcp_connections() > 0; usleep(10000)) {
        CHECK_THAT(now() - start < 30, "%d sockets stay open", own_tcp_connections());
        make_progress();
    }
    CHECK_IS(pvar("ferry_pinned_bytes"), <=, 8 * MiB);
    MPI_Barrier(WORLD);
}

/* Rank 0 talks to one peer after another, each until its large messages go by RDMA. */
static void shifting(void)
{
    for (int turn = 0; turn < 2 * (ranks - 1); turn++) {
        int peer = 1 + turn % (ranks - 1), is_promoted = false;
        long long before = pvar("ferry_rdma_bytes");
        for (double start = now(); !is_promoted && (rank == 0 || rank == peer);) {
            if (rank == 0) {
                CHECK_THAT(now() - start < 30, "rank %d gets no queue pair", peer);
                is_promoted = pvar("ferry_rdma_bytes") > before;
                MPI_Send(&is_promoted, 1, MPI_INT, peer, 1, WORLD);
            } else {
                MPI_Recv(&is_promoted, 1, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE);
            }
            swap_with(rank ? 0 : peer, 64 * KiB, WORLD);
        }
    }
}

/* Rank 1 is stopped, as a debugger would, for this many seconds. */
static void stopped(void)
{
    int process = getpid();
    MPI_Bcast(&process, 1, MPI_INT, 1, WORLD);
    MPI_Barrier(WORLD);
    if (rank == 1) {
        raise(SIGSTOP);
    } else {
        MPI_Request request;
        MPI_Issend(NULL, 0, MPI_BYTE, 1, 1, WORLD, &request);
        for (double start = now(); now() - start < number_argument(0); usleep(1000))
            make_progress();
        SYSTEM(kill(process, SIGCONT));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    if (rank == 1)
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 1, WORLD, MPI_STATUS_IGNORE);
    swap_with(!rank, LARGE, WORLD);
}

/* Rank 0 sends messages of 1 MiB for this many seconds, after a warm-up as long. */
static void stream(void)
{
    char *buffers = allocate(4 * MiB);
    MPI_Request requests[4];
    double speed = 0;
    for (int pass = 0; pass < 2; pass++) {
        double start = now();
        for (int sent = 0, goes_on = true; goes_on; speed = (sent += 4) * (double) MiB / (now() - start)) {
            for (int index = 0; index < 4; index++)
                if (rank == 0)
                    MPI_Isend(buffers + index * MiB, MiB, MPI_BYTE, 1, 0, WORLD, &requests[index]);
                else
                    MPI_Irecv(buffers + index * MiB, MiB, MPI_BYTE, 0, 0, WORLD, &requests[index]);
            for (int index = 0; index < 4; index++)
                MPI_Wait(&requests[index], MPI_STATUS_IGNORE);
            goes_on = now() - start < number_argument(0);
            MPI_Bcast(&goes_on, 1, MPI_INT, 1, WORLD);
        }
    }
    if (rank == 1)
        printf("megabytes_a_second=%.1f\n", speed / 1e6);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(mixed), SCENARIO(everyone), SCENARIO(shifting), SCENARIO(stopped),
                         SCENARIO(stream));
}
