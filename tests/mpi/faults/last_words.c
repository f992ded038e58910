/* Ways for a job to end fatally. The argument is the rank that fails, or "all". */
#include "check.h"

static void wait_unless_chosen(void)
{
    if (strcmp(arguments[0], "all") && atoi(arguments[0]) != rank)
        MPI_Recv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
}

static void call_abort(void)
{
    wait_unless_chosen();
    printf("the input is missing\n");
    MPI_Abort(WORLD, 7);
}

static void send_to_nobody(void)
{
    wait_unless_chosen();
    MPI_Send(NULL, 0, MPI_BYTE, ranks, 0, WORLD);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(call_abort), SCENARIO(send_to_nobody));
}
