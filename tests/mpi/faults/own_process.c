/* The process is the program's: its descriptors, its signal handlers, and its memory once a call has failed. */
#include "faults.h"

#include <signal.h>

static volatile bool *switch_named(const char *name)
{
    volatile bool *found = dlsym(RTLD_DEFAULT, name);
    CHECK_THAT(found, "nothing that is preloaded has %s", name);
    return found;
}

/* `early` closes them before MPI_Init. Standard error stays, for the log. */
static void close_standard_streams(void)
{
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
}

static void closed_streams(void)
{
    close_standard_streams();
    for (int round = 0; round < 2; round++) {
        swap_with(!rank, LARGE, WORLD);
        CHECK(fcntl(STDIN_FILENO, F_GETFD) == -1 && fcntl(STDOUT_FILENO, F_GETFD) == -1);
        CHECK(write(STDOUT_FILENO, "noise", 5) == -1);
    }
}

static int descriptors_before_init;

/* Neither sockets, nor the epoll set, nor the device's. */
static void child_descriptors(void)
{
    swap_with(!rank, LARGE, WORLD);
    CHECK_IS(open_descriptors(), >=, descriptors_before_init + 3);
    pid_t child;
    SYSTEM(child = fork());
    if (child == 0) {
        CHECK_IS(open_descriptors(), <=, descriptors_before_init);
        _exit(0);
    }
    await_success(child);
    swap_with(!rank, LARGE, WORLD);
}

static volatile long long sampled = -1;

static void sample(int number)
{
    (void) number;
    sampled = pvar("ferry_posted_depth");
}

/* A send that waits for its connection keeps ferry's thread at work. */
static void counter_in_a_signal_handler(void)
{
    MPI_Request requests[2];
    if (rank == 0) {
        CHECK_EQ(pvar("ferry_posted_depth"), 0);
        *switch_named("test_holds_a_lock") = true;
        MPI_Irecv(NULL, 0, MPI_BYTE, 1, 0, WORLD, &requests[0]);
        MPI_Isend(NULL, 0, MPI_BYTE, 1, 0, WORLD, &requests[1]);
        while (!*switch_named("test_has_a_waiter"))
            usleep(1000);
        signal(SIGALRM, sample);
        raise(SIGALRM);
        CHECK_EQ(sampled, 1);
        *switch_named("test_holds_a_lock") = false;
        set_flag("sampled");
        MPI_Waitall(2, requests, (MPI_Status[2]) { 0 });
    } else {
        sleep_until("sampled");
        MPI_Sendrecv(NULL, 0, MPI_BYTE, 0, 0, NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    }
}

/* Rank 0 has opened its buffer to rank 1, which writes only after rank 0's wait has failed. */
static void panic(void)
{
    char *buffer = allocate(LARGE);
    MPI_Request request;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    swap_with(!rank, 8, WORLD);
    if (rank == 1) {
        fill(buffer, LARGE, 1);
        MPI_Isend(buffer, LARGE, MPI_BYTE, 0, 1, WORLD, &request);
        set_flag("offered");
        sleep_until("reused");
        CHECK_EQ(error_class(MPI_Wait(&request, MPI_STATUS_IGNORE)), MPIX_ERR_PROC_FAILED);
        set_flag("tried");
        sleep_until("checked");
    } else {
        sleep_until("offered");
        MPI_Probe(1, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(buffer, LARGE, MPI_BYTE, 1, 1, WORLD, &request);
        *switch_named("test_wants_panic") = true;
        CHECK_EQ(error_class(MPI_Wait(&request, MPI_STATUS_IGNORE)), MPI_ERR_INTERN);
        fill(buffer, LARGE, 2);
        set_flag("reused");
        sleep_until("tried");
        VERIFY(buffer, LARGE, 2);
        puts("the buffer is intact");
        set_flag("checked");
    }
    _exit(0);
}

int main(int argc, char **argv)
{
    descriptors_before_init = open_descriptors();
    if (argc > 2 && !strcmp(argv[2], "early"))
        close_standard_streams();
    /* Its thread would write before the panic. */
    if (argc > 1 && !strcmp(argv[1], "panic") && !strcmp(getenv("PMI_RANK"), "1"))
        setenv("MPIR_CVAR_NEMESIS_FERRY_BACKGROUND", "off", 1);
    return RUN_SCENARIOS(argc, argv, SCENARIO(closed_streams), SCENARIO(child_descriptors),
                         SCENARIO(counter_in_a_signal_handler), SCENARIO(panic));
}
