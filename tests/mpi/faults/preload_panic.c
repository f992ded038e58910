/* Makes ferry panic: once the program has set `test_wants_panic`, epoll reports more events than it was asked for. */
#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>
#include <sys/epoll.h>

volatile bool test_wants_panic;

int epoll_wait(int set, struct epoll_event *events, int room, int timeout)
{
    typeof(epoll_wait) * real = dlsym(RTLD_NEXT, "epoll_wait");
    if (!test_wants_panic)
        return real(set, events, room, timeout);
    memset(events, 0, room * sizeof *events);
    return room + 1;
}
