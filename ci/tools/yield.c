/* Preloaded into runs on MPICH's own netmod, which never gives up its core while it waits. Without
 * this, a baseline with more ranks than cores takes a time slice for every message. */

#define _GNU_SOURCE
#include <poll.h>
#include <sched.h>
#include <time.h>

int poll(struct pollfd *descriptors, nfds_t count, int milliseconds)
{
    struct timespec limit = { milliseconds / 1000, milliseconds % 1000 * 1000000L };
    int ready = ppoll(descriptors, count, milliseconds < 0 ? NULL : &limit, NULL);

    if (ready == 0 && milliseconds == 0)
        sched_yield();
    return ready;
}
