/* What the programs in which rank 1 dies share. */
#pragma once

#include "faults.h"

#include <signal.h>

enum { VICTIM = 1, NEVER_SENT = 99, PATIENCE_SECONDS = 10 };

static bool unnoticed;
static double start;

static inline void die(void)
{
    if (unnoticed)
        raise(SIGKILL);
    _exit(0);
}

/* Gives rank 0 the time to enter its operation. */
static inline void die_soon(void)
{
    usleep(200000);
    die();
}

static inline void start_clock(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    start = now();
}

static inline void expect_failure(int error)
{
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(error, text, &length);
    CHECK_THAT(error_class(error) == MPIX_ERR_PROC_FAILED, "class %d: %s", error_class(error), text);
    CHECK_THAT(now() - start < PATIENCE_SECONDS, "the error took %.1f s", now() - start);
    for (char *end; (end = strchr(text, '\n'));)
        *end = ' ';
    printf("rank %d got: %s\n", rank, text);
    printf("it took %.2f s\n", now() - start);
}

static inline void connect_all_then_die(void)
{
    for (int peer = 0; peer < ranks; peer++)
        if (peer != rank)
            swap_with(peer, 8, WORLD);
    if (rank == VICTIM)
        die_soon();
    start_clock();
}

/* The launcher watches this process, which outlives the real rank. */
static inline void stand_in_for_child(void)
{
    pid_t child;
    SYSTEM(child = fork());
    if (child == 0)
        return;
    sleep_until("finalized");
    _exit(0);
}

static inline void prepare_victim(int argc, char **argv)
{
    const char *launched_as = getenv("PMI_RANK");
    unnoticed = argc > 2 && !strcmp(argv[2], "unnoticed");
    if (unnoticed && launched_as && atoi(launched_as) == VICTIM)
        stand_in_for_child();
}

static inline int report_finalized(int status)
{
    if (rank >= 0) {
        printf("rank %d finalized\n", rank);
        set_flag("finalized");
    }
    return status;
}
