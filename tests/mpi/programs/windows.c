/* What ferry's own windows add to MPI's. The argument is their flavour: created, allocated or dynamic. */
#include "signals.h"

#include <complex.h>

enum { WORDS = 40000, GUARD = 64 };

static MPI_Win window;
static int64_t *exposed;
static MPI_Aint starts[64];

static bool is(const char *flavour)
{
    return !strcmp(arguments[0], flavour);
}

static void open_window(void)
{
    MPI_Aint bytes = WORDS * sizeof *exposed, start = 0;
    if (is("allocated")) {
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, WORLD, &exposed, &window);
        memset(exposed, 0, bytes);
    } else {
        exposed = (int64_t *) allocate(bytes + 2 * GUARD * sizeof *exposed) + GUARD;
    }
    if (is("created"))
        MPI_Win_create(exposed, bytes, 1, MPI_INFO_NULL, WORLD, &window);
    if (is("dynamic")) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
        MPI_Win_attach(window, exposed, bytes / 2);
        MPI_Win_attach(window, exposed + WORDS / 2, bytes / 2);
        MPI_Get_address(exposed, &start);
    }
    MPI_Allgather(&start, 1, MPI_AINT, starts, 1, MPI_AINT, WORLD);
}

static void close_window(void)
{
    MPI_Win_free(&window);
    if (is("allocated"))
        return;
    for (int i = 0; i < GUARD; i++)
        CHECK(exposed[-1 - i] == 0 && exposed[WORDS + i] == 0);
    free(exposed - GUARD);
}

static MPI_Aint at(int target, MPI_Aint word)
{
    return starts[target] + word * (MPI_Aint) sizeof *exposed;
}

static MPI_Datatype every_other(int count)
{
    MPI_Datatype type;
    MPI_Type_vector(count, 1, 2, MPI_INT64_T, &type);
    MPI_Type_commit(&type);
    return type;
}

static void use_everything_on(int target)
{
    static int64_t sent[WORDS], got[WORDS];
    int64_t five = 5, nine = 9, old[3];
    MPI_Datatype gaps = every_other(WORDS / 2);
    MPI_Request request;
    fill(sent, sizeof sent, target);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window);
    MPI_Put(sent, WORDS, MPI_INT64_T, target, at(target, 0), WORDS, MPI_INT64_T, window);
    MPI_Win_flush(target, window);
    MPI_Rget(got, WORDS, MPI_INT64_T, target, at(target, 0), WORDS, MPI_INT64_T, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    VERIFY(got, sizeof got, target);
    MPI_Win_unlock(target, window);

    MPI_Win_lock_all(0, window);
    MPI_Accumulate(sent, 1, gaps, target, at(target, 0), 1, gaps, MPI_BXOR, window);
    MPI_Fetch_and_op(&five, &old[0], MPI_INT64_T, target, at(target, 0), MPI_SUM, window);
    MPI_Compare_and_swap(&nine, &five, &old[1], MPI_INT64_T, target, at(target, 0), window);
    MPI_Get_accumulate(NULL, 0, MPI_BYTE, got, WORDS, MPI_INT64_T, target, at(target, 0), WORDS, MPI_INT64_T, MPI_NO_OP, window);
    MPI_Win_unlock_all(window);
    CHECK(old[0] == 0 && old[1] == 5 && got[0] == 9);
    for (int i = 1; i < WORDS; i++)
        CHECK_EQ(got[i], i % 2 ? sent[i] : 0);
    MPI_Type_free(&gaps);
}

/* On 8 ranks or more, making the window leaves rank 0 unconnected to some. */
static void targets_compute(void)
{
    char name[32];
    open_window();
    for (int other = 1; other < ranks; other++) {
        snprintf(name, sizeof name, "away-%d", other);
        if (rank == 0 || rank == other)
            (rank ? announce : await)(name);
    }
    for (int target = 1; rank == 0 && target < ranks; target++)
        use_everything_on(target);
    for (int other = 1; other < ranks; other++) {
        snprintf(name, sizeof name, "back-%d", other);
        if (rank == 0 || rank == other)
            (rank ? await : announce)(name);
    }
    close_window();
}

/* A token goes round, and each rank only looks at its own memory. */
static void polling(void)
{
    int next = (rank + 1) % ranks;
    open_window();
    MPI_Win_lock_all(0, window);
    for (int64_t lap = 1; lap <= 5; lap++) {
        for (double start = now(); *(volatile int64_t *) exposed != lap - (rank == 0); usleep(100)) {
            CHECK_THAT(now() - start < 30, "the token has not come in 30 s");
            MPI_Win_sync(window);
        }
        MPI_Accumulate(&lap, 1, MPI_INT64_T, next, at(next, 0), 1, MPI_INT64_T, MPI_REPLACE, window);
        MPI_Win_flush(next, window);
    }
    MPI_Win_unlock_all(window);
    close_window();
}

/* Rank 0 only fetches and flushes, until the last rank has finished a collective that needs several steps of rank 0's. */
static void flushing(void)
{
    static int64_t sums[WORDS];
    int last = ranks - 1;
    int64_t one = 1, is_finished = 0;
    MPI_Request request;
    for (int i = 0; i < WORDS; i++)
        sums[i] = i;
    open_window();
    MPI_Win_lock_all(0, window);
    MPI_Iallreduce(MPI_IN_PLACE, sums, WORDS, MPI_INT64_T, MPI_SUM, WORLD, &request);
    for (double start = now(); rank == 0 && !is_finished;) {
        CHECK_THAT(now() - start < 30, "the collective has not finished in 30 s");
        MPI_Fetch_and_op(NULL, &is_finished, MPI_INT64_T, last, at(last, 0), MPI_NO_OP, window);
        MPI_Win_flush(last, window);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == last)
        MPI_Accumulate(&one, 1, MPI_INT64_T, last, at(last, 0), 1, MPI_INT64_T, MPI_REPLACE, window);
    MPI_Win_unlock_all(window);
    close_window();
    for (int i = 0; i < WORDS; i++)
        CHECK_EQ(sums[i], (int64_t) i * ranks);
}

/* All ranks, near and far, draw tickets from rank 0 and add to a long row of its words. */
static void atomicity(void)
{
    enum { ROUNDS = 100, ROW = 3000 };
    static int64_t ones[ROW];
    int64_t ticket, last = -1, drawn = 0, all = (int64_t) ROUNDS * ranks;
    open_window();
    for (int i = 0; i < ROW; i++)
        ones[i] = 1;
    MPI_Win_lock_all(0, window);
    for (int round = 0; round < ROUNDS; round++, drawn += last = ticket) {
        MPI_Accumulate(ones, ROW, MPI_INT64_T, 0, at(0, 1), ROW, MPI_INT64_T, MPI_SUM, window);
        MPI_Fetch_and_op(ones, &ticket, MPI_INT64_T, 0, at(0, 0), MPI_SUM, window);
        MPI_Win_flush_local(0, window);
        CHECK_IS(ticket, >, last);
    }
    MPI_Win_unlock_all(window);
    MPI_Allreduce(MPI_IN_PLACE, &drawn, 1, MPI_INT64_T, MPI_SUM, WORLD);
    CHECK_EQ(drawn, all * (all - 1) / 2);
    for (int i = 0; rank == 0 && i <= ROW; i++)
        CHECK_EQ(exposed[i], all);
    close_window();
}

/* Each adds one with a get and a put, which only the lock keeps apart. */
static void exclusion(void)
{
    enum { ROUNDS = 100 };
    open_window();
    for (int round = 0; round < ROUNDS; round++) {
        int64_t count;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&count, 1, MPI_INT64_T, 0, at(0, 0), 1, MPI_INT64_T, window);
        MPI_Win_flush(0, window);
        count++;
        MPI_Put(&count, 1, MPI_INT64_T, 0, at(0, 0), 1, MPI_INT64_T, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(WORLD);
    CHECK_EQ(exposed[0], rank ? 0 : ROUNDS * ranks);
    close_window();
}

/* Pairs have gaps, and a complex long double is the widest type. Neither divides a frame. */
static void wide_elements(void)
{
    enum { COUNT = 2000, SECOND = WORDS / 2 };
    static struct { double value; int index; } pairs[COUNT];
    static long double complex numbers[COUNT];
    open_window();
    for (int i = 0; i < COUNT; i++)
        pairs[i].value = 1 + (i + rank) % ranks, pairs[i].index = rank, numbers[i] = i + I * rank;
    MPI_Win_fence(0, window);
    MPI_Accumulate(pairs, COUNT, MPI_DOUBLE_INT, 0, at(0, 0), COUNT, MPI_DOUBLE_INT, MPI_MAXLOC, window);
    MPI_Accumulate(numbers, COUNT, MPI_C_LONG_DOUBLE_COMPLEX, 0, at(0, SECOND), COUNT, MPI_C_LONG_DOUBLE_COMPLEX, MPI_SUM, window);
    MPI_Win_fence(0, window);
    memcpy(pairs, exposed, sizeof pairs);
    memcpy(numbers, exposed + SECOND, sizeof numbers);
    for (int i = 0; rank == 0 && i < COUNT; i++) {
        CHECK(pairs[i].value == ranks && (i + pairs[i].index) % ranks == ranks - 1);
        CHECK(numbers[i] == i * ranks + I * (ranks * (ranks - 1) / 2));
    }
    close_window();
}

/* In a dynamic window, only the target can tell, so the error may come with the flush. */
static void expect_range_error(int error, int target)
{
    int later = MPI_Win_flush(target, window);
    CHECK_EQ(error_class(error ? error : later), MPI_ERR_RMA_RANGE);
    CHECK(is("dynamic") || later == MPI_SUCCESS);
}

static void out_of_range(void)
{
    static int64_t data[WORDS + 1];
    int64_t old;
    open_window();
    fill(data, sizeof data, 1);
    MPI_Datatype gaps = every_other(WORDS / 2);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, window);
    for (int to = 0; to < ranks; to++) {
        expect_range_error(MPI_Put(data, 1, MPI_INT64_T, to, at(to, WORDS) - 7, 1, MPI_INT64_T, window), to);
        expect_range_error(MPI_Put(data, WORDS + 1, MPI_INT64_T, to, at(to, 0), WORDS + 1, MPI_INT64_T, window), to);
        expect_range_error(MPI_Put(data, WORDS / 2, MPI_INT64_T, to, at(to, 2), 1, gaps, window), to);
        expect_range_error(MPI_Get(data, WORDS, MPI_INT64_T, to, at(to, 1), WORDS, MPI_INT64_T, window), to);
        expect_range_error(MPI_Get(data, 1, MPI_INT64_T, to, INT64_MAX - 3, 1, MPI_INT64_T, window), to);
        expect_range_error(MPI_Accumulate(data, WORDS, MPI_INT64_T, to, at(to, 1), WORDS, MPI_INT64_T, MPI_SUM, window), to);
        expect_range_error(MPI_Fetch_and_op(data, &old, MPI_INT64_T, to, at(to, WORDS), MPI_SUM, window), to);
        expect_range_error(MPI_Compare_and_swap(data, data, &old, MPI_INT64_T, to, at(to, WORDS), window), to);
        CHECK_EQ(MPI_Get(&old, 1, MPI_INT64_T, to, at(to, WORDS - 1), 1, MPI_INT64_T, window), MPI_SUCCESS);
        CHECK_EQ(MPI_Win_flush(to, window), MPI_SUCCESS);
    }
    CHECK_EQ(MPI_Win_unlock_all(window), MPI_SUCCESS);
    MPI_Barrier(WORLD);
    VERIFY(data, sizeof data, 1);
    for (int i = 0; i < WORDS; i++)
        CHECK_EQ(exposed[i], 0);
    MPI_Type_free(&gaps);
    close_window();
}

/* Each request answers for its own operation. */
static void refused_request(void)
{
    int64_t word;
    MPI_Request request;
    open_window();
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, window);
    for (int to = 0; to < ranks; to++) {
        for (int index = WORDS; index >= WORDS - 1; index--) {
            int error = MPI_Rget(&word, 1, MPI_INT64_T, to, at(to, index), 1, MPI_INT64_T, window, &request);
            error = error ? error : MPI_Wait(&request, MPI_STATUS_IGNORE);
            CHECK_EQ(error_class(error), index == WORDS ? MPI_ERR_RMA_RANGE : MPI_SUCCESS);
        }
        MPI_Win_flush(to, window);
    }
    CHECK_EQ(MPI_Win_unlock_all(window), MPI_SUCCESS);
    close_window();
}

/* An operation on one's own window waits for one's own post. */
static void own_exposure(void)
{
    int64_t one = 1;
    MPI_Group self;
    open_window();
    MPI_Comm_group(MPI_COMM_SELF, &self);
    MPI_Win_start(self, 0, window);
    MPI_Put(&one, 1, MPI_INT64_T, rank, at(rank, 0), 1, MPI_INT64_T, window);
    *exposed = 2;
    MPI_Win_post(self, 0, window);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    CHECK_EQ(*exposed, 1);
    MPI_Group_free(&self);
    close_window();
}

/* A neighbour's way of copying changes within some of these batches. */
static void long_batches(void)
{
    enum { PART = WORDS / 5 };
    static int64_t sent[WORDS], got[WORDS];
    int target = (rank + 1) % ranks;
    open_window();
    for (int round = 0; round < 4; round++) {
        fill(sent, sizeof sent, round);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window);
        for (int word = 0; word < WORDS; word += PART)
            MPI_Put(sent + word, PART, MPI_INT64_T, target, at(target, word), PART, MPI_INT64_T, window);
        MPI_Win_flush(target, window);
        for (int word = 0; word < WORDS; word += PART)
            MPI_Get(got + word, PART, MPI_INT64_T, target, at(target, word), PART, MPI_INT64_T, window);
        MPI_Win_unlock(target, window);
        VERIFY(got, sizeof got, round);
    }
    close_window();
}

/* A freed window's registration, and so its key, is gone. */
static void pinning(void)
{
    MPI_Barrier(WORLD);
    long long before = pvar("ferry_pinned_bytes");
    open_window();
    dprintf(STDOUT_FILENO, "pinned=%lld\n", pvar("ferry_pinned_bytes") - before);
    close_window();
    CHECK_IS(pvar("ferry_pinned_bytes") - before, <, WORDS * sizeof *exposed);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(pinning), SCENARIO(targets_compute), SCENARIO(polling), SCENARIO(atomicity),
                         SCENARIO(exclusion), SCENARIO(wide_elements), SCENARIO(out_of_range), SCENARIO(refused_request),
                         SCENARIO(own_exposure), SCENARIO(flushing), SCENARIO(long_batches));
}
