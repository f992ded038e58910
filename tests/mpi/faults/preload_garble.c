/* Makes rank 2 receive wrong data: one bit flips in each long read that goes straight to a program's buffer. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define FLIPPED_BYTE 1000

ssize_t recvmsg(int socket, struct msghdr *message, int flags)
{
    typeof(recvmsg) * real = dlsym(RTLD_NEXT, "recvmsg");
    ssize_t len = real(socket, message, flags);
    struct iovec *buffer = message->msg_iov;
    if (len > FLIPPED_BYTE && buffer->iov_len > FLIPPED_BYTE && message->msg_iovlen == 2 &&
        strcmp(getenv("PMI_RANK"), "2") == 0)
        ((char *) buffer->iov_base)[FLIPPED_BYTE] ^= 1;
    return len;
}
