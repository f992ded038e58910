/* Expected messages must not touch the heap once the job is warm. The definitions here take the place
 * of the C library's, for libmpi and for Rust's allocator too. */
#include <errno.h>
#include <malloc.h>
#include <stdatomic.h>

#include "payloads.h"
#include "signals.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static atomic_long allocations;

void *malloc(size_t bytes) { allocations++; return __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { allocations++; return __libc_calloc(count, bytes); }
void *realloc(void *old, size_t bytes) { allocations++; return __libc_realloc(old, bytes); }
void *memalign(size_t alignment, size_t bytes) { allocations++; return __libc_memalign(alignment, bytes); }
void *aligned_alloc(size_t alignment, size_t bytes) { return memalign(alignment, bytes); }

int posix_memalign(void **memory, size_t alignment, size_t bytes)
{
    *memory = memalign(alignment, bytes);
    return *memory ? 0 : ENOMEM;
}

enum { MOST = 64 };

static MPI_Request go_ahead;

/* A window of messages from rank 0 to rank 1. Their receives, and that of the go-ahead, come first. */
static void windows(immediate_send *send, char *buffer, int bytes, MPI_Datatype type, int window, int source, int rounds)
{
    static int tag;
    int count = type == MPI_BYTE ? bytes : 1;
    MPI_Request requests[MOST];
    for (int round = 0; round < rounds; round++) {
        if (rank == 0) {
            MPI_Wait(&go_ahead, MPI_STATUS_IGNORE);
            MPI_Irecv(NULL, 0, MPI_BYTE, 1, TOKEN_TAG, WORLD, &go_ahead);
        }
        /* Tags never repeat, so a table that kept one entry for each would grow. */
        for (int i = 0; i < window; i++) {
            if (rank == 0)
                send(buffer + i * bytes, count, type, 1, tag++, WORLD, &requests[i]);
            else
                MPI_Irecv(buffer + i * bytes, count, type, source, tag++, WORLD, &requests[i]);
        }
        if (rank == 1)
            tell(0);
        for (int i = 0; i < window; i++)
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    }
}

static void steady_state(void)
{
    CHECK_THAT(allocations > 0, "MPI_Init allocated nothing, so allocations are not being counted");
    MPI_Datatype vector;
    MPI_Type_vector(16, 32, 64, MPI_BYTE, &vector);
    MPI_Type_commit(&vector);
    const struct { const char *name; immediate_send *send; MPI_Datatype type; int bytes, window, source, rounds; } cases[] = {
        { "lone", MPI_Isend, MPI_BYTE, 8, 1, 0, 200 },
        { "burst", MPI_Isend, MPI_BYTE, 8, MOST, 0, 20 },
        { "wildcard", MPI_Isend, MPI_BYTE, 8, 4, MPI_ANY_SOURCE, 50 },
        { "synchronous", MPI_Issend, MPI_BYTE, 8, 4, 0, 50 },
        { "two-buffer", MPI_Isend, MPI_BYTE, 12 * KiB, 4, 0, 20 },
        { "rendezvous", MPI_Isend, MPI_BYTE, LARGE, 2, 0, 8 },
        { "vector", MPI_Isend, vector, KiB, 4, 0, 20 },
    };
    char *buffer = blank(2 * LARGE);
    if (rank == 0)
        MPI_Irecv(NULL, 0, MPI_BYTE, 1, TOKEN_TAG, WORLD, &go_ahead);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        /* A queue may reach a new greatest depth late, but a cost for each message shows in every try. */
        long made = -1;
        for (int try = 0; try < 4; try++) {
            long before = allocations;
            windows(cases[i].send, buffer, cases[i].bytes, cases[i].type, cases[i].window, cases[i].source,
                    cases[i].rounds);
            made = made == 0 ? 0 : allocations - before;
        }
        CHECK_THAT(made == 0, "%ld allocations for %d %s messages", made, cases[i].window * cases[i].rounds,
                   cases[i].name);
    }
    if (rank == 0)
        MPI_Wait(&go_ahead, MPI_STATUS_IGNORE);
    else
        tell(0);
    MPI_Type_free(&vector);
    free(buffer);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(steady_state));
}
