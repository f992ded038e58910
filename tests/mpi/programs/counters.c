/* Each of ferry's paths, seen through its performance variable. Rank 0 sends to rank 1. */
#include <signal.h>

#include "payloads.h"
#include "signals.h"

/* What a statement adds to a variable on both ranks together. */
#define GROWTH(name, statement)                                                                   \
    ({                                                                                            \
        MPI_Barrier(WORLD);                                                                       \
        long long growth = -pvar(name);                                                           \
        quiet_barrier();                                                                          \
        statement;                                                                                \
        quiet_barrier();                                                                          \
        growth += pvar(name);                                                                     \
        MPI_Allreduce(MPI_IN_PLACE, &growth, 1, MPI_LONG_LONG, MPI_SUM, WORLD);                   \
        growth;                                                                                   \
    })

/* It sends nothing that would be counted, and keeps both ranks polling. */
static void quiet_barrier(void)
{
    const char *notes[] = { "from-0", "from-1" };
    while (access(notes[rank], F_OK) == 0)
        has_arrived(1 - rank, 0, WORLD);
    announce(notes[rank]);
    while (access(notes[1 - rank], F_OK) != 0)
        has_arrived(1 - rank, 0, WORLD);
    await(notes[1 - rank]);
}

static bool on_verbs(void)
{
    MPI_Barrier(WORLD);
    CHECK_EQ(pvar("ferry_tcp_connections") + pvar("ferry_verbs_connections"), 1);
    return pvar("ferry_verbs_connections");
}

static void pass(int bytes)
{
    (rank == 0 ? send_payload : receive_payload)(bytes, 1 - rank, 1, WORLD);
}

static void protocols(void)
{
    int limit = on_verbs() ? 16 * KiB : 256 * KiB;
    CHECK_EQ(GROWTH("ferry_eager_messages", pass(limit)), 1);
    CHECK_EQ(GROWTH("ferry_eager_bytes", pass(limit)), limit);
    CHECK_EQ(GROWTH("ferry_rendezvous_messages", pass(limit)), 0);
    CHECK_EQ(GROWTH("ferry_rendezvous_messages", pass(limit + 1)), 1);
    CHECK_EQ(GROWTH("ferry_packets", pass(LARGE)), 0);
}

/* Soft-RoCE's largest message is 8 MiB. */
static void zero_copy(void)
{
    bool verbs = on_verbs();
    const char *used = verbs ? "ferry_rdma_bytes" : "ferry_streamed_bytes";
    const char *unused = verbs ? "ferry_streamed_bytes" : "ferry_rdma_bytes";
    CHECK_EQ(GROWTH(used, pass(LARGE)), LARGE);
    CHECK_EQ(GROWTH(unused, pass(LARGE)), 0);
    CHECK_EQ(GROWTH(used, pass(17 * MiB + 1)), 17 * MiB + 1);
}

static void registration_cache(void)
{
    bool verbs = on_verbs();
    char *buffer = blank(LARGE);
    MPI_Bcast(buffer, LARGE, MPI_BYTE, 0, WORLD);
    CHECK_EQ(GROWTH("ferry_cache_hits", MPI_Bcast(buffer, LARGE, MPI_BYTE, 0, WORLD)), verbs ? 2 : 0);
    CHECK_EQ(GROWTH("ferry_cache_misses", MPI_Bcast(buffer, LARGE, MPI_BYTE, 0, WORLD)), 0);
    CHECK_EQ(pvar("ferry_pinned_bytes") > LARGE, verbs);
    free(buffer);
}

static void probing_moves_no_payload(void)
{
    const char *moved = on_verbs() ? "ferry_rdma_bytes" : "ferry_streamed_bytes";
    struct outgoing send = { 0 };
    MPI_Message message;
    CHECK_EQ(GROWTH(moved, {
        if (rank == 0)
            send = start_payload(MPI_Isend, LARGE, 1, 1, WORLD);
        else
            MPI_Mprobe(0, 1, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
    }), 0);
    char *buffer = blank(LARGE);
    CHECK_EQ(GROWTH(moved, {
        if (rank == 0)
            finish(&send);
        else
            MPI_Mrecv(buffer, LARGE, MPI_BYTE, &message, MPI_STATUS_IGNORE);
    }), LARGE);
    free(buffer);
}

static void queue_depths(void)
{
    enum { DEPTH = 7 };
    MPI_Request requests[DEPTH];
    for (int i = 0; i < DEPTH; i++) {
        MPI_Irecv(NULL, 0, MPI_BYTE, i % 2 ? MPI_ANY_SOURCE : 1 - rank, 2, WORLD, &requests[i]);
        MPI_Send(NULL, 0, MPI_BYTE, 1 - rank, 3, WORLD);
    }
    MPI_Barrier(WORLD);
    CHECK_EQ(pvar("ferry_posted_depth"), DEPTH);
    CHECK_EQ(pvar("ferry_unexpected_depth"), DEPTH);
    quiet_barrier();
    for (int i = 0; i < DEPTH; i++) {
        MPI_Send(NULL, 0, MPI_BYTE, 1 - rank, 2, WORLD);
        receive_payload(0, 1 - rank, 3, WORLD);
    }
    MPI_Waitall(DEPTH, requests, (MPI_Status[DEPTH]) { 0 });
    CHECK_EQ(pvar("ferry_posted_depth"), 0);
    CHECK_EQ(pvar("ferry_unexpected_depth"), 0);
    CHECK_IS(pvar("ferry_posted_peak"), >=, DEPTH);
    CHECK_IS(pvar("ferry_unexpected_peak"), >=, DEPTH);
    quiet_barrier();
}

static void ping_pong(int rounds)
{
    for (int i = 0; i < 2 * rounds; i++)
        (rank == i % 2 ? send_payload : receive_payload)(8, 1 - rank, i, WORLD);
}

static void burst(void)
{
    enum { BURST = 256 };
    MPI_Request requests[BURST];
    for (int i = 0; i < BURST; i++) {
        if (rank == 0)
            MPI_Isend(NULL, 0, MPI_BYTE, 1, 4, WORLD, &requests[i]);
        else
            MPI_Irecv(NULL, 0, MPI_BYTE, 0, 4, WORLD, &requests[i]);
    }
    MPI_Waitall(BURST, requests, (MPI_Status[BURST]) { 0 });
}

static void merging(void)
{
    CHECK_IS(GROWTH("ferry_merged_messages", burst()), >, 0);
    /* A lone send leaves at once, even just after a burst. */
    CHECK_EQ(GROWTH("ferry_merged_messages", ping_pong(100)), 0);
}

static void rings(void)
{
    ping_pong(200);
    long long writes = GROWTH("ferry_ring_writes", ping_pong(100));
    /* A ring pauses while its reader sleeps, or leaves it to the thread. */
    bool never_pauses = getenv("MPIR_CVAR_NEMESIS_FERRY_BACKGROUND") && getenv("MPIR_CVAR_NEMESIS_FERRY_YIELD");
    if (on_verbs())
        CHECK_IS(writes, >=, never_pauses ? 200 : 1);
    else
        CHECK_EQ(writes, 0);
}

static void sample(int number)
{
    (void) number;
    if (pvar("ferry_posted_depth") == 1) {
        ualarm(0, 0);
        signal(SIGALRM, SIG_IGN);       /* drops the next tick, if it is already pending */
        CHECK(rename("unsampled", "sampled") == 0);
    }
}

/* As a sampling profiler does. Rank 1 sends only when the handler has seen rank 0 wait. */
static void reading_in_a_signal_handler(void)
{
    MPI_Barrier(WORLD);
    if (rank == 0) {
        CHECK_EQ(pvar("ferry_posted_depth"), 0);
        announce("unsampled");
        signal(SIGALRM, sample);
        ualarm(1000, 1000);
    } else {
        await("sampled");
    }
    (rank == 1 ? send_payload : receive_payload)(8, 1 - rank, 1, WORLD);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(protocols), SCENARIO(zero_copy), SCENARIO(registration_cache),
                         SCENARIO(probing_moves_no_payload), SCENARIO(queue_depths), SCENARIO(merging),
                         SCENARIO(rings), SCENARIO(reading_in_a_signal_handler));
}
