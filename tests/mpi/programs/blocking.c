/* A short blocking receive looks at its sender alone, with no request. MPI's rules hold all the same. */

#include "signals.h"

enum { BURSTS = 10, BURST = 4, ROOM = 64 };

/* Rank 0 sends a message of `8 * tag` bytes for each tag, and rank 1 goes on once all have been sent. */
static void send_tags(int count, const int tags[])
{
    char data[2 * ROOM];
    if (rank == 1) {
        tell(0);
        await("sent");
    } else if (rank == 0) {
        hear(1);
        for (int i = 0; i < count; i++) {
            fill(data, 8 * tags[i], i);
            MPI_Send(data, 8 * tags[i], MPI_BYTE, 1, tags[i], WORLD);
        }
        announce("sent");
    }
}

static void expect(int pattern, int tag, int position)
{
    char data[ROOM];
    MPI_Status status;
    memset(&status, 0xff, sizeof status);
    CHECK_EQ(MPI_Recv(data, ROOM, MPI_BYTE, 0, pattern, WORLD, &status), MPI_SUCCESS);
    int count, is_cancelled;
    MPI_Get_count(&status, MPI_BYTE, &count);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(status.MPI_SOURCE == 0 && status.MPI_TAG == tag && count == 8 * tag && !is_cancelled);
    VERIFY(data, count, position);
}

/* A round of progress would put all but the first of each burst in the queue. */
static void bursts(void)
{
    long long before = pvar("ferry_unexpected_total");
    for (int burst = 0; burst < BURSTS; burst++) {
        send_tags(BURST, (int[]) { 0, 1, 2, 8 });
        for (int i = 0; rank == 1 && i < BURST; i++)
            expect(burst % 2 ? MPI_ANY_TAG : i < 3 ? i : 8, i < 3 ? i : 8, i);
    }
    if (rank == 1)
        printf("queued %lld of %d\n", pvar("ferry_unexpected_total") - before, BURSTS * BURST);
}

static void out_of_order(void)
{
    send_tags(4, (int[]) { 1, 2, 3, 2 });
    if (rank == 1) {
        expect(1, 1, 0);
        expect(3, 3, 2);
        expect(2, 2, 1);
        expect(2, 2, 3);
    }
}

static void behind_a_posted_receive(void)
{
    for (int source = 0; source < 2; source++) {
        char first[ROOM];
        MPI_Request request;
        send_tags(2, (int[]) { 1, 1 });
        if (rank == 1) {
            MPI_Irecv(first, ROOM, MPI_BYTE, source ? MPI_ANY_SOURCE : 0, 1, WORLD, &request);
            expect(1, 1, 1);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            VERIFY(first, 8, 0);
        }
    }
}

static void truncation(void)
{
    char data[ROOM + 1] = { 0 };
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    send_tags(2, (int[]) { 9, 1 });
    if (rank == 1) {
        CHECK_EQ(error_class(MPI_Recv(data, ROOM, MPI_BYTE, 0, 9, WORLD, MPI_STATUS_IGNORE)), MPI_ERR_TRUNCATE);
        CHECK_EQ(data[ROOM], 0);
        expect(1, 1, 1);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Two ranks do nothing but bounce a word, until a third has written into the memory of one. */
static void others_are_served(void)
{
    volatile int exposed = 0;
    int word = 0;
    MPI_Win window;
    MPI_Win_create((void *) &exposed, sizeof exposed, 1, MPI_INFO_NULL, WORLD, &window);
    if (rank == 2) {
        await("bouncing");
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        MPI_Put(&(int) { 1 }, 1, MPI_INT, 1, 0, 1, MPI_INT, window);
        MPI_Win_unlock(1, window);
    }
    double start = now();
    for (int trip = 0; rank < 2 && !word; trip++) {
        CHECK_THAT(now() - start < 30, "the third rank was never served");
        if (rank == 0) {
            MPI_Send(&word, 1, MPI_INT, 1, 0, WORLD);
            MPI_Recv(&word, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
        } else {
            MPI_Recv(&word, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
            word = exposed;
            MPI_Send(&word, 1, MPI_INT, 0, 0, WORLD);
        }
        if (rank == 0 && trip == 40)
            announce("bouncing");
    }
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(bursts), SCENARIO(out_of_order), SCENARIO(behind_a_posted_receive),
                         SCENARIO(truncation), SCENARIO(others_are_served));
}
