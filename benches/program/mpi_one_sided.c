/* Rank 0 works on the window of rank 1, which waits in MPI unless the case says otherwise. */

#include <mpi.h>
#include <string.h>

#include "mpi_one_sided.h"

enum { TARGET = 1 };

static MPI_Win window;

static void start_puts(const struct load *load)
{
    before_sending(load);
    for (int i = 0; i < load->count; i++)
        MPI_Put(outgoing(load, i), load->size, MPI_BYTE, TARGET, i * load->size, load->size, MPI_BYTE, window);
}

static void start_get(const struct load *load)
{
    MPI_Get(load->in, load->size * load->count, MPI_BYTE, TARGET, 0, load->size * load->count, MPI_BYTE, window);
}

static void put_step(const struct load *load)
{
    start_puts(load);
    MPI_Win_flush(TARGET, window);
    if (verifying) {
        start_get(load);
        MPI_Win_flush(TARGET, window);
        load_check(load, rank);
    }
}

static void get_step(const struct load *load)
{
    if (verifying)
        put_step(load);
    start_get(load);
    MPI_Win_flush(TARGET, window);
}

static void need_words(const struct load *load)
{
    if (load->size != sizeof(uint64_t))
        fail("this case needs %zu bytes", sizeof(uint64_t));
}

static uint64_t sum;

static void fetch_step(const struct load *load)
{
    uint64_t one = 1, old;
    need_words(load);
    MPI_Fetch_and_op(&one, &old, MPI_UINT64_T, TARGET, 0, MPI_SUM, window);
    MPI_Win_flush(TARGET, window);
    if (old != sum++)
        fail("wrong payload: a fetch found %llu", (unsigned long long) old);
}

static void lock_put_step(const struct load *load)
{
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, TARGET, 0, window);
    (verifying ? put_step : start_puts)(load);
    MPI_Win_unlock(TARGET, window);
}

static void lock_accumulate_step(const struct load *load)
{
    uint64_t one = 1;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, TARGET, 0, window);
    MPI_Accumulate(&one, 1, MPI_UINT64_T, TARGET, 0, 1, MPI_UINT64_T, MPI_SUM, window);
    sum++;
    if (verifying)
        fetch_step(load);
    MPI_Win_unlock(TARGET, window);
}

static void fence_step(const struct load *load)
{
    if (rank != TARGET)
        start_puts(load);
    MPI_Win_fence(0, window);
    if (verifying) {
        if (rank != TARGET)
            start_get(load);
        MPI_Win_fence(0, window);
        if (rank != TARGET)
            load_check(load, rank);
    }
}

/* The first is not timed, as a library may put off connecting, or taking the lock. */
static double repeat(void (*step)(const struct load *), struct load *load, long iterations)
{
    step(load);
    double start = now();
    for (long i = 0; i < iterations; i++) {
        next_payload(load);
        step(load);
    }
    return now() - start;
}

static double by_origin(void (*step)(const struct load *), struct load *load, long iterations)
{
    return rank == TARGET ? 0 : repeat(step, load, iterations);
}

static double under_lock(void (*step)(const struct load *), struct load *load, long iterations)
{
    if (rank == TARGET)
        return 0;
    MPI_Win_lock(MPI_LOCK_SHARED, TARGET, 0, window);
    double seconds = repeat(step, load, iterations);
    MPI_Win_unlock(TARGET, window);
    return seconds;
}

static double put(struct load *load, long iterations) { return under_lock(put_step, load, iterations); }
static double put_many(struct load *load, long iterations) { return put(load, iterations); }
static double get(struct load *load, long iterations) { return under_lock(get_step, load, iterations); }
static double fetch(struct load *load, long iterations) { return under_lock(fetch_step, load, iterations); }
static double lock_put(struct load *load, long iterations) { return by_origin(lock_put_step, load, iterations); }

static double put_fence(struct load *load, long iterations)
{
    MPI_Win_fence(0, window);
    return repeat(fence_step, load, iterations);
}

static double lock_busy(struct load *load, long iterations)
{
    need_words(load);
    MPI_Request end;
    double seconds = by_origin(lock_accumulate_step, load, iterations);
    MPI_Ibarrier(MPI_COMM_WORLD, &end);
    for (int done = 0; MPI_Test(&end, &done, MPI_STATUS_IGNORE), !done;)
        for (double start = now(); rank == TARGET && now() - start < 0.01;) {
        }
    return seconds;
}

static struct timing in_window(double (*run)(struct load *, long), struct load *load, long iterations, bool allocates)
{
    only_peer();
    size_t bytes = load->size * load->count;
    void *base = load->in;
    if (allocates)
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    else
        MPI_Win_create(base, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    memset(base, 0, bytes);
    sum = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    struct timing timing = {run(load, iterations), iterations};
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_free(&window);
    return timing;
}

#define DEFINE_ONE_SIDED(function, ...)                                                                                   \
    struct timing function##_created(struct load *load, long count) { return in_window(function, load, count, false); }   \
    struct timing function##_allocated(struct load *load, long count) { return in_window(function, load, count, true); }

ONE_SIDED_CASES(DEFINE_ONE_SIDED)
