/* Two ranks of a node start their first large receives at once, so each makes a copy buffer and one gives its own up.
 * Rank 0's answer to the offer waits in its send queue all the while. The argument is the rank whose buffer is kept. */
#include "programs/signals.h"

#include <malloc.h>

enum { LARGE = 300000, SMALL = 8000, CROWD = 200 };
enum { LARGE_TAG, SMALL_TAG };

static int buffers_made;

/* Freed memory is spoilt and never used again, so that nothing can read it and be lucky. */
void free(void *memory)
{
    if (memory)
        memset(memory, '~', malloc_usable_size(memory));
}

/* MPICH keeps the buffer whose file has the later name. */
int mkstemp(char *pattern)
{
    if (arguments && rank >= 0) {
        strstr(pattern, "XXXXXX")[-1] = rank == atoi(arguments[0]) ? 'z' : 'a';
        buffers_made++;
    }
    return mkostemp(pattern, 0);
}

static void behind_a_crowd(void)
{
    static char out[LARGE], in[LARGE], small[SMALL];
    MPI_Request send, receive, crowd[CROWD];
    int peer = 1 - rank;
    fill(out, LARGE, rank);
    MPI_Isend(out, LARGE, MPI_BYTE, peer, LARGE_TAG, WORLD, &send);
    MPI_Probe(peer, LARGE_TAG, WORLD, MPI_STATUS_IGNORE);

    if (rank == 0) {
        await("not_reading");
        for (int i = 0; i < CROWD; i++)
            MPI_Isend(small, SMALL, MPI_BYTE, peer, SMALL_TAG, WORLD, &crowd[i]);
        MPI_Irecv(in, LARGE, MPI_BYTE, peer, LARGE_TAG, WORLD, &receive);
        announce("answer_queued");
        hear(peer);
        int has_crowd_left;
        MPI_Test(&crowd[CROWD - 1], &has_crowd_left, MPI_STATUS_IGNORE);
        CHECK(!has_crowd_left);
        announce("buffer_chosen");
        for (int i = 0; i < CROWD; i++)
            MPI_Wait(&crowd[i], MPI_STATUS_IGNORE);
    } else {
        announce("not_reading");
        await("answer_queued");
        MPI_Irecv(in, LARGE, MPI_BYTE, peer, LARGE_TAG, WORLD, &receive);
        tell(peer);
        await("buffer_chosen");
        for (int i = 0; i < CROWD; i++)
            MPI_Recv(small, SMALL, MPI_BYTE, peer, SMALL_TAG, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    MPI_Wait(&receive, MPI_STATUS_IGNORE);
    VERIFY(in, LARGE, peer);
    CHECK_EQ(buffers_made, 1);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(behind_a_crowd));
}
