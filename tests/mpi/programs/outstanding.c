/* Far more operations from rank 0 to rank 1 than any pool holds. The argument is how many. */
#include "payloads.h"
#include "signals.h"

enum order { IN_ORDER, REVERSED, POSTED_REVERSED };

/* Long enough to be a rendezvous when the test lowers the eager limit. */
typedef char message[72];

static void flood(immediate_send *send, enum order order)
{
    int count = atoi(arguments[0]);
    message *messages = allocate(count * sizeof *messages);
    MPI_Request *requests = allocate(count * sizeof *requests);
    if (rank == 0) {
        if (order == POSTED_REVERSED)
            hear(1);
        for (int i = 0; i < count; i++) {
            fill(messages[i], sizeof(message), i);
            /* With one tag, only the order of arrival puts each message in its place. */
            send(messages[i], sizeof(message), MPI_BYTE, 1, order == IN_ORDER ? 0 : i, WORLD, &requests[i]);
        }
        /* This has to get past all of them, while none is matched. */
        if (order != POSTED_REVERSED)
            tell(1);
    } else {
        if (order != POSTED_REVERSED)
            hear(0);
        for (int turn = 0; turn < count; turn++) {
            int i = order == IN_ORDER ? turn : count - 1 - turn;
            MPI_Irecv(messages[i], sizeof(message), MPI_BYTE, 0, order == IN_ORDER ? 0 : i, WORLD, &requests[i]);
        }
        if (order == POSTED_REVERSED)
            tell(0);
    }
    for (int i = 0; i < count; i++) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        VERIFY(messages[i], sizeof(message), i);
    }
    free(requests);
    free(messages);
}

static void standard(void)
{
    for (enum order order = IN_ORDER; order <= POSTED_REVERSED; order++)
        flood(MPI_Isend, order);
}

static void synchronous(void)
{
    for (enum order order = IN_ORDER; order <= POSTED_REVERSED; order++)
        flood(MPI_Issend, order);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(standard), SCENARIO(synchronous));
}
