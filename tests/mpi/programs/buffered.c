/* Once a buffered message is known to have been received, its room can be used again. */
#include "payloads.h"
#include "signals.h"

enum { ROUNDS = 5 };

static void attach(int messages, int bytes)
{
    int room = messages * (bytes + MPI_BSEND_OVERHEAD);
    MPI_Buffer_attach(allocate(room), room);
}

static void detach(void)
{
    void *buffer;
    MPI_Buffer_detach(&buffer, &(int) { 0 });
    free(buffer);
}

static void send_buffered(int bytes, int peer, int tag)
{
    void *buffer = payload(bytes, tag);
    MPI_Bsend(buffer, bytes, MPI_BYTE, peer, tag, WORLD);
    free(buffer);
}

static void to_oneself(void)
{
    attach(1, 8 * KiB);
    for (int round = 0; round < ROUNDS; round++) {
        send_buffered(8 * KiB, rank, round);
        receive_payload(8 * KiB, rank, round, WORLD);
    }
    detach();
}

/* The answer is there before its receive is posted, so that receive has no reason to poll. */
static void in_bursts(void)
{
    enum { BURST = 16, BYTES = 1000 };
    attach(BURST, BYTES);
    for (int round = 0; round < ROUNDS; round++) {
        for (int tag = 0; tag < BURST; tag++) {
            if (rank == 0)
                send_buffered(BYTES, 1, tag);
            else if (rank == 1)
                receive_payload(BYTES, 0, tag, WORLD);
        }
        if (rank == 0) {
            await("answered");
            hear(1);
        } else if (rank == 1) {
            tell(0);
            announce("answered");
        }
    }
    detach();
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(to_oneself), SCENARIO(in_bursts));
}
