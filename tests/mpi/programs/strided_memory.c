/* A huge strided message must be packed a piece at a time. The argument is its size in MiB. */
#include "payloads.h"
#include "process.h"

enum { BLOCK = 256, STRIDE = 264 };

/* Pools that are touched for the first time count as growth too. */
static const long long ALLOWANCE = 8 * MiB;

static void transfer(bool one_sided)
{
    int blocks = atoi(arguments[0]) * (MiB / BLOCK);
    size_t span = (size_t) blocks * STRIDE;
    CHECK_IS((long long) blocks * BLOCK, >=, 2 * ALLOWANCE);
    char *buffer = blank(span);
    for (int i = 0; rank == 0 && i < blocks; i++)
        fill(buffer + (size_t) i * STRIDE, BLOCK, i);
    MPI_Datatype type;
    MPI_Type_vector(blocks, BLOCK, STRIDE, MPI_BYTE, &type);
    MPI_Type_commit(&type);

    long long before = memory_status("VmRSS:");
    if (one_sided) {
        MPI_Win window;
        MPI_Win_create(buffer, span, 1, MPI_INFO_NULL, WORLD, &window);
        MPI_Win_fence(0, window);
        if (rank == 0)
            MPI_Put(buffer, 1, type, 1, 0, 1, type, window);
        MPI_Win_fence(0, window);
        MPI_Win_free(&window);
    } else if (rank == 0) {
        MPI_Send(buffer, 1, type, 1, 0, WORLD);
    } else {
        MPI_Message message;
        MPI_Mprobe(0, 0, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(buffer, 1, type, &message, MPI_STATUS_IGNORE);
    }
    CHECK_IS(memory_status("VmHWM:") - before, <, ALLOWANCE);

    for (int i = 0; i < blocks; i++) {
        VERIFY(buffer + (size_t) i * STRIDE, BLOCK, i);
        CHECK(is_blank(buffer + (size_t) i * STRIDE + BLOCK, STRIDE - BLOCK));
    }
    MPI_Type_free(&type);
    free(buffer);
}

static void message(void) { transfer(false); }
static void put(void) { transfer(true); }

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(message), SCENARIO(put));
}
