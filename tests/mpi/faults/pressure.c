/* Traffic that exhausts buffers, credits or patience. */
#include "faults.h"

#include <pthread.h>

/* Messages with consecutive seeds, side by side in one buffer. */
struct batch {
    int count;
    size_t bytes;
    char *data;
    MPI_Request *requests;
};

static struct batch new_batch(int count, size_t bytes)
{
    return (struct batch) { count, bytes, allocate(count * bytes), allocate(count * sizeof(MPI_Request)) };
}

static struct batch start_sends(int count, size_t bytes, int peer, int tag)
{
    struct batch batch = new_batch(count, bytes);
    for (int i = 0; i < count; i++) {
        fill(batch.data + i * bytes, bytes, i);
        MPI_Isend(batch.data + i * bytes, bytes, MPI_BYTE, peer, tag, WORLD, &batch.requests[i]);
    }
    return batch;
}

static void finish(struct batch batch)
{
    for (int i = 0; i < batch.count; i++)
        MPI_Wait(&batch.requests[i], MPI_STATUS_IGNORE);
    free(batch.data);
    free(batch.requests);
}

static void receive_in_order(int count, size_t bytes, int peer, int tag)
{
    char *buffer = allocate(bytes);
    for (int i = 0; i < count; i++) {
        MPI_Recv(buffer, bytes, MPI_BYTE, peer, tag, WORLD, MPI_STATUS_IGNORE);
        VERIFY(buffer, bytes, i);
    }
    free(buffer);
}

/* Rank 1 makes no MPI call for the given seconds, while rank 0 sends more than any buffer holds. */
static void sleep_under_stream(void)
{
    enum { COUNT = 2000, BYTES = 4000 };
    if (rank == 0) {
        struct batch small = start_sends(COUNT, BYTES, 1, 1), large = start_sends(2, LARGE, 1, 2);
        finish(small);
        finish(large);
    } else {
        sleep(number_argument(0));
        receive_in_order(COUNT, BYTES, 0, 1);
        receive_in_order(2, LARGE, 0, 2);
    }
}

static void sleep_before_connecting(void)
{
    CHECK_EQ(connections(), 0);
    sleep_under_stream();
}

static void sleep_when_connected(void)
{
    for (int i = 0; i < 100; i++)
        swap_with(!rank, 8, WORLD);
    sleep_under_stream();
}

static void starved_match(void)
{
    enum { SMALL = 600, BYTES = 8000, OFFERS = 80 };
    if (rank == 0) {
        struct batch small = start_sends(SMALL, BYTES, 1, 1), large = start_sends(OFFERS, 260 * KiB, 1, 2);
        finish(start_sends(1, LARGE, 1, 3));
        finish(small);
        finish(large);
    } else {
        receive_in_order(1, LARGE, 0, 3);
        CHECK_EQ(pvar("ferry_unexpected_depth"), SMALL + OFFERS);
        receive_in_order(OFFERS, 260 * KiB, 0, 2);
        receive_in_order(SMALL, BYTES, 0, 1);
    }
}

static void many_pending(void)
{
    enum { COUNT = 20000, BYTES = 100 };
    struct batch sends = start_sends(COUNT, BYTES, !rank, 1);
    receive_in_order(COUNT, BYTES, !rank, 1);
    finish(sends);
}

/* Every rank floods rank 0, which matches nothing until all has arrived. Arguments: messages from each
 * rank in a round, and rounds. */
static void flood(void)
{
    enum { BYTES = 1000, OVERHEAD = 128, SLACK = 16 * KiB };
    int count = number_argument(0), rounds = number_argument(1);
    long long pinned = 0, at_rest = 0, flooding = (long long) count * (ranks - 1);
    for (int round = 0; round < rounds; round++) {
        if (rank > 0) {
            finish(start_sends(count, BYTES, 0, 1));
            MPI_Recv(NULL, 0, MPI_BYTE, 0, 2, WORLD, MPI_STATUS_IGNORE);
            continue;
        }
        while (pvar("ferry_unexpected_depth") < flooding)
            make_progress();
        long long flooded = ferry_memory(), pinned_now = pvar("ferry_pinned_bytes");
        for (int peer = 1; peer < ranks; peer++)
            receive_in_order(count, BYTES, peer, 1);
        if (round == 0) {
            pinned = pinned_now;
            at_rest = ferry_memory();
        }
        CHECK_EQ(pinned_now, pinned);
        CHECK_IS(flooded - at_rest, <=, flooding * (BYTES + OVERHEAD) + SLACK);
        CHECK_IS(ferry_memory(), <=, at_rest + SLACK);
        for (int peer = 1; peer < ranks; peer++)
            MPI_Send(NULL, 0, MPI_BYTE, peer, 2, WORLD);
    }
}

/* The payload is made of blocks, each with its own seed, which lie `stride` apart. */
#define BLOCK (64 * KiB)

static MPI_Datatype blocks_type(size_t bytes, size_t stride)
{
    MPI_Datatype whole_blocks, type;
    MPI_Type_create_hvector(bytes / BLOCK, BLOCK, stride, MPI_BYTE, &whole_blocks);
    MPI_Type_create_struct(2, (int[]) { 1, bytes % BLOCK }, (MPI_Aint[]) { 0, bytes / BLOCK * stride },
                           (MPI_Datatype[]) { whole_blocks, MPI_BYTE }, &type);
    MPI_Type_commit(&type);
    MPI_Type_free(&whole_blocks);
    return type;
}

static void move_large(size_t bytes, size_t stride)
{
    size_t blocks = bytes / BLOCK + 1;
    char *buffer = private_pages(blocks * stride);
    MPI_Datatype strided = blocks_type(bytes, stride), type = stride == BLOCK ? MPI_BYTE : strided;
    MPI_Count count = stride == BLOCK ? bytes : 1, received;
    MPI_Status status;
    if (rank == 0) {
        for (size_t i = 0; i < blocks; i++)
            fill(buffer + i * stride, stride, i);
        MPI_Send_c(buffer, count, type, 1, 0, WORLD);
    } else {
        MPI_Recv_c(buffer, count, type, 0, 0, WORLD, &status);
        MPI_Get_elements_x(&status, MPI_BYTE, &received);
        CHECK_EQ(received, bytes);
        for (size_t i = 0; i < blocks; i++) {
            size_t used = i + 1 < blocks ? BLOCK : bytes % BLOCK;
            VERIFY(buffer + i * stride, used, i);
            for (size_t gap = used; gap < stride; gap++)
                CHECK_EQ(buffer[i * stride + gap], 0);
        }
    }
    MPI_Type_free(&strided);
    SYSTEM(munmap(buffer, blocks * stride));
}

static void large_contiguous(void) { move_large(number_argument(0), BLOCK); }
static void large_strided(void) { move_large(number_argument(0), BLOCK + 24); }

static void *mix_operations(void *own_communicator)
{
    const size_t sizes[] = { 8, 3000, 40 * KiB, LARGE };
    for (int round = 0; round < 12; round++) {
        MPI_Comm copy;
        MPI_Comm_dup(*(MPI_Comm *) own_communicator, &copy);
        swap_with(!rank, sizes[round % COUNT_OF(sizes)], copy);
        MPI_Comm_free(&copy);
    }
    return NULL;
}

/* The main thread waits in a receive all the while, which must not hold the others up. */
static void *mix_in_threads(void *communicators)
{
    pthread_t workers[4];
    for (int i = 0; i < COUNT_OF(workers); i++)
        CHECK_EQ(pthread_create(&workers[i], NULL, mix_operations, (MPI_Comm *) communicators + i), 0);
    for (int i = 0; i < COUNT_OF(workers); i++)
        CHECK_EQ(pthread_join(workers[i], NULL), 0);
    finish(start_sends(1, 8, !rank, 1));
    return NULL;
}

static void threads(void)
{
    MPI_Comm communicators[4];
    pthread_t mixer;
    for (int i = 0; i < COUNT_OF(communicators); i++)
        MPI_Comm_dup(WORLD, &communicators[i]);
    CHECK_EQ(pthread_create(&mixer, NULL, mix_in_threads, communicators), 0);
    receive_in_order(1, 8, !rank, 1);
    CHECK_EQ(pthread_join(mixer, NULL), 0);
    for (int i = 0; i < COUNT_OF(communicators); i++)
        MPI_Comm_free(&communicators[i]);
}

/* Prints processor time, which other work on the machine does not inflate. */
static void allreduces(void)
{
    int count = number_argument(0), sum;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    clock_t start = clock();
    for (int i = 0; i < count; i++) {
        MPI_Allreduce(&(int) { rank + i }, &sum, 1, MPI_INT, MPI_SUM, WORLD);
        CHECK_EQ(sum, ranks * (ranks - 1) / 2 + ranks * i);
    }
    printf("processor time per allreduce: %.0f us\n", 1e6 * (clock() - start) / CLOCKS_PER_SEC / count);
}

int main(int argc, char **argv)
{
    int provided;
    if (argc > 1 && strstr(argv[1], "threads")) {
        MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
        CHECK_EQ(provided, MPI_THREAD_MULTIPLE);
    }
    return RUN_SCENARIOS(argc, argv, SCENARIO(sleep_before_connecting), SCENARIO(sleep_when_connected),
                         SCENARIO(starved_match), SCENARIO(many_pending), SCENARIO(flood),
                         SCENARIO(large_contiguous), SCENARIO(large_strided), SCENARIO(threads),
                         SCENARIO(allreduces));
}
