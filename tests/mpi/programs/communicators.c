/* The life of communicators, on four ranks: ferry keeps its own queues for each context id. */
#include "payloads.h"
#include "signals.h"

/* Unequal groups in reverse order, whose context ids differ because one group has used up more. */
static void intercommunicator(void)
{
    bool is_alone = rank == 0;
    MPI_Comm group, spare, inter, copy, merged;
    MPI_Comm_split(WORLD, is_alone, -rank, &group);
    if (is_alone)
        MPI_Comm_dup(group, &spare);
    MPI_Intercomm_create(group, 0, WORLD, is_alone ? ranks - 1 : 0, 1, &inter);
    exchange_with_all(inter, SMALL);
    exchange_with_all(inter, LARGE);

    MPI_Comm_dup(inter, &copy);
    int me, sender, sum;
    MPI_Comm_rank(copy, &me);
    if (!is_alone)
        MPI_Ssend(&me, 1, MPI_INT, 0, 2, copy);
    for (int i = 1; is_alone && i < ranks; i++) {
        MPI_Message message;
        MPI_Status status;
        MPI_Mprobe(MPI_ANY_SOURCE, 2, copy, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(&sender, 1, MPI_INT, &message, &status);
        CHECK_STATUS(status, sender, 2, sizeof sender);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, copy);
    CHECK_EQ(sum, is_alone ? ranks * (ranks - 1) / 2 : 0);

    MPI_Intercomm_merge(inter, is_alone, &merged);
    exchange_with_all(merged, SMALL);
    MPI_Comm_free(&merged);
    MPI_Comm_free(&copy);
    MPI_Comm_free(&inter);
    if (is_alone)
        MPI_Comm_free(&spare);
    MPI_Comm_free(&group);
}

/* One rank dawdles, so the others finish making the communicator and send on it before it has. */
static void messages_before_their_communicator(void)
{
    for (int round = 0; round < 3 * ranks; round++) {
        MPI_Comm comm;
        MPI_Request request;
        MPI_Comm_idup(WORLD, &comm, &request);
        for (int done = 0; !done; MPI_Test(&request, &done, MPI_STATUS_IGNORE))
            if (rank == round % ranks)
                usleep(5000);
        exchange_with_all(comm, round < ranks ? LARGE : SMALL + round);
        MPI_Comm_free(&comm);
    }
}

/* MPICH hands out the lowest free id, so each round has the same one with its ranks elsewhere. */
static void reused_context_ids(void)
{
    for (int round = 0; round < 40; round++) {
        MPI_Comm comm;
        MPI_Request request;
        MPI_Comm_split(WORLD, 0, (rank + round) % ranks, &comm);
        exchange_with_all(comm, round);
        CHECK(!has_arrived(MPI_ANY_SOURCE, MPI_ANY_TAG, comm));
        MPI_Irecv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Comm_free(&comm);
    }
}

static void same_envelope_on_many_communicators(void)
{
    enum { COMMS = 20 };
    MPI_Comm comms[COMMS];
    struct outgoing sends[COMMS];
    for (int i = 0; i < COMMS; i++) {
        MPI_Comm_dup(WORLD, &comms[i]);
        sends[i] = start_payload(MPI_Isend, i, (rank + 1) % ranks, 0, comms[i]);
    }
    for (int i = COMMS - 1; i >= 0; i--)
        receive_payload(i, (rank + ranks - 1) % ranks, 0, comms[i]);
    for (int i = 0; i < COMMS; i++) {
        finish(&sends[i]);
        MPI_Comm_free(&comms[i]);
    }
}

/* A posted receive, a probed message and a send each keep a freed communicator alive. */
static void freed_while_in_use(void)
{
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    if (rank == 0) {
        void *posted = blank(LARGE), *probed = blank(LARGE);
        MPI_Request request;
        MPI_Message message;
        MPI_Irecv(posted, LARGE, MPI_BYTE, 1, 2, comm, &request);
        MPI_Mprobe(1, 1, comm, &message, MPI_STATUS_IGNORE);
        MPI_Comm_free(&comm);
        tell(1);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Mrecv(probed, LARGE, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        VERIFY(probed, LARGE, 1);
        VERIFY(posted, LARGE, 2);
        free(posted);
        free(probed);
    } else if (rank == 1) {
        struct outgoing first = start_payload(MPI_Isend, LARGE, 0, 1, comm);
        hear(0);
        struct outgoing second = start_payload(MPI_Isend, LARGE, 0, 2, comm);
        MPI_Comm_free(&comm);
        finish(&first);
        finish(&second);
    } else {
        MPI_Comm_free(&comm);
    }
}

/* Rank 2 has too little room, and passes the broadcast on to rank 3 with an error flag in its tag.
 * That message must still match, and the flag must reach the status. */
static void error_flag_in_a_collective_tag(void)
{
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    int outcome = MPI_Bcast((int[2]) { 0 }, rank < 2 ? 2 : 1, MPI_INT, 0, comm);
    CHECK_EQ(outcome != MPI_SUCCESS, rank >= 2);
    MPI_Comm_free(&comm);
}

#ifdef MPICH
/* Every rank has receives pending when rank 0 revokes. Those on another communicator must survive.
 * Not portable: CH3's handler claims all the bytes after a REVOKE packet, so MPICH's own netmod loses
 * what arrives together with one. Here a second REVOKE does. */
static void revoke_with(bool unreceived_message)
{
    int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks, values[4] = { -1, -1, -1, -1 };
    MPI_Comm comm, second;
    MPI_Request doomed[3], survivor;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_dup(WORLD, &second);
    MPI_Irecv(&values[0], 1, MPI_INT, left, 1, comm, &doomed[0]);
    MPI_Irecv(&values[1], 1, MPI_INT, MPI_ANY_SOURCE, 1, comm, &doomed[1]);
    MPI_Irecv(&values[2], 1, MPI_INT, right, 1, second, &doomed[2]);
    MPI_Irecv(&values[3], 1, MPI_INT, left, 1, WORLD, &survivor);
    if (unreceived_message) {
        MPI_Send(&rank, 1, MPI_INT, right, 2, comm);
        MPI_Probe(left, 2, comm, MPI_STATUS_IGNORE);
    }
    MPI_Barrier(WORLD);

    if (rank == 0) {
        MPIX_Comm_revoke(comm);
        MPIX_Comm_revoke(second);
    }
    for (int i = 0; i < COUNT_OF(doomed); i++) {
        CHECK_EQ(error_class(MPI_Wait(&doomed[i], MPI_STATUS_IGNORE)), MPIX_ERR_REVOKED);
        CHECK_EQ(values[i], -1);
    }
    CHECK_EQ(error_class(MPI_Send(&rank, 1, MPI_INT, right, 1, comm)), MPIX_ERR_REVOKED);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Send(&rank, 1, MPI_INT, right, 1, WORLD);
    MPI_Wait(&survivor, MPI_STATUS_IGNORE);
    CHECK_EQ(values[3], left);

    /* Each rank passes the revocation on, and the id is free once all of those have come. */
    exchange_with_all(WORLD, SMALL);
    MPI_Comm_free(&second);
    MPI_Comm_free(&comm);
    MPI_Comm_dup(WORLD, &comm);
    CHECK(!has_arrived(left, 2, comm));
    exchange_with_all(comm, SMALL);
    MPI_Comm_free(&comm);
}

static void revoked(void)
{
    revoke_with(false);
}

/* The message must not turn up on the next communicator with that context id. For remote peers only:
 * CH3 4.0 fails an assertion when such a message is in its own queue. */
static void revoked_with_a_message_waiting(void)
{
    revoke_with(true);
}
#else
static void revoked(void) { FAIL("only MPICH can revoke"); }
static void revoked_with_a_message_waiting(void) { revoked(); }
#endif

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(intercommunicator), SCENARIO(messages_before_their_communicator),
                         SCENARIO(reused_context_ids), SCENARIO(same_envelope_on_many_communicators),
                         SCENARIO(freed_while_in_use), SCENARIO(error_flag_in_a_collective_tag),
                         SCENARIO(revoked), SCENARIO(revoked_with_a_message_waiting));
}
