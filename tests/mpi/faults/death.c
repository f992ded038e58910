/* Rank 1 dies, or its link does. Rank 0 must get an error soon, and must still be able to finalize.
 * With `unnoticed` as the argument, rank 1 is killed where the launcher cannot see it, so that ferry
 * has to find out by itself. */
#include "death.h"

#define HUGE_MESSAGE (64 * MiB)

static void die_on_signal(int number)
{
    (void) number;
    die();
}

static void connect_then_die(void)
{
    swap_with(!rank, 8, WORLD);
    if (rank == VICTIM)
        die_soon();
    start_clock();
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

/* The victim's child outlives it, and holds copies of whatever a fork leaves open. */
static void forked_child(void)
{
    swap_with(!rank, LARGE, WORLD);
    if (rank == VICTIM && fork() == 0) {
        for (double end = now() + 3 * PATIENCE_SECONDS; now() < end && !flag_is_set("finalized");)
            usleep(10000);
        _exit(0);
    }
    connect_then_die();
    expect_failure(receive_from(VICTIM));
}

/* Sends that have returned, or have been waited for, arrive although their sender dies at once. */
static void last_words(bool is_blocking)
{
    enum { COUNT = 100 };
    int numbers[COUNT];
    MPI_Request requests[COUNT];
    swap_with(!rank, 8, WORLD);
    start_clock();
    for (int i = 0; i < COUNT; i++) {
        numbers[i] = rank == VICTIM ? i : -1;
        if (rank != VICTIM)
            CHECK_EQ(MPI_Recv(&numbers[i], 1, MPI_INT, VICTIM, 0, WORLD, MPI_STATUS_IGNORE), MPI_SUCCESS);
        else if (is_blocking)
            MPI_Send(&numbers[i], 1, MPI_INT, 0, 0, WORLD);
        else
            MPI_Isend(&numbers[i], 1, MPI_INT, 0, 0, WORLD, &requests[i]);
        CHECK_EQ(numbers[i], i);
    }
    for (int i = 0; rank == VICTIM && !is_blocking && i < COUNT; i++)
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    if (rank == VICTIM)
        die();
    expect_failure(receive_from(VICTIM));
}

static void last_sends(void) { last_words(true); }
static void last_isends(void) { last_words(false); }

/* The receiver is away until the victim's buffers are full and its timer has fired inside a send. */
static void last_sends_to_a_full_connection(void)
{
    enum { BYTES = 3000 };
    char message[BYTES];
    int file;
    SYSTEM(file = open("returned", O_RDWR | O_CREAT, 0644));
    SYSTEM(ftruncate(file, PAGE));
    volatile int *returned = (int *) map_pages(NULL, PAGE, MAP_SHARED, file);
    swap_with(!rank, 8, WORLD);
    if (rank == VICTIM) {
        signal(SIGALRM, die_on_signal);
        for (;; ++*returned) {
            ualarm(300000, 0);
            fill(message, BYTES, *returned);
            MPI_Send(message, BYTES, MPI_BYTE, 0, 0, WORLD);
        }
    }
    for (int before = -1; before != *returned; usleep(600000))
        before = *returned;
    start_clock();
    int count = 0, error;
    for (; !(error = MPI_Recv(message, BYTES, MPI_BYTE, VICTIM, 0, WORLD, MPI_STATUS_IGNORE)); count++)
        VERIFY(message, BYTES, count);
    CHECK_IS(count, >=, *returned);
    expect_failure(error);
}

/* Only a send that can be cancelled waits a little for that. */
static void isend_before_connecting(void)
{
    MPI_Request request;
    if (rank == VICTIM)
        die();
    usleep(300000);
    start_clock();
    MPI_Issend(NULL, 0, MPI_BYTE, VICTIM, 0, WORLD, &request);
    expect_failure(MPI_Wait(&request, MPI_STATUS_IGNORE));
}

/* All but ranks 0 and 2 die at once. */
static void many(void)
{
    for (int peer = 0; peer < ranks; peer++)
        if (peer != rank)
            swap_with(peer, 8, WORLD);
    if (rank != 0 && rank != 2)
        die_soon();
    start_clock();
    for (int peer = 3; peer < ranks; peer++)
        CHECK_EQ(error_class(receive_from(peer)), MPIX_ERR_PROC_FAILED);
    expect_failure(receive_from(VICTIM));
    swap_with(2 - rank, 8, WORLD);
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
        /* One poll of the sender's goes on for as long as this rank keeps up, and could finish the message. */
        if (rank != VICTIM)
            sleep_until("dying");
    }
    while (rank == VICTIM && !flag_is_set("landing"))
        make_progress();
    if (rank == VICTIM) {
        set_flag("dying");
        die();
    }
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

/* The victim's message runs into a page that it may not read, so it dies halfway through copying it out. */
static void in_mid_write(void)
{
    char *pages = private_pages(2 * PAGE);
    swap_with(!rank, 8, WORLD);
    start_clock();
    if (rank == VICTIM) {
        SYSTEM(mprotect(pages + PAGE, PAGE, PROT_NONE));
        signal(SIGSEGV, die_on_signal);
        MPI_Send(pages + PAGE - number_argument(1) / 2, number_argument(1), MPI_BYTE, 0, 0, WORLD);
        FAIL("the send returned");
    }
    expect_failure(MPI_Recv(pages, 2 * PAGE, MPI_BYTE, VICTIM, 0, WORLD, MPI_STATUS_IGNORE));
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

int main(int argc, char **argv)
{
    prepare_victim(argc, argv);
    int status = RUN_SCENARIOS(argc, argv, SCENARIO(send_before_connecting), SCENARIO(send_while_connecting),
                               SCENARIO(receive_before_connecting), SCENARIO(idle),
                               SCENARIO(wildcard_receive), SCENARIO(probe), SCENARIO(wildcard_probe),
                               SCENARIO(receiver_in_mid_transfer), SCENARIO(sender_in_mid_transfer),
                               SCENARIO(streaming), SCENARIO(one_sided), SCENARIO(bystander),
                               SCENARIO(notice_in_finalize), SCENARIO(broken_link), SCENARIO(forked_child),
                               SCENARIO(last_sends), SCENARIO(last_isends),
                               SCENARIO(last_sends_to_a_full_connection), SCENARIO(isend_before_connecting),
                               SCENARIO(many), SCENARIO(in_mid_write));
    return report_finalized(status);
}
