/* The network under ferry's sockets fails, and the fabric does not. */
#include "death.h"

#include <linux/filter.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

static int tcp_state(int socket)
{
    struct tcp_info info;
    return getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t) { sizeof info }) ? -1 : info.tcpi_state;
}

/* Connects the two ranks, and returns the socket beside their link. The launcher's do not close on exec. */
static int connect_ranks(void)
{
    /* Only rank 0 calls, so that there is no second socket. */
    if (rank == 0)
        MPI_Send(NULL, 0, MPI_BYTE, 1, 0, WORLD);
    else
        MPI_Recv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    for (int socket = 0;; socket++) {
        CHECK_IS(socket, <, 1024);
        if (fcntl(socket, F_GETFD) == FD_CLOEXEC && tcp_state(socket) == TCP_ESTABLISHED)
            return socket;
    }
}

/* The test sets the flag once both ranks have logged the failure. */
static void outlive(void)
{
    progress_until("logged");
    swap_with(!rank, LARGE, WORLD);
    MPI_Barrier(WORLD);
    if (!unnoticed)
        return;
    if (rank == VICTIM)
        die_soon();
    start_clock();
    expect_failure(MPI_Recv(NULL, 0, MPI_BYTE, VICTIM, NEVER_SENT, WORLD, MPI_STATUS_IGNORE));
}

static void silence(void)
{
    int socket = connect_ranks();
    struct sock_fprog drop_all = { 1, &(struct sock_filter) BPF_STMT(BPF_RET | BPF_K, 0) };
    SYSTEM(setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &drop_all, sizeof drop_all));
    outlive();
}

static void reset(void)
{
    int socket = connect_ranks();
    if (rank == 0) {
        sleep_until("found");
        SYSTEM(connect(socket, &(struct sockaddr) { AF_UNSPEC, { 0 } }, sizeof(struct sockaddr)));
    } else {
        set_flag("found");
    }
    outlive();
}

int main(int argc, char **argv)
{
    prepare_victim(argc, argv);
    return report_finalized(RUN_SCENARIOS(argc, argv, SCENARIO(silence), SCENARIO(reset)));
}
