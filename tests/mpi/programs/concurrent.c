/* Several threads of each rank exchange messages at once, from their first contact on. The argument is how many each. */
#include <pthread.h>

#include "payloads.h"

enum { THREADS = 4 };

static void receive_by_matched_probe(int bytes, int peer, int tag)
{
    void *buffer = blank(bytes);
    MPI_Message message;
    MPI_Mprobe(peer, tag, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(buffer, bytes, MPI_BYTE, &message, MPI_STATUS_IGNORE);
    VERIFY(buffer, bytes, tag);
    free(buffer);
}

static void *exchange(void *thread)
{
    int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
    for (int turn = 0; turn < atoi(arguments[0]); turn++) {
        int tag = THREADS * turn + (intptr_t) thread, bytes = turn % 50 == 49 ? LARGE : SMALL;
        struct outgoing send = start_payload(turn % 7 ? MPI_Isend : MPI_Issend, bytes, right, tag, WORLD);
        if (turn % 3)
            receive_payload(bytes, left, tag, WORLD);
        else
            receive_by_matched_probe(bytes, left, tag);
        finish(&send);
    }
    return NULL;
}

/* Any thread's poll may complete the send, while its owner is about to start it again. */
static void *restart(void *thread)
{
    enum { WORDS = 16 };
    int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks, tag = (intptr_t) thread;
    uint64_t sent[WORDS] = { 0 }, received[WORDS];
    MPI_Request requests[2];
    MPI_Ssend_init(sent, WORDS, MPI_UINT64_T, right, tag, WORLD, &requests[0]);
    MPI_Recv_init(received, WORDS, MPI_UINT64_T, left, tag, WORLD, &requests[1]);
    for (int turn = 0; turn < atoi(arguments[0]); turn++) {
        fill(sent, sizeof sent, turn);
        MPI_Startall(2, requests);
        for (int is_done = 0; !is_done;)
            MPI_Testall(2, requests, &is_done, (MPI_Status[2]) { 0 });
        VERIFY(received, sizeof received, turn);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
    return NULL;
}

static void in_threads(void *(*work)(void *))
{
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, work, (void *) i), 0);
    for (int i = 0; i < THREADS; i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
}

static void ring(void) { in_threads(exchange); }
static void restarts(void) { in_threads(restart); }

int main(int argc, char **argv)
{
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    CHECK_EQ(provided, MPI_THREAD_MULTIPLE);
    return RUN_SCENARIOS(argc, argv, SCENARIO(ring), SCENARIO(restarts));
}
