/* Measures what ferry costs rank 0, and prints it as `figure NAME VALUE`. Needs preload_ledger. */
#include "faults.h"

#include <sys/syscall.h>

static _Atomic int lookups;

/* Counts the questions to the process manager, which is where peers' cards come from. */
ssize_t write(int file, const void *data, size_t bytes)
{
    lookups += bytes > 8 && !memcmp(data, "cmd=get ", 8);
    return syscall(SYS_write, file, data, bytes);
}

static void figures(const char *moment)
{
    printf("figure %s_memory %lld\n", moment, ferry_memory());
    printf("figure %s_pinned %lld\n", moment, pvar("ferry_pinned_bytes"));
    printf("figure %s_connections %lld\n", moment, connections());
    printf("figure %s_lookups %d\n", moment, lookups);
}

static const char *turn_of(int peer)
{
    static char flag[32];
    sprintf(flag, "turn%d", peer);
    return flag;
}

/* Enough traffic to earn whatever a busy peer gets. */
static void chat_with(int peer)
{
    for (int i = 0; i < 40; i++)
        swap_with(peer, i % 10 ? 8 : 6000, WORLD);
}

/* Rank 0 is measured before any contact, with one connection, and with all. The others sleep until
 * their turn, and again after it. */
static void peers(void)
{
    if (rank > 0) {
        sleep_until(turn_of(rank));
        chat_with(0);
        MPI_Ssend(NULL, 0, MPI_BYTE, 0, 1, WORLD);
        sleep_until("measured");
        return;
    }
    figures("start");
    for (int peer = 1; peer < ranks; peer++) {
        set_flag(turn_of(peer));
        chat_with(peer);
        MPI_Recv(NULL, 0, MPI_BYTE, peer, 1, WORLD, MPI_STATUS_IGNORE);
        if (peer == 1)
            figures("one");
    }
    figures("all");
    set_flag("measured");
}

/* Arguments: the number of messages, their size, and how many tags they are spread over. */
static void unexpected(void)
{
    int count = number_argument(0), bytes = number_argument(1), tags = number_argument(2);
    char *buffer = allocate(bytes);
    swap_with(!rank, 8, WORLD);
    long long before = ferry_memory();
    MPI_Barrier(WORLD);
    if (rank == 0) {
        while (pvar("ferry_unexpected_depth") < count)
            make_progress();
        /* A search for the newest makes ferry build whatever index it keeps. */
        MPI_Probe(1, (count - 1) % tags, WORLD, MPI_STATUS_IGNORE);
        printf("figure growth %lld\n", ferry_memory() - before);
    }
    for (int i = 0; i < count; i++) {
        if (rank == 0) {
            MPI_Recv(buffer, bytes, MPI_BYTE, 1, i % tags, WORLD, MPI_STATUS_IGNORE);
            VERIFY(buffer, bytes, i);
        } else {
            fill(buffer, bytes, i);
            MPI_Send(buffer, bytes, MPI_BYTE, 0, i % tags, WORLD);
        }
    }
}

int main(int argc, char **argv) { return RUN_SCENARIOS(argc, argv, SCENARIO(peers), SCENARIO(unexpected)); }
