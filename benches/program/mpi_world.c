/* The cases, in standard MPI, so that every library runs the same program. */

#include <mpi.h>
#include <stdlib.h>
#include <time.h>

#include "mpi_one_sided.h"

/* Deep queues number their messages from TAG_DATA up. */
enum { TAG_SIGNAL, TAG_DATA };

void world_start(void)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

long world_follow_rank_0(long value)
{
    MPI_Bcast(&value, 1, MPI_LONG, 0, MPI_COMM_WORLD);
    return value;
}

void world_finish(void) { MPI_Finalize(); }

int only_peer(void)
{
    if (ranks != 2)
        fail("this case needs 2 ranks, not %d", ranks);
    return 1 - rank;
}

static void signal_to(int peer) { MPI_Send(NULL, 0, MPI_BYTE, peer, TAG_SIGNAL, MPI_COMM_WORLD); }

static void await_signal(int peer) { MPI_Recv(NULL, 0, MPI_BYTE, peer, TAG_SIGNAL, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }

static void wait_all(int count, MPI_Request *requests)
{
    /* If GCC sees MPICH's constant, it takes it for an empty array and warns. */
    MPI_Status *volatile no_statuses = MPI_STATUSES_IGNORE;
    MPI_Waitall(count, requests, no_statuses);
}

static double start_together(void)
{
    MPI_Barrier(MPI_COMM_WORLD);
    return now();
}

static struct timing ping_pong(struct load *load, long iterations)
{
    int peer = only_peer();
    double start = start_together();
    for (long i = 0; i < iterations; i++, next_payload(load)) {
        before_sending(load);
        if (rank == 0)
            MPI_Send(load->out, load->size, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD);
        MPI_Recv(load->in, load->size, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1)
            MPI_Send(load->out, load->size, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD);
        after_receiving(load, peer);
    }
    return (struct timing) {now() - start, 2 * iterations};
}

/* How the messages of a window travel. Each is `elements` of `type`. */
struct traffic {
    MPI_Datatype type;
    int elements;
    bool both_ways, fresh_buffers;
};

static void one_window(const struct load *load, struct traffic traffic, int peer)
{
    MPI_Request requests[2 * SMALL_WINDOW], *request = requests;
    bool sends = traffic.both_ways || rank == 0, receives = traffic.both_ways || rank == 1;
    if (receives)
        for (int i = 0; i < load->count; i++)
            MPI_Irecv(incoming(load, i), traffic.elements, traffic.type, peer, TAG_DATA, MPI_COMM_WORLD, request++);
    if (sends) {
        before_sending(load);
        for (int i = 0; i < load->count; i++)
            MPI_Isend(outgoing(load, i), traffic.elements, traffic.type, peer, TAG_DATA, MPI_COMM_WORLD, request++);
    }
    wait_all(request - requests, requests);
    if (receives)
        after_receiving(load, peer);
    (rank == 0 ? await_signal : signal_to)(peer);
}

static struct timing windows(struct load *load, long iterations, struct traffic traffic)
{
    int peer = only_peer();
    double start = start_together();
    for (long i = 0; i < iterations; i++, next_payload(load)) {
        /* Mapping pages is not the library's cost, but learning that the old ones are gone is. */
        if (traffic.fresh_buffers) {
            load_unmap(load);
            double pause = now();
            load_map(load);
            start += start_together() - pause;
        }
        one_window(load, traffic, peer);
    }
    return (struct timing) {now() - start, iterations * load->count * (traffic.both_ways ? 2 : 1)};
}

static struct timing stream(struct load *load, long iterations)
{
    return windows(load, iterations, (struct traffic) {.type = MPI_BYTE, .elements = load->size});
}

static struct timing exchange(struct load *load, long iterations)
{
    return windows(load, iterations, (struct traffic) {MPI_BYTE, load->size, .both_ways = true});
}

static struct timing fresh(struct load *load, long iterations)
{
    return windows(load, iterations, (struct traffic) {MPI_BYTE, load->size, .fresh_buffers = true});
}

static struct timing strided(struct load *load, long iterations)
{
    MPI_Datatype blocks;
    MPI_Type_vector(load->size / BLOCK, BLOCK, STRIDE, MPI_BYTE, &blocks);
    MPI_Type_commit(&blocks);
    struct timing timing = windows(load, iterations, (struct traffic) {.type = blocks, .elements = 1});
    MPI_Type_free(&blocks);
    return timing;
}

static void receive_one_by_one(const struct load *load, int peer)
{
    for (int i = 0; i < load->count; i++)
        MPI_Recv(incoming(load, i), load->size, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static struct timing blocking(struct load *load, long iterations)
{
    int peer = only_peer();
    double start = start_together();
    for (long i = 0; i < iterations; i++, next_payload(load))
        if (rank == 0) {
            before_sending(load);
            for (int k = 0; k < load->count; k++)
                MPI_Send(outgoing(load, k), load->size, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD);
            await_signal(peer);
        } else {
            receive_one_by_one(load, peer);
            after_receiving(load, peer);
            signal_to(peer);
        }
    return (struct timing) {now() - start, iterations * load->count};
}

static struct timing halo(struct load *load, long iterations)
{
    int peer = only_peer();
    double start = start_together();
    for (long i = 0; i < iterations; i++, next_payload(load)) {
        MPI_Request requests[2 * HALO_FACES], *request = requests;
        before_sending(load);
        for (int face = 0; face < HALO_FACES; face++)
            MPI_Irecv(incoming(load, face), load->size, MPI_BYTE, peer, TAG_DATA + face, MPI_COMM_WORLD, request++);
        for (int face = 0; face < HALO_FACES; face++)
            MPI_Isend(outgoing(load, face), load->size, MPI_BYTE, peer, TAG_DATA + face, MPI_COMM_WORLD, request++);
        wait_all(2 * HALO_FACES, requests);
        after_receiving(load, peer);
    }
    return (struct timing) {now() - start, iterations};
}

/* A message that waits for its sender's next call to MPI is this late. */
static const double COMPUTING = 0.01;

/* Sends a burst to rank 0, computes, and only then says when the last send began. */
static void send_burst_and_compute(const struct load *load, bool blocks)
{
    MPI_Request requests[SMALL_WINDOW];
    double last_began = 0;
    before_sending(load);
    await_signal(0);
    for (int i = 0; i < load->count; i++) {
        if (i == load->count - 1)
            last_began = now();
        if (blocks)
            MPI_Send(outgoing(load, i), load->size, MPI_BYTE, 0, TAG_DATA, MPI_COMM_WORLD);
        else
            MPI_Isend(outgoing(load, i), load->size, MPI_BYTE, 0, TAG_DATA, MPI_COMM_WORLD, &requests[i]);
    }
    for (double start = now(); now() - start < COMPUTING;) {
    }
    if (!blocks)
        wait_all(load->count, requests);
    MPI_Send(&last_began, 1, MPI_DOUBLE, 0, TAG_SIGNAL, MPI_COMM_WORLD);
}

/* Returns the last message's delay. Both ranks are on one machine, and so read one clock. */
static double receive_burst(const struct load *load)
{
    signal_to(1);
    receive_one_by_one(load, 1);
    double last_began, arrived = now();
    MPI_Recv(&last_began, 1, MPI_DOUBLE, 1, TAG_SIGNAL, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    after_receiving(load, 1);
    return arrived - last_began;
}

static struct timing bursts(struct load *load, long iterations, bool blocks)
{
    int peer = only_peer();
    struct timing timing = {.operations = iterations};
    for (long i = 0; i < iterations; i++, next_payload(load))
        if (peer == 1)
            timing.seconds += receive_burst(load);
        else
            send_burst_and_compute(load, blocks);
    return timing;
}

static struct timing last_send(struct load *load, long iterations) { return bursts(load, iterations, true); }

static struct timing last_isend(struct load *load, long iterations) { return bursts(load, iterations, false); }

static void receive_queue(const struct load *load, MPI_Request *requests, bool posted_first, int source)
{
    if (!posted_first) {
        signal_to(1);
        await_signal(1);
    }
    for (int i = 0; i < load->count; i++)
        MPI_Irecv(incoming(load, i), load->size, MPI_BYTE, source, TAG_DATA + i, MPI_COMM_WORLD, &requests[i]);
    if (posted_first)
        signal_to(1);
    wait_all(load->count, requests);
    after_receiving(load, 1);
}

static void send_queue(const struct load *load, MPI_Request *requests, bool posted_first)
{
    before_sending(load);
    await_signal(0);
    for (int i = load->count - 1; i >= 0; i--)
        MPI_Isend(outgoing(load, i), load->size, MPI_BYTE, 0, TAG_DATA + i, MPI_COMM_WORLD, &requests[i]);
    if (!posted_first)
        signal_to(0);
    wait_all(load->count, requests);
}

/* Sends and receives go in opposite orders, so each match is with the far end of a list. */
static struct timing deep_queue(struct load *load, long iterations, bool posted_first, int source)
{
    int *largest_tag, found, peer = only_peer();
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &largest_tag, &found);
    if (load->count > *largest_tag)
        fail("this MPI has tags for only %d messages", *largest_tag);
    MPI_Request *requests = malloc(load->count * sizeof *requests);
    if (!requests)
        fail("no memory for %d requests", load->count);

    double start = start_together();
    for (long i = 0; i < iterations; i++, next_payload(load))
        if (peer == 1)
            receive_queue(load, requests, posted_first, source);
        else
            send_queue(load, requests, posted_first);
    struct timing timing = {now() - start, iterations * load->count};
    free(requests);
    return timing;
}

static struct timing posted(struct load *load, long iterations) { return deep_queue(load, iterations, true, 1); }

static struct timing unexpected(struct load *load, long iterations) { return deep_queue(load, iterations, false, 1); }

static struct timing posted_any(struct load *load, long iterations)
{
    return deep_queue(load, iterations, true, MPI_ANY_SOURCE);
}

static struct timing unexpected_any(struct load *load, long iterations)
{
    return deep_queue(load, iterations, false, MPI_ANY_SOURCE);
}

static struct timing allreduce(struct load *load, long iterations)
{
    if (load->size % sizeof(uint64_t))
        fail("allreduce needs a multiple of %zu bytes", sizeof(uint64_t));
    int count = load->size / sizeof(uint64_t);
    uint64_t *terms = (uint64_t *) load->out, *sums = (uint64_t *) load->in;
    double start = start_together();
    for (long i = 0; i < iterations; i++, next_payload(load)) {
        for (int k = 0; verifying && k < count; k++)
            terms[k] = (load->serial + k + 1) * (rank + 1);
        MPI_Allreduce(terms, sums, count, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        for (int k = 0; verifying && k < count; k++)
            if (sums[k] != (load->serial + k + 1) * ranks * (ranks + 1) / 2)
                fail("wrong payload: sum %d of an allreduce, on rank %d", k, rank);
    }
    return (struct timing) {now() - start, iterations};
}

static void sleep_for(double seconds)
{
    struct timespec left = {(time_t) seconds, (long) ((seconds - (time_t) seconds) * 1e9)};
    while (nanosleep(&left, &left) != 0) {
    }
}

static const double NAP = 0.05, SETTLING = 0.3, POLLING = 0.2;

/* Hundreds of ranks that spin on two cores would take minutes to connect. */
static void wait_drowsily(MPI_Request *request)
{
    for (int done = 0, tries = 1; MPI_Test(request, &done, MPI_STATUS_IGNORE), !done; tries++)
        if (tries % 32 == 0)
            sleep_for(NAP);
}

/* Greets rank 0, which answers when it has heard from all, and then stays out of MPI while it polls. */
static void connect_and_sleep(struct load *load)
{
    MPI_Request request;
    before_sending(load);
    MPI_Isend(outgoing(load, rank - 1), load->size, MPI_BYTE, 0, TAG_DATA, MPI_COMM_WORLD, &request);
    wait_drowsily(&request);
    MPI_Irecv(NULL, 0, MPI_BYTE, 0, TAG_SIGNAL, MPI_COMM_WORLD, &request);
    wait_drowsily(&request);
    sleep_for(2 * SETTLING + POLLING);
}

static struct timing idle(struct load *load, long iterations)
{
    (void) iterations;
    if (ranks != load->count + 1)
        fail("idle:%d needs %d ranks, not %d", load->count, load->count + 1, ranks);
    struct timing timing = {0, 0};
    if (rank != 0) {
        connect_and_sleep(load);
        return timing;
    }
    for (int peer = 1; peer < ranks; peer++) {
        struct load greeting = {load->size, load->extent, 1, NULL, incoming(load, peer - 1), peer - 1};
        MPI_Recv(greeting.in, load->size, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        after_receiving(&greeting, peer);
    }
    for (int peer = 1; peer < ranks; peer++)
        signal_to(peer);
    sleep_for(SETTLING);

    for (double start = now(); timing.seconds < POLLING; timing.seconds = now() - start)
        for (int i = 0, found; i < 100; i++, timing.operations++)
            MPI_Iprobe(1, TAG_DATA, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    return timing;
}

static double processor_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Works for long enough to move 16 MiB, by this thread's own clock, and says how long that is. */
static double compute(void)
{
    double seconds = getenv("FERRY_GUEST") ? 0.5 : 0.02;
    for (double start = processor_seconds(); processor_seconds() - start < seconds;)
        for (volatile int step = 0; step < 2000; step++) {
        }
    return seconds;
}

/* What a message adds to the time of the ranks that compute meanwhile: in MPI, or lost to another thread. */
static struct timing overlap(struct load *load, long iterations, bool sender_computes, bool receiver_computes)
{
    int peer = only_peer();
    struct timing timing = {0, iterations};
    for (long i = 0; i < iterations; i++, next_payload(load)) {
        MPI_Request request;
        before_sending(load);
        double start = start_together(), longest;
        if (rank == 0)
            MPI_Isend(load->out, load->size, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD, &request);
        else
            MPI_Irecv(load->in, load->size, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD, &request);
        double work = (rank == 0 ? sender_computes : receiver_computes) ? compute() : 0;
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        double added = work ? now() - start - work : 0;
        if (rank == 1)
            after_receiving(load, peer);
        MPI_Allreduce(&added, &longest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        timing.seconds += longest;
    }
    return timing;
}

static struct timing overlap_send(struct load *load, long iterations) { return overlap(load, iterations, true, false); }
static struct timing overlap_recv(struct load *load, long iterations) { return overlap(load, iterations, false, true); }
static struct timing overlap_both(struct load *load, long iterations) { return overlap(load, iterations, true, true); }

static int by_value(const void *one, const void *other)
{
    return (*(const double *) one > *(const double *) other) - (*(const double *) one < *(const double *) other);
}

/* Rank 0 times synchronous sends, a millisecond apart, to a rank that has posted their receives and computes. */
static struct timing answer(struct load *load, long iterations, int percentile)
{
    int peer = only_peer(), count = load->count;
    double times[count];
    MPI_Request requests[count];
    struct timing timing = {0, iterations};
    for (long i = 0; i < iterations && rank == 1; i++, next_payload(load)) {
        for (int k = 0; k < count; k++)
            MPI_Irecv(incoming(load, k), load->size, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD, &requests[k]);
        start_together();
        for (int done = 0; !done; MPI_Test(&requests[count - 1], &done, MPI_STATUS_IGNORE))
            compute();
        wait_all(count, requests);
        after_receiving(load, peer);
    }
    for (long i = 0; i < iterations && rank == 0; i++, next_payload(load)) {
        before_sending(load);
        start_together();
        for (int k = 0; k < count; k++) {
            sleep_for(0.001);
            double start = now();
            MPI_Ssend(outgoing(load, k), load->size, MPI_BYTE, peer, TAG_DATA, MPI_COMM_WORLD);
            times[k] = now() - start;
        }
        qsort(times, count, sizeof *times, by_value);
        timing.seconds += times[(count - 1) * percentile / 100];
    }
    return timing;
}

static struct timing answer_median(struct load *load, long iterations) { return answer(load, iterations, 50); }
static struct timing answer_99(struct load *load, long iterations) { return answer(load, iterations, 99); }

const struct bench_case CASES[] = {
    {"pingpong", "a message of NUMBER bytes goes there and back; each way is an operation", ONE_MESSAGE, ping_pong},
    {"stream", "windows of 64 small or 8 large nonblocking sends, each acknowledged", WINDOW, stream},
    {"exchange", "such windows in both directions at once", WINDOW, exchange},
    {"fresh", "like stream, but every window has newly mapped buffers", WINDOW, fresh},
    {"strided", "like stream, in blocks of 256 bytes that lie 512 apart at both ends", STRIDED_WINDOW, strided},
    {"blocking", "like stream, with MPI_Send and MPI_Recv", WINDOW, blocking},
    {"halo", "six messages of NUMBER bytes go each way at once; all twelve are an operation", HALO, halo},
    {"last-send", "the delay of a window's last MPI_Send, when the sender then computes for 10 ms", BURST, last_send},
    {"last-isend", "the same for MPI_Isend, which is waited for after computing", BURST, last_isend},
    {"overlap-send", "what a message of NUMBER bytes adds to 20 ms of its sender's work", OVERLAP, overlap_send},
    {"overlap-recv", "the same for its receiver", OVERLAP, overlap_recv},
    {"overlap-both", "the same when both compute", OVERLAP, overlap_both},
    {"answer", "the median of NUMBER synchronous sends to a rank that tests every 20 ms", QUESTIONS, answer_median},
    {"answer-tail", "their 99th percentile", QUESTIONS, answer_99},
    {"posted", "NUMBER receives are posted, and then matched in reverse order", QUEUE, posted},
    {"unexpected", "NUMBER messages arrive, and are then received in reverse order", QUEUE, unexpected},
    {"posted-any", "like posted, from any source", QUEUE, posted_any},
    {"unexpected-any", "like unexpected, from any source", QUEUE, unexpected_any},
    ONE_SIDED_CASES(LIST_ONE_SIDED)
    {"allreduce", "a sum of NUMBER bytes over any number of ranks", ONE_MESSAGE, allreduce},
    {"idle", "MPI_Iprobe finds nothing for 0.2 s, while NUMBER connected peers sleep", PEERS, idle},
    {NULL, NULL, 0, NULL},
};
