/* Rank 1 dies, or its link does. Rank 0 must get an error soon, and must still be able to finalize.
 * With `unnoticed` as the argument, rank 1 is killed where the launcher cannot see it, so that ferry
 * has to find out by itself. */
#include "faults.h"

#include <signal.h>

enum { VICTIM = 1, NEVER_SENT = 99, PATIENCE_SECONDS = 10 };
#define HUGE_MESSAGE (64 * MiB)

static bool unnoticed;
static double start;

static void die(void)
{
    if (unnoticed)
        raise(SIGKILL);
    _exit(0);
}

static void die_on_signal(int number)
{
    (void) number;
    die();
}

/* Gives rank 0 the time to enter its operation. */
static void die_soon(void)
{
    usleep(200000);
    die();
}

static void start_clock(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    start = now();
}

static void connect_then_die(void)
{
    swap_with(!rank, 8, WORLD);
    if (rank == VICTIM)
        die_soon();
    start_clock();
}

static void expect_failure(int error)
{
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(error, text, &length);
    CHECK_THAT(error_class(error) == MPIX_ERR_PROC_FAILED, "class %d: %s", error_class(error), text);
    CHECK_THAT(now() - start < PATIENCE_SECONDS, "the error took %.1f s", now() - start);
    for (char *end; (end = strchr(text, '\n'));)
        *end = ' ';
    printf("rank %d got: %s\n", rank, text);
}

static int receive_from(int source)
{
    return MPI_Recv(NULL, 0, MPI_BYTE, source, NEVER_SENT, WORLD, MPI_STATUS_IGNORE);
}

static void send_before_connecting(void)
{
    if (rank == VICTIM)
        die();
    usleep(300000);
    start_clock();
    expect_failure(MPI_Ssend(NULL, 0, MPI_BYTE, VICTIM, 0, WORLD));
}

/* The victim's kernel accepts the connection, and the victim never answers it. */
static void send_while_connecting(void)
{
    if (rank == VICTIM)
        die_soon();
    start_clock();
    expect_failure(MPI_Ssend(NULL, 0, MPI_BYTE, VICTIM, 0, WORLD));
}

static void receive_before_connecting(void)
{
    if (rank == VICTIM)
        die_soon();
    start_clock();
    expect_failure(receive_from(VICTIM));
}

/* Whatever is pending fails, and so does whatever comes later. */
static void idle(void)
{
    connect_then_die();
    char *buffer = allocate(LARGE);
    MPI_Request pending[4];
    MPI_Irecv(NULL, 0, MPI_BYTE, VICTIM, NEVER_SENT, WORLD, &pending[0]);
    MPI_Irecv(NULL, 0, MPI_BYTE, VICTIM, MPI_ANY_TAG, WORLD, &pending[1]);
    MPI_Issend(NULL, 0, MPI_BYTE, VICTIM, 0, WORLD, &pending[2]);
    MPI_Isend(buffer, LARGE, MPI_BYTE, VICTIM, 0, WORLD, &pending[3]);
    for (int i = 0; i < COUNT_OF(pending); i++)
        expect_failure(MPI_Wait(&pending[i], MPI_STATUS_IGNORE));
    CHECK_EQ(connections(), 0);
    expect_failure(receive_from(VICTIM));
    expect_failure(MPI_Ssend(buffer, LARGE, MPI_BYTE, VICTIM, 0, WORLD));
}

static void wildcard_receive(void)
{
    connect_then_die();
    expect_failure(receive_from(MPI_ANY_SOURCE));
}

static void probe(void)
{
    connect_then_die();
    MPI_Message message;
    expect_failure(MPI_Probe(VICTIM, NEVER_SENT, WORLD, MPI_STATUS_IGNORE));
    expect_failure(MPI_Mprobe(VICTIM, NEVER_SENT, WORLD, &message, MPI_STATUS_IGNORE));
}

static void wildcard_probe(void)
{
    connect_then_die();
    expect_failure(MPI_Probe(MPI_ANY_SOURCE, NEVER_SENT, WORLD, MPI_STATUS_IGNORE));
}

/* The receiver dies on the first bytes that land, or the sender once it hears of them. A datatype with
 * gaps keeps the device from finishing the transfer on its own. */
static void mid_transfer(int sender)
{
    swap_with(!rank, 8, WORLD);
    start_clock();
    MPI_Datatype gapped;
    MPI_Type_vector(HUGE_MESSAGE / PAGE, PAGE / 2, PAGE, MPI_BYTE, &gapped);
    MPI_Type_commit(&gapped);
    volatile char *buffer = private_pages(HUGE_MESSAGE);
    MPI_Request request;
    if (rank == sender) {
        buffer[0] = 1;
        MPI_Isend((char *) buffer, 1, gapped, !rank, 0, WORLD, &request);
    } else {
        MPI_Irecv((char *) buffer, 1, gapped, !rank, 0, WORLD, &request);
        while (!buffer[0])
            make_progress();
        set_flag("landing");
    }
    while (rank == VICTIM && !flag_is_set("landing"))
        make_progress();
    if (rank == VICTIM)
        die();
    expect_failure(MPI_Wait(&request, MPI_STATUS_IGNORE));
    MPI_Type_free(&gapped);
}

static void receiver_in_mid_transfer(void) { mid_transfer(0); }
static void sender_in_mid_transfer(void) { mid_transfer(VICTIM); }

/* Contiguous messages go both ways until the victim's timer fires, wherever it then is. */
static void streaming(void)
{
    char *out = allocate(4 * MiB), *in = allocate(4 * MiB);
    swap_with(!rank, LARGE, WORLD);
    start_clock();
    if (rank == VICTIM) {
        signal(SIGALRM, die_on_signal);
        ualarm(200000, 0);
    }
    for (;;) {
        MPI_Request receive;
        MPI_Irecv(in, 4 * MiB, MPI_BYTE, !rank, 0, WORLD, &receive);
        int send_error = MPI_Send(out, 4 * MiB, MPI_BYTE, !rank, 0, WORLD);
        int receive_error = MPI_Wait(&receive, MPI_STATUS_IGNORE);
        if (send_error || receive_error)
            return expect_failure(send_error ? send_error : receive_error);
    }
}

static void one_sided(void)
{
    char *exposed = allocate(LARGE), *local = allocate(LARGE);
    MPI_Win window;
    MPI_Win_create(exposed, LARGE, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    if (rank == VICTIM) {
        progress_until("locked");
        die_soon();
    }
    MPI_Win_lock(MPI_LOCK_SHARED, VICTIM, 0, window);
    start_clock();
    int error = MPI_SUCCESS;
    while (!error) {
        error = MPI_Put(local, LARGE / 2, MPI_BYTE, VICTIM, 0, LARGE / 2, MPI_BYTE, window);
        if (!error)
            error = MPI_Get(local + LARGE / 2, 8, MPI_BYTE, VICTIM, LARGE / 2, 8, MPI_BYTE, window);
        if (!error)
            error = MPI_Win_flush(VICTIM, window);
        set_flag("locked");
    }
    expect_failure(error);
}

static void connect_all_then_die(void)
{
    for (int peer = 0; peer < ranks; peer++)
        if (peer != rank)
            swap_with(peer, 8, WORLD);
    if (rank == VICTIM)
        die_soon();
    start_clock();
}

/* With three ranks: the two survivors go on talking. */
static void bystander(void)
{
    connect_all_then_die();
    expect_failure(receive_from(VICTIM));
    swap_with(2 - rank, 8, WORLD);
    swap_with(2 - rank, LARGE, WORLD);
}

/* Hydra's notice of the death is held back until the survivors' next call is MPI_Finalize. */
static void notice_in_finalize(void)
{
    sigset_t notice;
    sigemptyset(&notice);
    sigaddset(&notice, SIGUSR1);
    SYSTEM(sigprocmask(SIG_BLOCK, &notice, NULL));
    connect_all_then_die();
    SYSTEM(sigtimedwait(&notice, NULL, &(struct timespec) { .tv_sec = PATIENCE_SECONDS }));
    SYSTEM(sigprocmask(SIG_UNBLOCK, &notice, NULL));
    raise(SIGUSR1);
}

/* The test breaks the link, and sets "broken". Rank 0 then sends, while rank 1 only waits. */
static void broken_link(void)
{
    swap_with(!rank, LARGE, WORLD);
    MPI_Barrier(WORLD);
    long long pinned = pvar("ferry_pinned_bytes");
    printf("rank %d is connected\n", rank);
    sleep_until("broken");
    start_clock();
    expect_failure(rank == 0 ? MPI_Ssend(allocate(LARGE), LARGE, MPI_BYTE, 1, 0, WORLD) : receive_from(0));
    CHECK_EQ(connections(), 0);
    CHECK_IS(pvar("ferry_pinned_bytes"), <=, pinned);
    set_flag(rank == 0 ? "noticed0" : "noticed1");
}

/* The launcher watches this process, which outlives the real rank. */
static void stand_in_for_child(void)
{
    pid_t child;
    SYSTEM(child = fork());
    if (child == 0)
        return;
    sleep_until("finalized");
    _exit(0);
}

int main(int argc, char **argv)
{
    const char *launched_as = getenv("PMI_RANK");
    unnoticed = argc > 2 && !strcmp(argv[2], "unnoticed");
    if (unnoticed && launched_as && atoi(launched_as) == VICTIM)
        stand_in_for_child();
    int status = RUN_SCENARIOS(argc, argv, SCENARIO(send_before_connecting), SCENARIO(send_while_connecting),
                               SCENARIO(receive_before_connecting), SCENARIO(idle),
                               SCENARIO(wildcard_receive), SCENARIO(probe), SCENARIO(wildcard_probe),
                               SCENARIO(receiver_in_mid_transfer), SCENARIO(sender_in_mid_transfer),
                               SCENARIO(streaming), SCENARIO(one_sided), SCENARIO(bystander),
                               SCENARIO(notice_in_finalize), SCENARIO(broken_link));
    if (rank >= 0) {
        printf("rank %d finalized\n", rank);
        set_flag("finalized");
    }
    return status;
}
