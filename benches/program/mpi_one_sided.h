/* The one-sided cases. Each runs on a created window, and under a longer name on an allocated one. */

#include "bench.h"

#define ONE_SIDED_CASES(CASE)                                                                                  \
    CASE(put, "put", ONE_MESSAGE, "MPI_Put of NUMBER bytes, and MPI_Win_flush")                                \
    CASE(get, "get", ONE_MESSAGE, "MPI_Get of NUMBER bytes, and MPI_Win_flush")                                \
    CASE(fetch, "fetch", ONE_MESSAGE, "MPI_Fetch_and_op of 8 bytes, and MPI_Win_flush")                        \
    CASE(put_many, "puts", WINDOW, "64 small or 8 large puts, and one flush; all are one operation")           \
    CASE(lock_put, "lock-put", ONE_MESSAGE, "MPI_Win_lock, MPI_Put and MPI_Win_unlock")                        \
    CASE(put_fence, "put-fence", ONE_MESSAGE, "MPI_Put and MPI_Win_fence")                                     \
    CASE(lock_busy, "lock-busy", ONE_MESSAGE, "lock, accumulate and unlock on a rank that tests every 10 ms")

#define DECLARE_ONE_SIDED(function, ...) struct timing function##_created(struct load *, long), function##_allocated(struct load *, long);
#define LIST_ONE_SIDED(function, name, shape, help) \
    {name, help, shape, function##_created}, {name "-allocated", "the same in a window that MPI allocates", shape, function##_allocated},

ONE_SIDED_CASES(DECLARE_ONE_SIDED)

int only_peer(void);
