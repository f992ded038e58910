/* Three ranks share a window, and rank 1 dies. Rank 0's calls must fail if they need it, and only then. */
#include "death.h"

enum { HEALTHY = 2, WORDS = 4 };

static MPI_Win window;
static int exposed[WORDS];

static void open_window(void)
{
    exposed[0] = 100 + rank;
    MPI_Win_create(exposed, sizeof exposed, sizeof *exposed, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    for (int peer = 0; peer < ranks; peer++)
        if (peer != rank)
            swap_with(peer, 8, WORLD);
    start_clock();
}

/* A wildcard probe would fail on WORLD. */
static void serve_until(const char *flag)
{
    for (int found; !flag_is_set(flag); usleep(1000))
        CHECK_EQ(MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_SELF, &found, MPI_STATUS_IGNORE), MPI_SUCCESS);
}

static void await_loss(void)
{
    CHECK_EQ(error_class(MPI_Recv(NULL, 0, MPI_BYTE, VICTIM, NEVER_SENT, WORLD, MPI_STATUS_IGNORE)),
             MPIX_ERR_PROC_FAILED);
}

static void get_from_healthy(void)
{
    int value = 0;
    CHECK_EQ(MPI_Get(&value, 1, MPI_INT, HEALTHY, 0, 1, MPI_INT, window), MPI_SUCCESS);
    CHECK_EQ(MPI_Win_flush(HEALTHY, window), MPI_SUCCESS);
    CHECK_EQ(value, 100 + HEALTHY);
}

static void unrelated_calls(void)
{
    int value = 7;
    open_window();
    if (rank == VICTIM)
        die_soon();
    if (rank == HEALTHY) {
        await_loss();
        usleep(100000);
        MPI_Send(&value, 1, MPI_INT, 0, 0, WORLD);
        return serve_until("done");
    }
    CHECK_EQ(MPI_Recv(&value, 1, MPI_INT, HEALTHY, 0, WORLD, MPI_STATUS_IGNORE), MPI_SUCCESS);
    await_loss();
    CHECK_EQ(MPI_Win_lock_all(0, window), MPI_SUCCESS);
    for (int round = 0; round < 2; round++) {
        expect_failure(MPI_Put(&value, 1, MPI_INT, VICTIM, 1, 1, MPI_INT, window));
        expect_failure(MPI_Win_flush(VICTIM, window));
        get_from_healthy();
        CHECK_EQ(MPI_Win_flush_all(window), MPI_SUCCESS);
    }
    CHECK_EQ(MPI_Win_unlock_all(window), MPI_SUCCESS);
    set_flag("done");
}

/* The victim has stopped answering when these start, and the healthy target answers only after the death. */
static void pending_operations(void)
{
    int lost = -1, fetched = -1, value = -1;
    MPI_Request requests[2];
    open_window();
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    if (rank == VICTIM) {
        set_flag("away");
        sleep_until("started");
        die();
    }
    if (rank == HEALTHY) {
        set_flag("also-away");
        sleep_until("failed");
        usleep(300000);
        return serve_until("done");
    }
    sleep_until("away");
    sleep_until("also-away");
    MPI_Rget(&lost, 1, MPI_INT, VICTIM, 0, 1, MPI_INT, window, &requests[0]);
    MPI_Rget_accumulate(&rank, 1, MPI_INT, &fetched, 1, MPI_INT, VICTIM, 1, 1, MPI_INT, MPI_SUM, window, &requests[1]);
    MPI_Get(&value, 1, MPI_INT, HEALTHY, 0, 1, MPI_INT, window);
    set_flag("started");
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    for (int i = 0; i < COUNT_OF(requests); i++)
        expect_failure(MPI_Wait(&requests[i], MPI_STATUS_IGNORE));
    set_flag("failed");
    expect_failure(MPI_Win_flush_local_all(window));
    CHECK_EQ(value, 100 + HEALTHY);
    expect_failure(MPI_Win_flush_all(window));
    get_from_healthy();
    set_flag("done");
}

/* The victim dies with the healthy rank's lock. */
static void held_lock(void)
{
    int value = -1;
    open_window();
    if (rank == HEALTHY)
        return serve_until("done");
    if (rank == 0)
        await_loss();
    CHECK_EQ(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, HEALTHY, 0, window), MPI_SUCCESS);
    if (rank == VICTIM) {
        get_from_healthy();
        die();
    }
    start_clock();
    long long operations = pvar("ferry_window_operations");
    MPI_Get(&value, 1, MPI_INT, HEALTHY, 0, 1, MPI_INT, window);
    /* CH3 cannot take a lock from the dead. */
    if (pvar("ferry_window_operations") == operations) {
        expect_failure(MPI_Win_unlock(HEALTHY, window));
    } else {
        CHECK_EQ(MPI_Win_unlock(HEALTHY, window), MPI_SUCCESS);
        CHECK_EQ(value, 100 + HEALTHY);
        expect_failure(MPI_Win_lock(MPI_LOCK_SHARED, VICTIM, 0, window));
    }
    set_flag("done");
}

/* The victim dies while it waits for the healthy rank's lock, which must then pass it over. */
static void queued_lock(void)
{
    open_window();
    if (rank == VICTIM) {
        serve_until("locked");
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, HEALTHY, 0, window);
        usleep(50000);
        die();
    }
    if (rank == HEALTHY) {
        serve_until("locked");
        await_loss();
        set_flag("noticed");
        return serve_until("done");
    }
    for (int round = 0; round < 2; round++) {
        CHECK_EQ(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, HEALTHY, 0, window), MPI_SUCCESS);
        get_from_healthy();
        set_flag("locked");
        serve_until("noticed");
        CHECK_EQ(MPI_Win_unlock(HEALTHY, window), MPI_SUCCESS);
    }
    await_loss();
    expect_failure(MPI_Win_lock(MPI_LOCK_SHARED, VICTIM, 0, window));
    set_flag("done");
}

/* Rank 0 exposes its window to the healthy rank, and then to the victim. */
static void exposure(void)
{
    MPI_Group everyone, groups[3];
    open_window();
    MPI_Comm_group(WORLD, &everyone);
    for (int member = 0; member < ranks; member++)
        MPI_Group_incl(everyone, 1, &member, &groups[member]);
    if (rank == VICTIM)
        die_soon();
    await_loss();
    if (rank == HEALTHY) {
        CHECK_EQ(MPI_Win_start(groups[0], 0, window), MPI_SUCCESS);
        CHECK_EQ(MPI_Put(&rank, 1, MPI_INT, 0, 1, 1, MPI_INT, window), MPI_SUCCESS);
        CHECK_EQ(MPI_Win_complete(window), MPI_SUCCESS);
        return sleep_until("done");
    }
    CHECK_EQ(MPI_Win_post(groups[HEALTHY], 0, window), MPI_SUCCESS);
    CHECK_EQ(MPI_Win_wait(window), MPI_SUCCESS);
    CHECK_EQ(exposed[1], HEALTHY);
    start_clock();
    CHECK_EQ(MPI_Win_post(groups[VICTIM], MPI_MODE_NOCHECK, window), MPI_SUCCESS);
    expect_failure(MPI_Win_wait(window));
    set_flag("done");
}

int main(int argc, char **argv)
{
    prepare_victim(argc, argv);
    return report_finalized(RUN_SCENARIOS(argc, argv, SCENARIO(unrelated_calls), SCENARIO(pending_operations),
                                          SCENARIO(held_lock), SCENARIO(queued_lock), SCENARIO(exposure)));
}
