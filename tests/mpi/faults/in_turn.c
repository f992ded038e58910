/* Rank 0 calls each other rank, one after another, so that a test knows who calls and what it has learnt. */
#include "faults.h"

static void call_each(void)
{
    if (rank > 0) {
        /* A wildcard calls nobody. */
        MPI_Recv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, 1, WORLD, MPI_STATUS_IGNORE);
        swap_with(0, LARGE, WORLD);
        return;
    }
    /* For changes that must come between MPI_Init and the first call. */
    set_flag("started");
    for (int peer = 1; peer < ranks; peer++) {
        MPI_Send(NULL, 0, MPI_BYTE, peer, 1, WORLD);
        swap_with(peer, LARGE, WORLD);
    }
}

static void call_each_and_go_on(void)
{
    call_each();
    set_flag("connected");
    /* The flag is looked for every 10 ms. */
    for (double start = now(); now() - start < 0.1;)
        make_progress();
    call_each();
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(call_each), SCENARIO(call_each_and_go_on));
}
