/* Legal programs in which rank 1 finalizes before anyone has contacted it. */
#include "faults.h"

static void finalize_first(void)
{
    MPI_Finalize();
    set_flag("finalized");
}

static void poll_for(double seconds, MPI_Request * request)
{
    int is_done;
    for (double end = now() + seconds; now() < end; usleep(1000)) {
        MPI_Test(request, &is_done, MPI_STATUS_IGNORE);
        CHECK(!is_done);
    }
}

static void cancel(MPI_Request * request)
{
    MPI_Status status;
    int is_cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(is_cancelled);
}

/* Rank 1's absence also fails no receive that rank 2 may serve, and none that is cancelled. */
static void cancelled_sends(void)
{
    MPI_Request sends[3], receive, wildcard;
    char *large = allocate(LARGE);
    if (rank == 1)
        return finalize_first();
    if (rank == 2) {
        sleep_until("cancelled");
        MPI_Send(NULL, 0, MPI_BYTE, 0, 1, WORLD);
        return;
    }
    sleep_until("finalized");
    MPI_Irecv(NULL, 0, MPI_BYTE, 1, 0, WORLD, &receive);
    MPI_Irecv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, 1, WORLD, &wildcard);
    for (int round = 0; round < 2; round++) {
        MPI_Isend(large, 1, MPI_BYTE, 1, 0, WORLD, &sends[0]);
        MPI_Issend(large, 1, MPI_BYTE, 1, 0, WORLD, &sends[1]);
        MPI_Isend(large, LARGE, MPI_BYTE, 1, 0, WORLD, &sends[2]);
        for (int i = 0; i < COUNT_OF(sends); i++) {
            poll_for(0.05 * round, &sends[i]);
            cancel(&sends[i]);
        }
    }
    cancel(&receive);
    set_flag("cancelled");
    MPI_Wait(&wildcard, MPI_STATUS_IGNORE);
}

static void free_receive(void *buffer, size_t bytes, int source)
{
    MPI_Request request;
    MPI_Irecv(buffer, bytes, MPI_BYTE, source, 0, WORLD, &request);
    MPI_Request_free(&request);
}

static void freed_receives(void)
{
    char *large = allocate(LARGE), small[8];
    if (rank == 1) {
        free_receive(small, sizeof small, 0);
        free_receive(large, LARGE, MPI_ANY_SOURCE);
        set_flag("freed");
        MPI_Finalize();
        VERIFY(small, sizeof small, 0);
        VERIFY(large, LARGE, 2);
        return;
    }
    sleep_until("freed");
    usleep(200000);
    fill(large, LARGE, rank);
    MPI_Ssend(large, rank == 0 ? sizeof small : LARGE, MPI_BYTE, 1, 0, WORLD);
}

/* Whether the source has finalized already or has yet to, a freed receive that nothing matches holds nobody up. */
static void freed_in_vain(void)
{
    if (rank == 1)
        return finalize_first();
    sleep_until("finalized");
    if (rank == 0)
        free_receive(NULL, 0, MPI_ANY_SOURCE);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(cancelled_sends), SCENARIO(freed_receives), SCENARIO(freed_in_vain));
}
