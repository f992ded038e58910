/* Rank 0 sends and then stays outside MPI until its messages have arrived, so nothing can be waiting for
 * its next call. Each receiver prints how long after the last send it had them all. */
#include "signals.h"

enum { BURST = 1000, BYTES = 24 };

static void send_and_compute(const char *name, int receiver, int count, bool blocking)
{
    static char messages[BURST][BYTES];
    static MPI_Request requests[BURST];
    char ready[64], start[64], arrived[64];
    snprintf(ready, sizeof ready, "%s-ready", name);
    snprintf(start, sizeof start, "%s-start", name);
    snprintf(arrived, sizeof arrived, "%s-arrived", name);
    double last_arrival;

    if (rank == 0) {
        announce(start);
        await(ready);
        for (int i = 0; i < count; i++)
            fill(messages[i], BYTES, i);
        for (int i = 0; i < count; i++) {
            if (blocking)
                MPI_Send(messages[i], BYTES, MPI_BYTE, receiver, 0, WORLD);
            else
                MPI_Isend(messages[i], BYTES, MPI_BYTE, receiver, 0, WORLD, &requests[i]);
        }
        double last_send = now();
        await_note(arrived, &last_arrival, sizeof last_arrival);
        printf("%s delay=%.6f\n", name, last_arrival - last_send);
        for (int i = 0; !blocking && i < count; i++)
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    } else if (rank == receiver) {
        await(start);
        announce(ready);
        for (int i = 0; i < count; i++) {
            MPI_Recv(messages[i], BYTES, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            VERIFY(messages[i], BYTES, i);
        }
        last_arrival = now();
        leave_note(arrived, &last_arrival, sizeof last_arrival);
    }
}

static void then_compute(void)
{
    CHECK_EQ(ranks, 4);
    send_and_compute("first-lone-isend", 1, 1, false);
    send_and_compute("first-isends", 2, BURST, false);
    send_and_compute("first-sends", 3, BURST, true);
    send_and_compute("few-isends", 1, 10, false);
    send_and_compute("few-sends", 1, 20, true);
    send_and_compute("isends", 1, BURST, false);
    send_and_compute("sends", 1, BURST, true);
    /* A rank in MPI_Finalize would spin, and take a core from the two being timed. */
    char done[32];
    for (int other = 1; other < ranks; other++) {
        snprintf(done, sizeof done, "done-%d", other);
        if (rank == 0)
            announce(done);
        else if (rank == other)
            await(done);
    }
}

static void connected_then_compute(void)
{
    MPI_Barrier(WORLD);
    send_and_compute("sends", 1, BURST, true);
    send_and_compute("isends", 1, BURST, false);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(then_compute), SCENARIO(connected_then_compute));
}
