/* Once the program has set `test_holds_a_lock`, ferry's own threads block in epoll until it is cleared, as they would
 * on a lock of the allocator's that the program holds. */
#include <dlfcn.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <unistd.h>

volatile bool test_holds_a_lock, test_has_a_waiter;

int epoll_wait(int set, struct epoll_event *events, int room, int timeout)
{
    typeof(epoll_wait) * real = dlsym(RTLD_NEXT, "epoll_wait");
    for (; gettid() != getpid() && test_holds_a_lock; usleep(1000))
        test_has_a_waiter = true;
    return real(set, events, room, timeout);
}
