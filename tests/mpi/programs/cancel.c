/* Cancelling, between ranks 0 and 1. What was cancelled must leave no trace in either queue. */
#include "payloads.h"
#include "signals.h"

static const struct {
    immediate_send *send;
    int bytes;
} SENDS[] = { { MPI_Isend, 0 }, { MPI_Isend, SMALL }, { MPI_Isend, 12 * KiB }, { MPI_Issend, SMALL },
              { MPI_Isend, LARGE }, { MPI_Issend, LARGE } };

enum { FIRST_OPEN_SEND = 3 };

static bool was_cancelled(MPI_Status status)
{
    int cancelled;
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

static bool cancel(MPI_Request *request)
{
    MPI_Status status;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    return was_cancelled(status);
}

/* The cancelled receive is the middle one of three, and the message that it would have had goes on. */
static void unmatched_receives(void)
{
    for (int wild = 0; wild < 4; wild++) {
        if (rank == 0) {
            int values[3] = { -1, -1, -1 };
            MPI_Request requests[3];
            for (int i = 0; i < 3; i++)
                MPI_Irecv(&values[i], 1, MPI_INT, wild & 1 ? MPI_ANY_SOURCE : 1, wild & 2 ? MPI_ANY_TAG : 5,
                          WORLD, &requests[i]);
            CHECK(cancel(&requests[1]));
            tell(1);
            MPI_Waitall(3, requests, (MPI_Status[3]) { 0 });
            CHECK(values[0] == 0 && values[1] == -1 && values[2] == 1);
        } else if (rank == 1) {
            hear(0);
            for (int value = 0; value < 2; value++)
                MPI_Send(&value, 1, MPI_INT, 0, 5, WORLD);
        }
    }
}

static void null_peer(void)
{
    MPI_Request request;
    MPI_Irecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, WORLD, &request);
    CHECK(!cancel(&request));
}

static void persistent_receive(void)
{
    int value = -1;
    if (rank == 0) {
        MPI_Request request;
        MPI_Recv_init(&value, 1, MPI_INT, 1, 5, WORLD, &request);
        MPI_Start(&request);
        CHECK(cancel(&request));
        MPI_Start(&request);
        tell(1);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK_EQ(value, 1);
        MPI_Request_free(&request);
    } else if (rank == 1) {
        hear(0);
        MPI_Send(&rank, 1, MPI_INT, 0, 5, WORLD);
    }
}

/* The receive has matched, but a large payload has yet to move. */
static void matched_receives(void)
{
    for (int i = 0; i < 2 * COUNT_OF(SENDS); i++) {
        int bytes = SENDS[i / 2].bytes;
        if (rank == 0) {
            void *buffer = blank(bytes);
            MPI_Request request;
            MPI_Probe(1, i, WORLD, MPI_STATUS_IGNORE);
            MPI_Irecv(buffer, bytes, MPI_BYTE, i % 2 ? MPI_ANY_SOURCE : 1, i, WORLD, &request);
            CHECK(!cancel(&request));
            VERIFY(buffer, bytes, i);
            free(buffer);
        } else if (rank == 1) {
            struct outgoing send = start_payload(SENDS[i / 2].send, bytes, 0, i, WORLD);
            finish(&send);
        }
    }
}

/* The cancelled send lies between two with the same envelope, and only it may go. */
static void cancel_unmatched(int first_send)
{
    for (int i = 2 * first_send; i < 2 * COUNT_OF(SENDS); i++) {
        bool after_arrival = i % 2;
        if (rank == 0) {
            struct outgoing before = start_payload(MPI_Isend, 1, 1, i, WORLD);
            struct outgoing send = start_payload(SENDS[i / 2].send, SENDS[i / 2].bytes, 1, i, WORLD);
            struct outgoing after = start_payload(MPI_Isend, 2, 1, i, WORLD);
            if (after_arrival) {
                tell(1);
                hear(1);
            }
            MPI_Cancel(&send.request);
            CHECK_THAT(was_cancelled(finish(&send)), "case %d was not cancelled", i);
            tell(1);
            finish(&before);
            finish(&after);
        } else if (rank == 1) {
            if (after_arrival) {
                hear(0);
                tell(0);
            }
            hear(0);
            receive_payload(1, 0, i, WORLD);
            receive_payload(2, 0, i, WORLD);
            CHECK(!has_arrived(0, i, WORLD));
        }
    }
}

static void unmatched_sends(void) { cancel_unmatched(0); }

/* Only those that cannot complete unmatched. Under Open MPI a complete request is beyond cancelling. */
static void open_sends(void) { cancel_unmatched(FIRST_OPEN_SEND); }

/* A receive or a matched probe has the message already, so it must be delivered. */
static void matched_sends(void)
{
    for (int i = 0; i < 2 * COUNT_OF(SENDS); i++) {
        int bytes = SENDS[i / 2].bytes;
        bool only_probed = i % 2;
        if (rank == 0) {
            struct outgoing send = start_payload(SENDS[i / 2].send, bytes, 1, i, WORLD);
            hear(1);
            MPI_Cancel(&send.request);
            tell(1);
            CHECK_THAT(!was_cancelled(finish(&send)), "case %d was cancelled", i);
        } else if (rank == 1) {
            void *buffer = blank(bytes);
            MPI_Message message;
            if (only_probed)
                MPI_Mprobe(0, i, WORLD, &message, MPI_STATUS_IGNORE);
            else
                MPI_Recv(buffer, bytes, MPI_BYTE, 0, i, WORLD, MPI_STATUS_IGNORE);
            tell(0);
            hear(0);
            if (only_probed)
                MPI_Mrecv(buffer, bytes, MPI_BYTE, &message, MPI_STATUS_IGNORE);
            VERIFY(buffer, bytes, i);
            free(buffer);
        }
    }
}

/* Either may win, but both ranks must see the same winner. */
static void send_races_receive(void)
{
    for (int i = 0; i < 10 * COUNT_OF(SENDS); i++) {
        int bytes = SENDS[i / 10].bytes, cancelled;
        if (rank == 0) {
            struct outgoing send = start_payload(SENDS[i / 10].send, bytes, 1, i, WORLD);
            MPI_Cancel(&send.request);
            cancelled = was_cancelled(finish(&send));
            MPI_Ssend(&cancelled, 1, MPI_INT, 1, TOKEN_TAG, WORLD);
        } else if (rank == 1) {
            void *buffer = blank(bytes);
            MPI_Request request;
            for (int polls = 0; polls < i % 10 * 20; polls++)
                has_arrived(0, i, WORLD);
            MPI_Irecv(buffer, bytes, MPI_BYTE, 0, i, WORLD, &request);
            MPI_Recv(&cancelled, 1, MPI_INT, 0, TOKEN_TAG, WORLD, MPI_STATUS_IGNORE);
            CHECK_EQ(cancel(&request), cancelled);
            CHECK(cancelled ? is_blank(buffer, bytes) : first_difference(buffer, bytes, i) == (size_t) bytes);
            free(buffer);
        }
    }
}

/* The send still waits for its connection. This only tests that as a job's first traffic. */
static void first_contact(void)
{
    if (rank == 0) {
        struct outgoing send = start_payload(MPI_Isend, SMALL, 1, 1, WORLD);
        MPI_Cancel(&send.request);
        CHECK(was_cancelled(finish(&send)));
        tell(1);
    } else if (rank == 1) {
        hear(0);
        CHECK(!has_arrived(0, 1, WORLD));
    }
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(first_contact), SCENARIO(unmatched_receives), SCENARIO(null_peer),
                         SCENARIO(persistent_receive), SCENARIO(matched_receives), SCENARIO(unmatched_sends),
                         SCENARIO(open_sends), SCENARIO(matched_sends), SCENARIO(send_races_receive));
}
