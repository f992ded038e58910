/* Refuses a process's first listen, as the kernel does to two that start to listen on one port at once. */
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int listen(int socket, int backlog)
{
    static int calls;
    if (calls++ > 0)
        return syscall(SYS_listen, socket, backlog);
    errno = EADDRINUSE;
    return -1;
}
