/* Random traffic from a seed, in rounds, with every byte checked. All ranks draw the same plan for a
 * round, so each knows what it must receive. Arguments: seconds or rounds, and the seed. */
#include "faults.h"

enum { MESSAGES = 48, GUARD = 0x5a };
#define LARGEST (1 * MiB)
/* Room for the largest message at its widest stride, at any offset within a page. */
#define SLOT (2 * LARGEST + 2 * PAGE)
#define WINDOW_SHARE (300 * KiB)

enum origin { REUSED, FROM_HEAP, NEWLY_MAPPED, ORIGINS };
enum send_mode { NONBLOCKING, SYNCHRONOUS, PERSISTENT, BUFFERED, BLOCKING, READY, SEND_MODES };
enum receive_mode { EXACT, ANY_SOURCE, ANY_TAG, PROBED, MATCH_PROBED, RECEIVE_MODES };

/* One end of a message: its payload lies in blocks, `stride` apart. */
struct end {
    int rank;
    enum origin origin;
    size_t offset, block, stride, span;
    char *memory;
    MPI_Datatype type;
    MPI_Request request;
};

struct message {
    size_t bytes;
    uint64_t seed;
    int tag;
    enum send_mode send_mode;
    enum receive_mode receive_mode;
    struct end from, to;
};

static uint64_t state;
static struct message plan[MESSAGES];
static char *slots, *packed;
static long long messages_checked, bytes_checked;

static size_t below(size_t bound)
{
    uint64_t word = state += 0x9e3779b97f4a7c15u;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93u;
    return (word ^ word >> 32) % bound;
}

/* Every order of magnitude is as likely, and sizes close to a power of two are common. */
static size_t draw_size(size_t limit)
{
    size_t scale = (size_t) 1 << below(21);
    size_t bytes = below(3) ? below(scale + 1) : scale + 32 - below(scale < 64 ? 33 : 96);
    return bytes < limit ? bytes : limit;
}

static struct end draw_end(int owner, size_t bytes)
{
    struct end end = { .rank = owner, .block = bytes + 1, .stride = bytes + 1 };
    end.origin = below(ORIGINS);
    end.offset = below(2) ? below(PAGE) : 0;
    if (below(3) == 0) {
        end.block = bytes / 512 + 1 + below(300);
        end.stride = end.block + 1 + below(end.block);
    }
    end.span = end.offset + bytes / end.block * end.stride + bytes % end.block + 1;
    return end;
}

/* The first `early` receives are posted before any send, so only their sends may block. */
static void draw_plan(int early)
{
    int from = 0, to = 0;
    size_t limit = below(4) ? LARGEST : 64;
    for (int i = 0; i < MESSAGES; i++) {
        struct message *it = &plan[i];
        /* Runs between one pair make bursts. */
        if (i == 0 || below(4) == 0) {
            from = below(ranks);
            to = (from + 1 + below(ranks - 1)) % ranks;
        }
        it->bytes = draw_size(limit);
        it->seed = below(1 << 28);
        it->send_mode = below(2) ? NONBLOCKING : below(i < early ? SEND_MODES : BLOCKING);
        it->receive_mode = below(i < early ? PROBED : RECEIVE_MODES);
        /* Equal tags test the order. A wildcard source needs a tag of its own to have one right answer. */
        it->tag = it->receive_mode == ANY_SOURCE || early == 0 ? i : MESSAGES + (int) below(3);
        it->from = draw_end(from, it->bytes);
        it->to = draw_end(to, it->bytes);
    }
}

static char *open_end(struct message *it, struct end *end)
{
    end->memory = end->origin == REUSED ? slots + (it - plan) * SLOT
        : end->origin == FROM_HEAP ? malloc(end->span) : private_pages(end->span);
    memset(end->memory, GUARD, end->span);

    MPI_Datatype blocks;
    size_t whole = it->bytes / end->block;
    if (end->block == end->stride) {
        MPI_Type_contiguous(it->bytes, MPI_BYTE, &end->type);
    } else {
        MPI_Type_vector(whole, end->block, end->stride, MPI_BYTE, &blocks);
        MPI_Type_create_struct(2, (int[]) { 1, it->bytes % end->block },
                               (MPI_Aint[]) { 0, whole * end->stride },
                               (MPI_Datatype[]) { blocks, MPI_BYTE }, &end->type);
        MPI_Type_free(&blocks);
    }
    MPI_Type_commit(&end->type);
    end->request = MPI_REQUEST_NULL;
    return end->memory + end->offset;
}

static void close_end(struct end *end)
{
    MPI_Type_free(&end->type);
    if (end->origin == FROM_HEAP)
        free(end->memory);
    if (end->origin == NEWLY_MAPPED)
        SYSTEM(munmap(end->memory, end->span));
}

/* Copies between `packed` and an end's blocks. Gathering leaves guard bytes in their place. */
static void copy_blocks(const struct end *end, size_t bytes, bool gather)
{
    char *block = end->memory + end->offset;
    for (size_t at = 0; at < bytes; at += end->block, block += end->stride) {
        size_t length = bytes - at < end->block ? bytes - at : end->block;
        memcpy(gather ? packed + at : block, gather ? block : packed + at, length);
        if (gather)
            memset(block, GUARD, length);
    }
}

static void start_send(struct message *it)
{
    char *buffer = open_end(it, &it->from);
    fill(packed, it->bytes, it->seed);
    copy_blocks(&it->from, it->bytes, false);
    if (it->send_mode == BLOCKING) {
        MPI_Send(buffer, 1, it->from.type, it->to.rank, it->tag, WORLD);
        return;
    }
    typeof(MPI_Isend) *const calls[] = {
        [NONBLOCKING] = MPI_Isend, [SYNCHRONOUS] = MPI_Issend, [PERSISTENT] = MPI_Send_init,
        [BUFFERED] = MPI_Ibsend, [READY] = MPI_Irsend
    };
    calls[it->send_mode](buffer, 1, it->from.type, it->to.rank, it->tag, WORLD, &it->from.request);
    if (it->send_mode == PERSISTENT)
        MPI_Start(&it->from.request);
}

static void start_receive(struct message *it)
{
    char *buffer = open_end(it, &it->to);
    int source = it->receive_mode == ANY_SOURCE ? MPI_ANY_SOURCE : it->from.rank;
    int tag = it->receive_mode == ANY_TAG ? MPI_ANY_TAG : it->tag;
    if (it->receive_mode == MATCH_PROBED) {
        MPI_Message found;
        MPI_Mprobe(source, tag, WORLD, &found, MPI_STATUS_IGNORE);
        MPI_Imrecv(buffer, 1, it->to.type, &found, &it->to.request);
        return;
    }
    if (it->receive_mode == PROBED) {
        MPI_Status status;
        MPI_Probe(source, MPI_ANY_TAG, WORLD, &status);
        CHECK_EQ(status.MPI_TAG, it->tag);
    }
    MPI_Irecv(buffer, 1, it->to.type, source, tag, WORLD, &it->to.request);
}

/* Takes messages as they come. Their tags are their places in the plan, which each sender keeps to. */
static void start_receives_on_arrival(void)
{
    int *next = allocate(ranks * sizeof *next);
    for (struct message *due = plan; due < plan + MESSAGES; due++) {
        if (due->to.rank != rank)
            continue;
        MPI_Message found;
        MPI_Status status;
        MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
        CHECK_IS(status.MPI_TAG, <, MESSAGES);
        CHECK_IS(status.MPI_TAG, >=, next[status.MPI_SOURCE]);
        next[status.MPI_SOURCE] = status.MPI_TAG + 1;
        struct message *it = &plan[status.MPI_TAG];
        char *buffer = open_end(it, &it->to);
        MPI_Imrecv(buffer, 1, it->to.type, &found, &it->to.request);
    }
    free(next);
}

static void finish_receive(struct message *it)
{
    MPI_Status status;
    int bytes;
    MPI_Wait(&it->to.request, &status);
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    CHECK_EQ(bytes, it->bytes);
    CHECK_EQ(status.MPI_SOURCE, it->from.rank);
    CHECK_EQ(status.MPI_TAG, it->tag);
    copy_blocks(&it->to, it->bytes, true);
    VERIFY(packed, it->bytes, it->seed);
    char *memory = it->to.memory;
    CHECK_THAT(*memory == GUARD && !memcmp(memory, memory + 1, it->to.span - 1), "a gap was written to");
    close_end(&it->to);
    messages_checked++;
    bytes_checked += bytes;
}

static void message_round(void)
{
    int early = below(5) ? below(MESSAGES + 1) : 0;
    draw_plan(early);
    for (int i = 0; i < early; i++)
        if (plan[i].to.rank == rank)
            start_receive(&plan[i]);
    /* Ready sends need their receives posted. */
    MPI_Barrier(WORLD);
    for (int i = 0; i < MESSAGES; i++)
        if (plan[i].from.rank == rank)
            start_send(&plan[i]);
    if (early == 0)
        start_receives_on_arrival();
    for (int i = early; early > 0 && i < MESSAGES; i++)
        if (plan[i].to.rank == rank)
            start_receive(&plan[i]);
    for (struct message *it = plan; it < plan + MESSAGES; it++) {
        if (it->to.rank == rank)
            finish_receive(it);
        if (it->from.rank == rank) {
            MPI_Wait(&it->from.request, MPI_STATUS_IGNORE);
            if (it->send_mode == PERSISTENT)
                MPI_Request_free(&it->from.request);
            close_end(&it->from);
        }
    }
}

/* On a new communicator and window, each rank writes to another, which checks, and then reads it back. */
static void one_sided_round(void)
{
    int distance = 1 + below(ranks - 1), target = (rank + distance) % ranks;
    int bytes = draw_size(WINDOW_SHARE), accumulate = below(2);
    uint64_t seed = below(1 << 27);
    char *exposed = allocate(bytes);
    MPI_Comm comm;
    MPI_Win window;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Win_create(exposed, bytes, 1, MPI_INFO_NULL, comm, &window);

    fill(packed, bytes, seed + target);
    MPI_Win_fence(0, window);
    if (accumulate)
        MPI_Accumulate(packed, bytes, MPI_BYTE, target, 0, bytes, MPI_BYTE, MPI_BXOR, window);
    else
        MPI_Put(packed, bytes, MPI_BYTE, target, 0, bytes, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    VERIFY(exposed, bytes, seed + rank);

    memset(packed, GUARD, bytes);
    MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window);
    MPI_Get(packed, bytes, MPI_BYTE, target, 0, bytes, MPI_BYTE, window);
    MPI_Win_unlock(target, window);
    VERIFY(packed, bytes, seed + target);

    MPI_Win_free(&window);
    MPI_Comm_free(&comm);
    free(exposed);
    bytes_checked += 2 * bytes;
}

struct usage {
    long long ferry, heap, mappings, descriptors;
};

static struct usage usage(void)
{
    struct mallinfo2 heap = mallinfo2();
    FILE *maps = fopen("/proc/self/maps", "r");
    int mappings = 0;
    for (int letter; (letter = getc_unlocked(maps)) != EOF;)
        mappings += letter == '\n';
    fclose(maps);
    return (struct usage) { ferry_memory(), heap.uordblks + heap.hblkhd, mappings, open_descriptors() };
}

/* Rank 0's clock ends a stretch for all. */
static struct usage run_for(double seconds)
{
    double end = now() + seconds;
    for (int more = 1; more; MPI_Bcast(&more, 1, MPI_INT, 0, WORLD)) {
        message_round();
        if (below(3) == 0)
            one_sided_round();
        more = now() < end;
    }
    MPI_Barrier(WORLD);
    struct usage measured = usage();
    MPI_Barrier(WORLD);
    return measured;
}

static void prepare(void)
{
    state = number_argument(1);
    slots = private_pages(MESSAGES * SLOT);
    packed = allocate(LARGEST);
    size_t spool = MESSAGES * (LARGEST + MPI_BSEND_OVERHEAD);
    MPI_Buffer_attach(private_pages(spool), spool);
    for (int peer = 0; peer < ranks; peer++)
        if (peer != rank)
            swap_with(peer, LARGE, WORLD);
}

/* The same traffic however slowly it runs, as under valgrind. */
static void repeat(void (*round)(void))
{
    prepare();
    for (int left = number_argument(0); left > 0; left--)
        round();
    free(packed);
}

static void message_rounds(void) { repeat(message_round); }
static void one_sided_rounds(void) { repeat(one_sided_round); }

static void soak(void)
{
    double seconds = number_argument(0);
    prepare();
    /* Pools, caches and tables reach their working size in the first part. */
    struct usage warm = run_for(seconds / 3), last = run_for(seconds * 2 / 3);
    printf("rank %d checked %lld messages and %lld bytes; ferry's memory %lld -> %lld, heap %lld -> %lld, "
           "mappings %lld -> %lld, descriptors %lld -> %lld\n",
           rank, messages_checked, bytes_checked, warm.ferry, last.ferry, warm.heap, last.heap,
           warm.mappings, last.mappings, warm.descriptors, last.descriptors);
    CHECK_IS(messages_checked, >, 0);
    CHECK_EQ(last.descriptors, warm.descriptors);
    CHECK_IS(last.ferry, <=, warm.ferry + 256 * KiB);
    CHECK_IS(last.heap, <=, warm.heap + 2 * MiB);
    /* Watching a buffer for changes may split its mapping in three. */
    CHECK_IS(last.mappings, <=, warm.mappings + 4 * MESSAGES);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(message_rounds), SCENARIO(one_sided_rounds), SCENARIO(soak));
}
