/* What a rank sees when another process leaves, under a launcher that lets the job go on. */
#include "payloads.h"
#include "signals.h"

static char *program;

/* Rank 1 exits without MPI_Finalize. Nobody can finalize after that. */
static void death(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 1) {
        hear(0);
        send_payload(SMALL, 0, 1, WORLD);
        _exit(0);
    }
    int value;
    MPI_Request named, wild, own;
    MPI_Irecv(&value, 1, MPI_INT, 1, 2, WORLD, &named);
    MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 2, WORLD, &wild);
    MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 2, MPI_COMM_SELF, &own);
    struct outgoing large = start_payload(MPI_Isend, LARGE, 1, 3, WORLD);
    tell(1);
    CHECK(MPI_Wait(&named, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Wait(&wild, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Wait(&large.request, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(!is_complete(own));

    receive_payload(SMALL, 1, 1, WORLD);
    CHECK(MPI_Recv(&value, 1, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Probe(1, 1, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Send(&value, 1, MPI_INT, 1, 1, WORLD) != MPI_SUCCESS);
    puts("every wait ended");
    _exit(0);
}

static void leaving_child(void)
{
    MPI_Comm parent;
    MPI_Comm_get_parent(&parent);
    exchange_with_all(parent, SMALL);
    MPI_Comm_disconnect(&parent);
    MPI_Finalize();
    announce("left");
}

/* The parent goes on polling until it has seen the child's connection end. */
static void orderly_exit(void)
{
    MPI_Comm child;
    MPI_Comm_spawn(program, (char *[]) { "leaving_child", NULL }, 1, MPI_INFO_NULL, 0, WORLD, &child,
                   MPI_ERRCODES_IGNORE);
    exchange_with_all(child, SMALL);
    MPI_Comm_disconnect(&child);
    await("left");
    for (double start = now(); pvar("ferry_tcp_connections") + pvar("ferry_verbs_connections") > 0;) {
        CHECK(!has_arrived(MPI_ANY_SOURCE, 0, WORLD));
        CHECK_THAT(now() - start < 30, "the child's connection is still there");
    }
}

int main(int argc, char **argv)
{
    program = argv[0];
    return RUN_SCENARIOS(argc, argv, SCENARIO(death), SCENARIO(orderly_exit), SCENARIO(leaving_child));
}
