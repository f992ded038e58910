/* The two ranks whose instructions callgrind counts. They repeat each pattern in equal blocks, and have a
 * profile written for each, labelled with the pattern and its number of messages.
 *
 * So that blocks cost the same on a busy machine, the ranks take turns outside MPI, which leaves a
 * counted call nothing to wait for, and the clock stands still, which leaves timers nothing to do. */

#define _GNU_SOURCE
#include <mpi.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <valgrind/callgrind.h>

#include "shared_file.h"

/* What a library does only every so many messages comes equally often in each block, if that divides TRIPS. */
enum { TRIPS = 256, TRIP_BLOCKS = 6, WINDOW = 64, WINDOW_BLOCKS = 60, GREETINGS = 4 };
enum { TAG_DATA = 1 };
enum { DAY = 24 * 60 * 60 };

static int rank, peer;
static uint64_t sent, received;
static sem_t *turns; /* one for each rank */

static bool is_time_stopped;
static struct timespec stopped_time;

/* Takes the place of the C library's, for MPI too. The kernel's clock runs on, so this one is a day ahead
 * of it: a thread that sleeps until a moment from now then stays asleep. */
int clock_gettime(clockid_t clock, struct timespec *time)
{
    if (clock != CLOCK_MONOTONIC && clock != CLOCK_MONOTONIC_COARSE)
        return syscall(SYS_clock_gettime, clock, time);
    if (is_time_stopped) {
        *time = stopped_time;
    } else {
        syscall(SYS_clock_gettime, clock, time);
        time->tv_sec += DAY;
    }
    return 0;
}

static void pass_turn(void) { sem_post(&turns[peer]); }

static void await_turn(void)
{
    while (sem_wait(&turns[rank]) != 0) {
    }
}

static void check(uint64_t payload)
{
    if (payload != ++received)
        errx(EXIT_FAILURE, "wrong payload: message %ju holds %ju", (uintmax_t) received, (uintmax_t) payload);
}

static void send_next(void)
{
    uint64_t payload = ++sent;
    MPI_Send(&payload, sizeof payload, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD);
}

static void receive_next(void)
{
    uint64_t payload = 0;
    MPI_Recv(&payload, sizeof payload, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    check(payload);
}

/* Each receive is posted when its message has arrived, but before the library has seen it. */
static void ping_pong(void)
{
    for (int trip = 0; trip < TRIPS; trip++) {
        if (rank == 1) {
            await_turn();
            receive_next();
        }
        send_next();
        pass_turn();
        if (rank == 0) {
            await_turn();
            receive_next();
        }
    }
}

static void wait_all(MPI_Request *requests)
{
    /* If GCC sees MPICH's constant, it takes it for an empty array and warns. */
    MPI_Status *volatile no_statuses = MPI_STATUSES_IGNORE;
    MPI_Waitall(WINDOW, requests, no_statuses);
}

/* Rank 1 posts a window of receives, and then rank 0 sends to them. The acknowledgement may spin, so it goes
 * by a call that is not counted. */
static void window(void)
{
    uint64_t payloads[WINDOW] = {0};
    MPI_Request requests[WINDOW];
    if (rank == 0)
        await_turn();
    for (int i = 0; i < WINDOW; i++)
        if (rank == 0) {
            payloads[i] = ++sent;
            MPI_Isend(&payloads[i], sizeof *payloads, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD, &requests[i]);
        } else {
            MPI_Irecv(&payloads[i], sizeof *payloads, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD, &requests[i]);
        }
    pass_turn();
    if (rank == 1)
        await_turn();
    wait_all(requests);
    for (int i = 0; rank == 1 && i < WINDOW; i++)
        check(payloads[i]);
    MPI_Barrier(MPI_COMM_WORLD);
}

/* The first block is only a warm-up: pools grow, a socket turns hot, and a ring is set up. */
static void count(const char *name, void (*block)(void), int messages, int blocks)
{
    char label[64];
    snprintf(label, sizeof label, "%s %d", name, messages);
    block();
    for (int i = 0; i < blocks; i++) {
        CALLGRIND_ZERO_STATS;
        block();
        CALLGRIND_DUMP_STATS_AT(label);
    }
}

int main(void)
{
    int ranks;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2)
        errx(EXIT_FAILURE, "this needs 2 ranks, not %d", ranks);
    peer = 1 - rank;
    turns = map_shared_file("COUNTED_TURNS", 2 * sizeof *turns);
    sem_init(&turns[rank], true, 0);

    /* Connecting needs both ranks inside MPI, and a clock that runs. */
    for (int i = 0; i < GREETINGS; i++)
        MPI_Barrier(MPI_COMM_WORLD);
    clock_gettime(CLOCK_MONOTONIC, &stopped_time);
    is_time_stopped = true;

    CALLGRIND_START_INSTRUMENTATION;
    count("pingpong", ping_pong, TRIPS, TRIP_BLOCKS);
    count("window", window, WINDOW, WINDOW_BLOCKS);
    CALLGRIND_STOP_INSTRUMENTATION;

    is_time_stopped = false;
    MPI_Finalize();
    return EXIT_SUCCESS;
}
