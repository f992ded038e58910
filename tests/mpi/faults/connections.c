/* Opening and closing connections: all at once, with few descriptors, among strangers, between jobs. */
#include "faults.h"

#include <netdb.h>
#include <sys/resource.h>

static char *program;

/* Everyone sends to everyone before anyone receives. */
static void storm(void)
{
    enum { BYTES = 4 * KiB };
    char *out = allocate(ranks * BYTES), in[BYTES];
    MPI_Request *sends = allocate(ranks * sizeof *sends);
    for (int peer = 0; peer < ranks; peer++) {
        fill(out + peer * BYTES, BYTES, rank * ranks + peer);
        MPI_Isend(out + peer * BYTES, BYTES, MPI_BYTE, peer, 0, WORLD, &sends[peer]);
    }
    for (int peer = 0; peer < ranks; peer++) {
        MPI_Recv(in, BYTES, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
        VERIFY(in, BYTES, peer * ranks + rank);
    }
    for (int peer = 0; peer < ranks; peer++)
        MPI_Wait(&sends[peer], MPI_STATUS_IGNORE);
    free(out);
    free(sends);
}

/* Leaves room for two more descriptors. The argument says whether the hard limit comes down too. */
static void storm_with_two_descriptors(void)
{
    struct rlimit limit;
    int first = dup(1), second = dup(1);
    close(first);
    close(second);
    SYSTEM(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = second + 1;
    if (number_argument(0))
        limit.rlim_max = limit.rlim_cur;
    SYSTEM(setrlimit(RLIMIT_NOFILE, &limit));
    storm();
}

static void pairs(void)
{
    for (int peer = 0; peer < ranks; peer++) {
        if (peer != rank) {
            swap_with(peer, 8, WORLD);
            swap_with(peer, LARGE, WORLD);
        }
    }
}

static void print_endpoint(const char *kind, int socket, typeof(getsockname) *get_name)
{
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    char host[NI_MAXHOST], port[NI_MAXSERV];
    if (get_name(socket, (struct sockaddr *) &address, &length) == 0 &&
        (address.ss_family == AF_INET || address.ss_family == AF_INET6)) {
        CHECK_EQ(getnameinfo((struct sockaddr *) &address, length, host, sizeof host, port, sizeof port,
                             NI_NUMERICHOST | NI_NUMERICSERV), 0);
        printf("rank %d %s %s port %s\n", rank, kind, host, port);
    }
}

/* ferry's sockets close on exec. Those that the launcher let us inherit cannot. */
static void print_sockets(void)
{
    for (int socket = 0; socket < 1024; socket++) {
        int listens;
        if (fcntl(socket, F_GETFD) == FD_CLOEXEC &&
            getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t) { sizeof listens }) == 0)
            print_endpoint(listens ? "listens on" : "talks to", socket, listens ? getsockname : getpeername);
    }
}

/* No rank finalizes before the other has looked at its sockets. */
static void show_sockets(void)
{
    pairs();
    print_sockets();
    MPI_Barrier(WORLD);
}

/* The test visits the listeners, and sets "visited". Only then do the ranks connect. */
static void await_visitors(void)
{
    print_sockets();
    long long before = ferry_memory();
    progress_until("visited");
    printf("rank %d grew by %lld bytes\n", rank, ferry_memory() - before);
    pairs();
}

/* Each rank's last acts, at moments that the seed chooses, are sends that it never waits for. */
static void ragged_finalize(void)
{
    const size_t sizes[] = { 8, 8, 8, 8, 8, 8, 20 * KiB, LARGE, 8 };
    srand(number_argument(0) * ranks + rank);
    int receive_first = number_argument(0) % ranks;
    for (int turn = 0; turn < 2; turn++) {
        usleep(rand() % 2 ? rand() % 30000 : 0);
        for (int i = 0; i < COUNT_OF(sizes); i++) {
            char *buffer = allocate(sizes[i]);
            if ((turn == 0) == (rank == receive_first)) {
                int peer = (rank + ranks - 1) % ranks;
                MPI_Recv(buffer, sizes[i], MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
                VERIFY(buffer, sizes[i], 100 * peer + i);
            } else {
                MPI_Request request;
                fill(buffer, sizes[i], 100 * rank + i);
                MPI_Isend(buffer, sizes[i], MPI_BYTE, (rank + 1) % ranks, 0, WORLD, &request);
                MPI_Request_free(&request);
            }
        }
    }
}

/* Scenarios between jobs, of one rank each. */

static void use_and_disconnect(MPI_Comm other_job)
{
    swap_with(0, 8, other_job);
    swap_with(0, LARGE, other_job);
    MPI_Comm_disconnect(&other_job);
}

/* A connection may finish closing after MPI_Comm_disconnect, so each measure is the least of a few. */
static void repeat_without_growth(MPI_Comm (*meet)(void))
{
    enum { SAMPLES = 3, SLACK = 256 };
    int rounds = number_argument(0), descriptors[2] = { INT32_MAX, INT32_MAX };
    long long memory[2] = { INT64_MAX, INT64_MAX };
    for (int round = 0; round < rounds; round++) {
        use_and_disconnect(meet());
        int late = round >= rounds - SAMPLES;
        if (!late && (round == 0 || round > SAMPLES))
            continue;
        for (double start = now(); now() - start < 0.02;)
            make_progress();
        if (open_descriptors() < descriptors[late])
            descriptors[late] = open_descriptors();
        if (ferry_memory() < memory[late])
            memory[late] = ferry_memory();
    }
    CHECK_IS(descriptors[1], <=, descriptors[0]);
    CHECK_IS(memory[1] - SLACK, <=, memory[0]);
}

static MPI_Comm accept_client(void)
{
    static char port[MPI_MAX_PORT_NAME];
    MPI_Comm client;
    if (!*port) {
        MPI_Open_port(MPI_INFO_NULL, port);
        print_sockets();
        printf("port name: %s\n", port);
    }
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &client);
    return client;
}

static MPI_Comm connect_to_server(void)
{
    MPI_Comm server;
    CHECK_THAT(arguments[0] && arguments[1], "the arguments are rounds and a port name");
    MPI_Comm_connect(arguments[1], MPI_INFO_NULL, 0, MPI_COMM_SELF, &server);
    return server;
}

static MPI_Comm spawn_child(void)
{
    MPI_Comm child;
    MPI_Comm_spawn(program, (char *[]) { "spawned", NULL }, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &child,
                   MPI_ERRCODES_IGNORE);
    return child;
}

static void serve_once(void) { use_and_disconnect(accept_client()); }
static void connect_once(void) { use_and_disconnect(connect_to_server()); }
static void serve(void) { repeat_without_growth(accept_client); }
static void connect_again(void) { repeat_without_growth(connect_to_server); }
static void spawn(void) { repeat_without_growth(spawn_child); }

static void spawned(void)
{
    MPI_Comm parent;
    MPI_Comm_get_parent(&parent);
    use_and_disconnect(parent);
}

int main(int argc, char **argv)
{
    program = argv[0];
    return RUN_SCENARIOS(argc, argv, SCENARIO(storm), SCENARIO(storm_with_two_descriptors), SCENARIO(pairs),
                         SCENARIO(show_sockets), SCENARIO(await_visitors), SCENARIO(ragged_finalize),
                         SCENARIO(serve_once), SCENARIO(connect_once), SCENARIO(serve),
                         SCENARIO(connect_again), SCENARIO(spawn), SCENARIO(spawned));
}
