/* Fails each of ferry's set-up calls in turn, and prints what each attempt at MPI_Init left behind.
 * A failed MPI_Init ends its process, so each attempt is a child that starts as a job of its own. */
#include "faults.h"

enum { MOST_STEPS = 200, NO_SUCH_STEP = 77 };

static int descriptors_before;
static const char *outcome = "refused";

static int other_threads(void)
{
    /* A thread that has been joined stays listed for a moment. */
    for (int tries = 0; tries < 100 && entries_in("/proc/self/task") > 1; tries++)
        usleep(10000);
    return entries_in("/proc/self/task") - 1;
}

static void report(void)
{
    const char *failed = ledger()->last_failure();
    printf("attempt %s %s: objects=%lld mapped=%lld descriptors=%d threads=%d\n", failed ? failed : "nothing",
           outcome, ledger()->held(VERBS_OBJECTS), ledger()->held(MAPPED),
           open_descriptors() - descriptors_before, other_threads());
    fflush(stdout);
    _exit(failed ? 0 : NO_SUCH_STEP);
}

static void attempt(int step)
{
    descriptors_before = open_descriptors();
    atexit(report);
    ledger()->fail_step(step);
    MPI_Init(NULL, NULL);
    ledger()->fail_step(0);
    outcome = "started";
    printf("running: objects=%lld descriptors=%d\n", ledger()->held(VERBS_OBJECTS),
           open_descriptors() - descriptors_before);
    MPI_Finalize();
    exit(0);
}

int main(int argc, char **argv)
{
    if (argc > 1) {
        printf("Usage: LD_PRELOAD=preload_ledger.so %s\n", argv[0]);
        return strcmp(argv[1], "--help") ? 2 : 0;
    }
    unsetenv("PMI_FD");
    unsetenv("PMI_RANK");
    unsetenv("PMI_SIZE");
    for (int step = 1; step <= MOST_STEPS; step++) {
        pid_t child;
        int status;
        SYSTEM(child = fork());
        if (child == 0)
            attempt(step);
        SYSTEM(waitpid(child, &status, 0));
        if (WIFEXITED(status) && WEXITSTATUS(status) == NO_SUCH_STEP)
            return 0;
        CHECK_THAT(status == 0, "the attempt with a failure at step %d ended with status %#x", step, status);
    }
    FAIL("MPI_Init has more than %d steps", MOST_STEPS);
}
