/* Contiguous messages from rank 0 to rank 1: every send mode, at the sizes where the protocol changes. */
#include "payloads.h"
#include "signals.h"

/* The buffers of verbs, its eager limit, the buffers of TCP, and its eager limit. */
static const int EDGES[] = { 8 * KiB, 16 * KiB, 128 * KiB, 256 * KiB };

enum mode { SEND, SSEND, BSEND, ISEND, ISSEND, IBSEND, PERSISTENT, RSEND, IRSEND, MODES };
enum arrival { EXPECTED, UNEXPECTED };
enum { GUARD = 64 };

static void send_in_mode(enum mode mode, const void *buffer, int bytes, int tag)
{
    MPI_Request request = MPI_REQUEST_NULL;
    int room = bytes + MPI_BSEND_OVERHEAD;
    bool buffered = mode == BSEND || mode == IBSEND;
    if (buffered)
        MPI_Buffer_attach(allocate(room), room);
#define MESSAGE buffer, bytes, MPI_BYTE, 1, tag, WORLD
    switch (mode) {
        case SEND: MPI_Send(MESSAGE); break;
        case SSEND: MPI_Ssend(MESSAGE); break;
        case BSEND: MPI_Bsend(MESSAGE); break;
        case RSEND: MPI_Rsend(MESSAGE); break;
        case ISEND: MPI_Isend(MESSAGE, &request); break;
        case ISSEND: MPI_Issend(MESSAGE, &request); break;
        case IBSEND: MPI_Ibsend(MESSAGE, &request); break;
        case IRSEND: MPI_Irsend(MESSAGE, &request); break;
        default: MPI_Send_init(MESSAGE, &request); MPI_Start(&request);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (mode == PERSISTENT)
        MPI_Request_free(&request);
    if (buffered) {
        void *attached;
        MPI_Buffer_detach(&attached, &room);
        free(attached);
    }
}

/* One message of `bytes` into a receive with `room`, between guards. */
static void transfer(enum mode mode, enum arrival arrival, int bytes, int room)
{
    static int tag;
    tag++;
    if (rank == 0) {
        void *buffer = payload(bytes, tag);
        if (arrival == EXPECTED)
            hear(1);
        send_in_mode(mode, buffer, bytes, tag);
        /* A finished send no longer needs its buffer. */
        explicit_bzero(buffer, bytes);
        free(buffer);
    } else if (rank == 1) {
        char *guarded = blank(room + 2 * GUARD), *buffer = guarded + GUARD;
        MPI_Request request;
        MPI_Status status;
        if (arrival == UNEXPECTED) {
            MPI_Probe(0, tag, WORLD, &status);
            CHECK_STATUS(status, 0, tag, bytes);
        }
        MPI_Irecv(buffer, room, MPI_BYTE, 0, tag, WORLD, &request);
        if (arrival == EXPECTED)
            tell(0);
        int outcome = error_class(MPI_Wait(&request, &status));
        int kept = bytes < room ? bytes : room;
        CHECK_EQ(outcome, bytes > room ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
        CHECK_STATUS(status, 0, tag, kept);
        VERIFY(buffer, kept, tag);
        CHECK_THAT(is_blank(guarded, GUARD) && is_blank(buffer + kept, room - kept + GUARD),
                   "%d bytes into %d wrote outside the message", bytes, room);
        free(guarded);
    }
}

static void in_every_mode(int bytes)
{
    for (enum mode mode = 0; mode < MODES; mode++) {
        transfer(mode, EXPECTED, bytes, bytes);
        if (mode != RSEND && mode != IRSEND)
            transfer(mode, UNEXPECTED, bytes, bytes);
    }
}

static void modes(void)
{
    in_every_mode(0);
    in_every_mode(1);
    for (int i = 0; i < COUNT_OF(EDGES); i++)
        for (int step = -1; step <= 1; step++)
            in_every_mode(EDGES[i] + step);
}

/* A header of unknown length moves each edge, so try every size that could be the last to fit. */
static void every_size_near_an_edge(void)
{
    for (int bytes = 0; bytes <= 1100; bytes++)
        transfer(SEND, UNEXPECTED, bytes, bytes);
    for (int header = 0; header <= 72; header++) {
        transfer(ISEND, header % 2, 8 * KiB - header, 8 * KiB);
        transfer(ISEND, header % 2, 128 * KiB - header, 128 * KiB);
    }
}

static void truncation(void)
{
    const int sizes[] = { 1, SMALL, 12 * KiB, 200 * KiB, LARGE };
    MPI_Comm_set_errhandler(WORLD, rank == 1 ? MPI_ERRORS_RETURN : MPI_ERRORS_ARE_FATAL);
    for (int i = 0; i < COUNT_OF(sizes); i++)
        for (enum arrival arrival = EXPECTED; arrival <= UNEXPECTED; arrival++) {
            transfer(SEND, arrival, sizes[i], 0);
            transfer(SSEND, arrival, sizes[i], sizes[i] / 3);
            transfer(ISEND, arrival, sizes[i], sizes[i] - 1);
            /* The bytes that were cut must not be taken for the next message. */
            transfer(SEND, arrival, sizes[i], sizes[i] + LARGE);
        }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void null_buffers(void)
{
    MPI_Datatype empty;
    MPI_Status status;
    MPI_Type_vector(0, 1, 2, MPI_INT, &empty);
    MPI_Type_commit(&empty);
    if (rank == 0) {
        MPI_Ssend(NULL, 0, MPI_INT, 1, 1, WORLD);
        MPI_Send(&status, 5, empty, 1, 2, WORLD);
    } else if (rank == 1) {
        MPI_Recv(&(int) { 0 }, 5, empty, 0, 1, WORLD, &status);
        CHECK_STATUS(status, 0, 1, 0);
        MPI_Recv(NULL, 0, MPI_INT, 0, 2, WORLD, &status);
        CHECK_STATUS(status, 0, 2, 0);
    }
    MPI_Type_free(&empty);
}

static void synchronous_send_waits_for_its_receive(void)
{
    for (int bytes = 0; bytes <= SMALL; bytes += SMALL) {
        if (rank == 0) {
            struct outgoing send = start_payload(MPI_Issend, bytes, 1, 1, WORLD);
            hear(1);
            CHECK(!is_complete(send.request));
            tell(1);
            finish(&send);
        } else if (rank == 1) {
            MPI_Probe(0, 1, WORLD, MPI_STATUS_IGNORE);
            tell(0);
            hear(0);
            receive_payload(bytes, 0, 1, WORLD);
        }
    }
}

static void both_ways_at_once(void)
{
    for (int i = 0; i < COUNT_OF(EDGES); i++)
        exchange_with_all(WORLD, EDGES[i]);
    exchange_with_all(WORLD, 3 * MiB + 1);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(modes), SCENARIO(every_size_near_an_edge), SCENARIO(truncation),
                         SCENARIO(null_buffers), SCENARIO(synchronous_send_waits_for_its_receive),
                         SCENARIO(both_ways_at_once));
}
