/* Several process groups, and peers that leave while others go on. */
#include <arpa/inet.h>
#include <sys/socket.h>

#include "payloads.h"
#include "signals.h"

static char *program;

static MPI_Comm spawn_children(const char *their_scenario, int count)
{
    MPI_Comm children;
    MPI_Comm_spawn(program, (char *[]) { (char *) their_scenario, NULL }, count, MPI_INFO_NULL, 0, WORLD,
                   &children, MPI_ERRCODES_IGNORE);
    return children;
}

static MPI_Comm parents(void)
{
    MPI_Comm comm;
    MPI_Comm_get_parent(&comm);
    CHECK_THAT(comm != MPI_COMM_NULL, "this scenario is for spawned processes");
    return comm;
}

static void talk_and_disconnect(MPI_Comm inter)
{
    exchange_with_all(inter, SMALL);
    exchange_with_all(inter, LARGE);
    MPI_Comm_disconnect(&inter);
}

static void child(void)
{
    talk_and_disconnect(parents());
}

static void spawn(void)
{
    talk_and_disconnect(spawn_children("child", 2));
}

/* Open MPI 4.1 hangs in disconnecting a merged communicator, over any transport. */
#ifdef OPEN_MPI
#define end_merged MPI_Comm_free
#else
#define end_merged MPI_Comm_disconnect
#endif

/* Three groups, each with a rank 0, end up in one communicator. The two children have never met. */
static void merge_and_talk(MPI_Comm inter, bool is_newcomer)
{
    MPI_Comm all;
    MPI_Intercomm_merge(inter, is_newcomer, &all);
    exchange_with_all(all, SMALL);
    exchange_with_all(all, LARGE);
    end_merged(&all);
    MPI_Comm_disconnect(&inter);
}

static void add_a_third_group(MPI_Comm inter, bool is_child)
{
    MPI_Comm two_groups, newcomer;
    MPI_Intercomm_merge(inter, is_child, &two_groups);
    MPI_Comm_spawn(program, (char *[]) { "second_child", NULL }, 1, MPI_INFO_NULL, 0, two_groups, &newcomer,
                   MPI_ERRCODES_IGNORE);
    merge_and_talk(newcomer, false);
    end_merged(&two_groups);
    MPI_Comm_disconnect(&inter);
}

static void three_groups(void) { add_a_third_group(spawn_children("first_child", 1), false); }
static void first_child(void) { add_a_third_group(parents(), true); }
static void second_child(void) { merge_and_talk(parents(), true); }

/* Two jobs in one folder. They meet twice, so that closed connections have to open again. */
enum { MEETINGS = 2 };

static void server(void)
{
    char port[MPI_MAX_PORT_NAME] = "";
    if (rank == 0) {
        MPI_Open_port(MPI_INFO_NULL, port);
        leave_note("port", port, sizeof port);
    }
    for (int i = 0; i < MEETINGS; i++) {
        MPI_Comm clients;
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, WORLD, &clients);
        talk_and_disconnect(clients);
    }
    if (rank == 0)
        MPI_Close_port(port);
}

static void client(void)
{
    char port[MPI_MAX_PORT_NAME] = "";
    if (rank == 0)
        await_note("port", port, sizeof port);
    for (int i = 0; i < MEETINGS; i++) {
        MPI_Comm servers;
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &servers);
        talk_and_disconnect(servers);
    }
}

/* The same between the two halves of one job, which needs no server that both launchers know. */
static void halves_meet(void)
{
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm half, other;
    MPI_Comm_split(WORLD, rank % 2, 0, &half);
    if (rank == 0)
        MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, WORLD);
    for (int i = 0; i < MEETINGS; i++) {
        (rank % 2 ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, half, &other);
        talk_and_disconnect(other);
    }
    if (rank == 0)
        MPI_Close_port(port);
    MPI_Comm_free(&half);
}

static void join_over(int link)
{
    MPI_Comm other;
    CHECK(link >= 0);
    MPI_Comm_join(link, &other);
    close(link);
    talk_and_disconnect(other);
}

/* The last rank of each job joins, so neither is its group's root. */
static void join_listening(void)
{
    if (rank != ranks - 1)
        return;
    struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, (struct sockaddr *) &address, sizeof address) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, (struct sockaddr *) &address, &(socklen_t) { sizeof address }) == 0);
    leave_note("address", &address, sizeof address);
    join_over(accept(listener, NULL, NULL));
    close(listener);
}

static void join_calling(void)
{
    if (rank != ranks - 1)
        return;
    struct sockaddr_in address;
    await_note("address", &address, sizeof address);
    int link = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(link, (struct sockaddr *) &address, sizeof address) == 0);
    join_over(link);
}

/* None of this sends, so none of it may leave CH3 believing that there is a connection to close. */
static void look_for_messages(int peer, MPI_Comm comm)
{
    int found, cancelled;
    MPI_Message message;
    MPI_Request request;
    MPI_Status status;
    CHECK(!has_arrived(peer, 0, comm));
    MPI_Improbe(peer, 0, comm, &found, &message, &status);
    CHECK(!found);
    MPI_Irecv(NULL, 0, MPI_BYTE, peer, 0, comm, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
}

static void look_at_a_finalized_stranger(void)
{
    if (rank == 1) {
        MPI_Finalize();
        announce("finalized");
    } else if (rank == 0) {
        await("finalized");
        look_for_messages(1, WORLD);
    }
}

/* Only the roots talk during a spawn, so the last child and the last parent are strangers. */
static void look_at_a_stranger_then_disconnect(void)
{
    MPI_Comm children = spawn_children("silent_child", 2);
    if (rank == ranks - 1)
        look_for_messages(1, children);
    MPI_Comm_disconnect(&children);
}

static void silent_child(void)
{
    MPI_Comm comm = parents();
    MPI_Comm_disconnect(&comm);
}

/* Rank 0 is in MPI_Finalize with its sends still queued. CLOSE must not overtake them. */
static void close_follows_messages(void)
{
    enum { MESSAGES = 300, BYTES = 5000 };
    for (int tag = 0; tag < MESSAGES; tag++) {
        if (rank == 0) {
            struct outgoing send = start_payload(MPI_Isend, BYTES, 1, tag, WORLD);
            MPI_Request_free(&send.request);
        } else if (rank == 1) {
            if (tag == 0)
                await("finalizing");
            receive_payload(BYTES, 0, tag, WORLD);
        }
    }
    if (rank == 0)
        announce("finalizing");
}

int main(int argc, char **argv)
{
    program = argv[0];
    return RUN_SCENARIOS(argc, argv, SCENARIO(spawn), SCENARIO(child), SCENARIO(three_groups),
                         SCENARIO(first_child), SCENARIO(second_child), SCENARIO(server), SCENARIO(client),
                         SCENARIO(join_listening), SCENARIO(join_calling), SCENARIO(look_at_a_finalized_stranger),
                         SCENARIO(look_at_a_stranger_then_disconnect), SCENARIO(silent_child),
                         SCENARIO(close_follows_messages), SCENARIO(halves_meet));
}
