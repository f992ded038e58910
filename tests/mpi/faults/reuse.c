/* Rank 0 sends to rank 1 from the same middle-sized buffers, again and again. */
#include "faults.h"

enum { ROUNDS = 24, MIDDLE = 32 * KiB };

static void repeat(char *buffer)
{
    for (int round = 0; round < ROUNDS; round++)
        transfer(buffer, MIDDLE);
}

static void private(void) { repeat(private_pages(MIDDLE)); }
static void shared(void) { repeat(map_pages(NULL, MIDDLE, MAP_SHARED, -1)); }
static void large(void) { transfer(private_pages(256 * KiB), 256 * KiB); }

static void read_only(void)
{
    char *buffer = private_pages(MIDDLE);
    if (rank == 0) {
        fill(buffer, MIDDLE, 1);
        SYSTEM(mprotect(buffer, MIDDLE, PROT_READ));
    }
    for (int round = 0; round < ROUNDS; round++) {
        if (rank == 0) {
            MPI_Send(buffer, MIDDLE, MPI_BYTE, 1, 0, WORLD);
        } else {
            memset(buffer, 0, MIDDLE);
            MPI_Recv(buffer, MIDDLE, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            VERIFY(buffer, MIDDLE, 1);
        }
    }
}

/* Fills the cache with as many buffers as the argument says, meets rank 2, and then uses them again. */
static void third_peer(void)
{
    int count = number_argument(0);
    char *buffers = private_pages(count * MIDDLE);
    for (int i = 0; rank < 2 && i < count; i++)
        transfer(buffers + i * MIDDLE, MIDDLE);
    if (rank == 0)
        MPI_Ssend(NULL, 0, MPI_BYTE, 2, 0, WORLD);
    if (rank == 2)
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; rank < 2 && i < count; i++)
        transfer(buffers + i * MIDDLE, MIDDLE);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(private), SCENARIO(shared), SCENARIO(large), SCENARIO(read_only),
                         SCENARIO(third_peer));
}
