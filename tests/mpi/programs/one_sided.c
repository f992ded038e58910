/* One-sided operations. Each rank works on its right neighbour's window. */
#include "payloads.h"

/* In 64-bit words. The long count is above every eager limit, and above CH3's unit of accumulation. */
enum { SHORT = 6, LONG = 36000, BLOCK = 3, STRIDE = 5, SPAN = LONG / BLOCK * STRIDE };

enum synchronisation { FENCE, POST_START, LOCK_EXCLUSIVE, LOCK_SHARED, LOCK_ALL };
enum operation { PUT, GET, ACCUMULATE, GET_ACCUMULATE, OPERATIONS };

/* LISTED has the places of STRIDED, but its description is itself a long message. */
enum shape { DENSE, STRIDED, LISTED };

/* Open MPI's osc/pt2pt gets a long MPI_Get_accumulate on a scattered target wrong, over any transport. */
#ifdef OPEN_MPI
enum { CAN_FETCH_LONG_SCATTERED = false };
#else
enum { CAN_FETCH_LONG_SCATTERED = true };
#endif

static int left, right;
static uint64_t *exposed;
static MPI_Win window;

static int place(enum shape shape, int word)
{
    return shape == DENSE ? word : word / BLOCK * STRIDE + word % BLOCK;
}

static MPI_Datatype describe(enum shape shape, int words)
{
    MPI_Datatype type;
    static int starts[LONG / BLOCK];
    for (int i = 0; i < words / BLOCK; i++)
        starts[i] = place(shape, i * BLOCK);
    if (shape == DENSE)
        MPI_Type_contiguous(words, MPI_UINT64_T, &type);
    else if (shape == STRIDED)
        MPI_Type_vector(words / BLOCK, BLOCK, STRIDE, MPI_UINT64_T, &type);
    else
        MPI_Type_create_indexed_block(words / BLOCK, BLOCK, starts, MPI_UINT64_T, &type);
    MPI_Type_commit(&type);
    return type;
}

static void with_neighbour(int (*call)(MPI_Group, int, MPI_Win), int neighbour)
{
    MPI_Group all, one;
    MPI_Win_get_group(window, &all);
    MPI_Group_incl(all, 1, &neighbour, &one);
    call(one, 0, window);
    MPI_Group_free(&one);
    MPI_Group_free(&all);
}

static void open_epoch(enum synchronisation how)
{
    MPI_Barrier(WORLD);
    if (how == FENCE) {
        MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    } else if (how == POST_START) {
        with_neighbour(MPI_Win_post, left);
        with_neighbour(MPI_Win_start, right);
    } else if (how == LOCK_ALL) {
        MPI_Win_lock_all(0, window);
    } else {
        MPI_Win_lock(how == LOCK_SHARED ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, right, 0, window);
    }
}

static void close_epoch(enum synchronisation how)
{
    if (how == FENCE) {
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    } else if (how == POST_START) {
        MPI_Win_complete(window);
        MPI_Win_wait(window);
    } else {
        if (how == LOCK_ALL) {
            MPI_Win_flush(right, window);
            MPI_Win_unlock_all(window);
        } else {
            MPI_Win_unlock(right, window);
        }
        MPI_Barrier(WORLD);
    }
}

static void operate(enum synchronisation how, enum operation operation, int words, enum shape near, enum shape far)
{
    static uint64_t origin[SPAN], fetched[SPAN], wanted_window[SPAN], wanted_fetched[SPAN];
    size_t bytes = words / BLOCK * STRIDE * sizeof(uint64_t);
#define WINDOW_SEED(owner) (2 * (owner))
#define ORIGIN_SEED(owner) (2 * (owner) + 1)
    fill(exposed, bytes, WINDOW_SEED(rank));
    fill(origin, bytes, ORIGIN_SEED(rank));
    memset(fetched, UNTOUCHED, bytes);
    memcpy(wanted_window, exposed, bytes);
    memcpy(wanted_fetched, fetched, bytes);
    for (int i = 0; i < words; i++) {
        uint64_t incoming = payload_word(ORIGIN_SEED(left), place(near, i));
        if (operation != GET)
            wanted_window[place(far, i)] = operation == PUT ? incoming : exposed[place(far, i)] + incoming;
        if (operation == GET || operation == GET_ACCUMULATE)
            wanted_fetched[place(near, i)] = payload_word(WINDOW_SEED(right), place(far, i));
    }

    MPI_Datatype here = describe(near, words), there = describe(far, words);
    open_epoch(how);
    if (operation == PUT)
        MPI_Put(origin, 1, here, right, 0, 1, there, window);
    else if (operation == GET)
        MPI_Get(fetched, 1, here, right, 0, 1, there, window);
    else if (operation == ACCUMULATE)
        MPI_Accumulate(origin, 1, here, right, 0, 1, there, MPI_SUM, window);
    else
        MPI_Get_accumulate(origin, 1, here, fetched, 1, here, right, 0, 1, there, MPI_SUM, window);
    close_epoch(how);
    MPI_Type_free(&here);
    MPI_Type_free(&there);
    CHECK_THAT(!memcmp(exposed, wanted_window, bytes) && !memcmp(fetched, wanted_fetched, bytes),
               "operation %d on %d words, shapes %d and %d", operation, words, near, far);
}

static void create_window(void)
{
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    exposed = allocate(SPAN * sizeof *exposed);
    MPI_Win_create(exposed, SPAN * sizeof *exposed, sizeof *exposed, MPI_INFO_NULL, WORLD, &window);
}

static void free_window(void)
{
    MPI_Win_free(&window);
    free(exposed);
}

static void every_operation(enum synchronisation how)
{
    create_window();
    for (enum operation operation = 0; operation < OPERATIONS; operation++) {
        operate(how, operation, SHORT, DENSE, DENSE);
        operate(how, operation, SHORT, STRIDED, LISTED);
        operate(how, operation, LONG, DENSE, DENSE);
        bool is_possible = operation != GET_ACCUMULATE || CAN_FETCH_LONG_SCATTERED;
        operate(how, operation, LONG, STRIDED, is_possible ? (how + operation) % 3 : DENSE);
    }
    free_window();
}

static void fence(void) { every_operation(FENCE); }
static void post_start(void) { every_operation(POST_START); }
static void lock_exclusive(void) { every_operation(LOCK_EXCLUSIVE); }
static void lock_shared(void) { every_operation(LOCK_SHARED); }
static void lock_all(void) { every_operation(LOCK_ALL); }

/* Each request is answered from inside the target's poll. No ticket may be lost or drawn twice. */
static void atomic_counter(void)
{
    enum { DRAWS = 300 };
    uint64_t tickets[DRAWS], sum = 0, one = 1, total = (uint64_t) DRAWS * ranks;
    create_window();
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < DRAWS; i++)
        MPI_Fetch_and_op(&one, &tickets[i], MPI_UINT64_T, 0, 0, MPI_SUM, window);
    MPI_Win_unlock_all(window);
    for (int i = 0; i < DRAWS; i++) {
        CHECK(i == 0 || tickets[i] > tickets[i - 1]);
        sum += tickets[i];
    }
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_UINT64_T, MPI_SUM, WORLD);
    CHECK_EQ(sum, total * (total - 1) / 2);
    CHECK_EQ(exposed[0], rank == 0 ? total : 0);
    free_window();
}

/* Packets and tagged messages share one stream, and neither may land inside the other. */
static void among_messages(void)
{
    create_window();
    for (int tag = 0; tag < 4; tag++) {
        int bytes = tag % 2 ? LARGE : 12 * KiB;
        struct outgoing send = start_payload(MPI_Isend, bytes, right, tag, WORLD);
        void *buffer = blank(bytes);
        MPI_Request request;
        MPI_Irecv(buffer, bytes, MPI_BYTE, left, tag, WORLD, &request);
        operate(LOCK_SHARED, tag / 2, LONG, STRIDED, STRIDED);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        VERIFY(buffer, bytes, tag);
        finish(&send);
        free(buffer);
    }
    free_window();
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(fence), SCENARIO(post_start), SCENARIO(lock_exclusive),
                         SCENARIO(lock_shared), SCENARIO(lock_all), SCENARIO(atomic_counter),
                         SCENARIO(among_messages));
}
