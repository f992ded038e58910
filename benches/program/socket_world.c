/* The floor for TCP: two processes that busy-poll one loopback connection, with no headers and no
 * matching. They take the first and the last core of those that the program may run on. */

#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench.h"

static int connection;

static int checked(int result, const char *call)
{
    if (result < 0)
        fail("%s: %s", call, strerror(errno));
    return result;
}

static void bind_to_a_core(void)
{
    cpu_set_t cores;
    checked(sched_getaffinity(0, sizeof cores, &cores), "sched_getaffinity");
    int core = rank == 0 ? 0 : CPU_SETSIZE - 1;
    while (!CPU_ISSET(core, &cores))
        core += rank == 0 ? 1 : -1;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    checked(sched_setaffinity(0, sizeof cores, &cores), "sched_setaffinity");
}

void world_start(void)
{
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *address = (struct sockaddr *) &loopback;
    socklen_t length = sizeof loopback;
    int listener = checked(socket(AF_INET, SOCK_STREAM, 0), "socket"), ends[2];
    checked(bind(listener, address, length), "bind");
    checked(listen(listener, 1), "listen");
    checked(getsockname(listener, address, &length), "getsockname");
    ends[0] = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
    checked(connect(ends[0], address, length), "connect");
    ends[1] = checked(accept(listener, NULL, NULL), "accept");
    close(listener);

    ranks = 2;
    rank = checked(fork(), "fork") == 0;
    connection = ends[rank];
    close(ends[1 - rank]);
    checked(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int) {1}, sizeof(int)), "setsockopt");
    bind_to_a_core();
}

void world_finish(void)
{
    int status;
    if (rank == 0 && (wait(&status) < 0 || status != 0))
        fail("the second process failed");
}

/* The bytes moved by a call that may have found the socket full or empty. */
static size_t moved(ssize_t result)
{
    if (result == 0)
        fail("the other process has gone");
    return result < 0 && errno == EAGAIN ? 0 : checked(result, "the connection");
}

static void send_all(const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;)
        done += moved(send(connection, (const char *) bytes + done, size - done, MSG_DONTWAIT | MSG_NOSIGNAL));
}

static void receive_all(void *bytes, size_t size)
{
    for (size_t done = 0; done < size;)
        done += moved(recv(connection, (char *) bytes + done, size - done, MSG_DONTWAIT));
}

long world_follow_rank_0(long value)
{
    if (rank == 0)
        send_all(&value, sizeof value);
    else
        receive_all(&value, sizeof value);
    return value;
}

static void send_load(const struct load *load)
{
    before_sending(load);
    for (int i = 0; i < load->count; i++)
        send_all(outgoing(load, i), load->size);
}

static void receive_load(const struct load *load)
{
    for (int i = 0; i < load->count; i++)
        receive_all(incoming(load, i), load->size);
    after_receiving(load, 1 - rank);
}

static struct timing ping_pong(struct load *load, long iterations)
{
    double start = now();
    for (long i = 0; i < iterations; i++, next_payload(load)) {
        (rank == 0 ? send_load : receive_load)(load);
        (rank == 0 ? receive_load : send_load)(load);
    }
    return (struct timing) {now() - start, 2 * iterations};
}

static struct timing stream(struct load *load, long iterations)
{
    char acknowledgement = 0;
    double start = now();
    for (long i = 0; i < iterations; i++, next_payload(load))
        if (rank == 0) {
            send_load(load);
            receive_all(&acknowledgement, 1);
        } else {
            receive_load(load);
            send_all(&acknowledgement, 1);
        }
    return (struct timing) {now() - start, iterations * load->count};
}

const struct bench_case CASES[] = {
    {"pingpong", "NUMBER bytes go there and back; each way is an operation", ONE_MESSAGE, ping_pong},
    {"stream", "windows of 64 small or 8 large sends, each acknowledged", WINDOW, stream},
    {NULL, NULL, 0, NULL},
};
