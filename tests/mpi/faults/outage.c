/* Pairs of ranks, each with its connection in another state when the test cuts the link and sets "broken". */
#include "faults.h"

enum { IDLE, BUSY, FULL_WINDOW, OPENING };

/* Eager messages, and more of them than two sockets hold. */
#define PIECE (64 * KiB)
#define PIECES 256

static void announce(const char *news)
{
    char flag[32];
    snprintf(flag, sizeof flag, "%s%d", news, rank);
    set_flag(flag);
}

/* Sleeps between tests, since the ranks outnumber the cores. */
static bool completes(MPI_Request *request)
{
    for (int is_done = 0; !is_done;) {
        if (MPI_Test(request, &is_done, MPI_STATUS_IGNORE) != MPI_SUCCESS)
            return false;
        usleep(is_done ? 0 : 2000);
    }
    return true;
}

static bool talk(int state, int peer)
{
    MPI_Request requests[PIECES];
    int count = state == FULL_WINDOW ? PIECES : 1;
    bool sends = rank < peer;
    char *data = allocate(count * PIECE);
    if (sends)
        fill(data, count * PIECE, state);
    if (state != FULL_WINDOW || !sends) {
        announce("ready");
        bool is_late = state == IDLE ? sends : state == FULL_WINDOW;
        sleep_until(is_late ? "mended" : "broken");
    }
    for (int i = 0; i < count; i++) {
        char *piece = data + i * PIECE;
        if ((sends ? MPI_Issend(piece, PIECE, MPI_BYTE, peer, 0, WORLD, &requests[i])
             : MPI_Irecv(piece, PIECE, MPI_BYTE, peer, 0, WORLD, &requests[i])) != MPI_SUCCESS)
            return false;
    }
    announce("ready");
    for (int i = 0; i < count; i++)
        if (!completes(&requests[i]))
            return false;
    VERIFY(data, count * PIECE, state);
    free(data);
    return true;
}

static void every_state(void)
{
    int state = rank / 2, peer = rank ^ 1;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (state != OPENING)
        swap_with(peer, 1, WORLD);
    announce(talk(state, peer) ? "survived" : "lost");
    sleep_until("judged");
}

int main(int argc, char **argv) { return RUN_SCENARIOS(argc, argv, SCENARIO(every_state)); }
