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

struct traffic {
    const char *name;
    immediate_send *send;
    int count;
    MPI_Datatype type;
    int window, source, rounds;
};

/* Windows of messages from rank 0 to rank 1. Their receives, and that of the go-ahead, come first. */
static void windows(struct traffic it, char *buffer)
{
    static int tag;
    MPI_Aint lower_bound, extent;
    MPI_Type_get_extent(it.type, &lower_bound, &extent);
    MPI_Request requests[MOST];
    for (int round = 0; round < it.rounds; round++) {
        if (rank == 0) {
            MPI_Wait(&go_ahead, MPI_STATUS_IGNORE);
            MPI_Irecv(NULL, 0, MPI_BYTE, 1, TOKEN_TAG, WORLD, &go_ahead);
        }
        /* Tags never repeat, so a table that kept one entry for each would grow. */
        for (int i = 0; i < it.window; i++) {
            char *message = buffer + i * it.count * extent;
            if (rank == 0)
                it.send(message, it.count, it.type, 1, tag++, WORLD, &requests[i]);
            else
                MPI_Irecv(message, it.count, it.type, it.source, tag++, WORLD, &requests[i]);
        }
        if (rank == 1)
            tell(0);
        for (int i = 0; i < it.window; i++)
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    }
}

static void steady_state(void)
{
    CHECK_THAT(allocations > 0, "MPI_Init allocated nothing, so allocations are not being counted");
    MPI_Datatype vector, indexed;
    MPI_Type_vector(16, 32, 64, MPI_BYTE, &vector);
    MPI_Type_indexed(3, (int[]) { 5, 40, 19 }, (int[]) { 0, 8, 61 }, MPI_BYTE, &indexed);
    MPI_Type_commit(&vector);
    MPI_Type_commit(&indexed);
    const struct traffic cases[] = {
        { "lone", MPI_Isend, 8, MPI_BYTE, 1, 0, 200 },
        { "burst", MPI_Isend, 8, MPI_BYTE, MOST, 0, 20 },
        { "wildcard", MPI_Isend, 8, MPI_BYTE, 4, MPI_ANY_SOURCE, 50 },
        { "synchronous", MPI_Issend, 8, MPI_BYTE, 4, 0, 50 },
        { "two-buffer", MPI_Isend, 12 * KiB, MPI_BYTE, 4, 0, 20 },
        { "rendezvous", MPI_Isend, LARGE, MPI_BYTE, 2, 0, 8 },
        { "vector", MPI_Isend, 1, vector, 4, 0, 20 },
        { "indexed", MPI_Isend, 3, indexed, 4, 0, 20 },
    };
    char *buffer = blank(2 * LARGE);
    if (rank == 0)
        MPI_Irecv(NULL, 0, MPI_BYTE, 1, TOKEN_TAG, WORLD, &go_ahead);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        /* A queue may reach a new greatest depth late, but a cost for each message shows in every try. */
        long made = -1;
        for (int try = 0; try < 4; try++) {
            long before = allocations;
            windows(cases[i], buffer);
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
    MPI_Type_free(&indexed);
    free(buffer);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(steady_state));
}
