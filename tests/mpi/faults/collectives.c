/* Every collective, in every form and algorithm, with a peer that is dead, unreachable or cut off. A call must
 * return an error, or else the result that the scenario `record` got in a healthy job. */
#include "faults.h"

#include <signal.h>
#include <sys/syscall.h>

#define MOST_RANKS 8
#define RETURNED 0x5a

enum form { BLOCKING, NONBLOCKING, PERSISTENT };
enum result { NOTHING, BLOCK, BLOCKS, ROOT_BLOCK, ROOT_BLOCKS, BLOCK_AFTER_FIRST, NEIGHBOR_BLOCKS };

/* Ints in a block. The second is too many for an eager message. */
static const int block_sizes[] = { 8, 17000 };

/* The call that is being made. */
static enum form form;
static MPI_Comm comm;
static MPI_Request request;
static int *in, *out, n, root;
static int counts[MOST_RANKS], places[MOST_RANKS], byte_places[MOST_RANKS];
static MPI_Aint wide_places[MOST_RANKS];
static MPI_Datatype types[MOST_RANKS];

#define CALL(Name, name, ...) \
    (form == BLOCKING ? MPI_##Name(__VA_ARGS__) : form == NONBLOCKING ? MPI_I##name(__VA_ARGS__, &request) : \
     MPI_##Name##_init(__VA_ARGS__, MPI_INFO_NULL, &request))
#define DEFINE(Name, name, ...) static int name(void) { return CALL(Name, name, __VA_ARGS__); }
#define IS_ROOT (rank == 0)

DEFINE(Barrier, barrier, comm)
DEFINE(Bcast, bcast, IS_ROOT ? memcpy(out, in, n * sizeof *in) : out, n, MPI_INT, root, comm)
DEFINE(Gather, gather, in, n, MPI_INT, out, n, MPI_INT, root, comm)
DEFINE(Gatherv, gatherv, in, n, MPI_INT, out, counts, places, MPI_INT, root, comm)
DEFINE(Scatter, scatter, in, n, MPI_INT, out, n, MPI_INT, root, comm)
DEFINE(Scatterv, scatterv, in, counts, places, MPI_INT, out, n, MPI_INT, root, comm)
DEFINE(Allgather, allgather, in, n, MPI_INT, out, n, MPI_INT, comm)
DEFINE(Allgatherv, allgatherv, in, n, MPI_INT, out, counts, places, MPI_INT, comm)
DEFINE(Alltoall, alltoall, in, n, MPI_INT, out, n, MPI_INT, comm)
DEFINE(Alltoallv, alltoallv, in, counts, places, MPI_INT, out, counts, places, MPI_INT, comm)
DEFINE(Alltoallw, alltoallw, in, counts, byte_places, types, out, counts, byte_places, types, comm)
DEFINE(Reduce, reduce, in, out, n, MPI_INT, MPI_BXOR, root, comm)
DEFINE(Allreduce, allreduce, in, out, n, MPI_INT, MPI_BXOR, comm)
DEFINE(Reduce_scatter, reduce_scatter, in, out, counts, MPI_INT, MPI_BXOR, comm)
DEFINE(Reduce_scatter_block, reduce_scatter_block, in, out, n, MPI_INT, MPI_BXOR, comm)
DEFINE(Scan, scan, in, out, n, MPI_INT, MPI_BXOR, comm)
DEFINE(Exscan, exscan, in, out, n, MPI_INT, MPI_BXOR, comm)
DEFINE(Neighbor_allgather, neighbor_allgather, in, n, MPI_INT, out, n, MPI_INT, comm)
DEFINE(Neighbor_allgatherv, neighbor_allgatherv, in, n, MPI_INT, out, counts, places, MPI_INT, comm)
DEFINE(Neighbor_alltoall, neighbor_alltoall, in, n, MPI_INT, out, n, MPI_INT, comm)
DEFINE(Neighbor_alltoallv, neighbor_alltoallv, in, counts, places, MPI_INT, out, counts, places, MPI_INT, comm)
DEFINE(Neighbor_alltoallw, neighbor_alltoallw, in, counts, wide_places, types, out, counts, wide_places, types, comm)

/* Some algorithms serve only calls that are in place. */
static int in_place(int (*collective)(void))
{
    memcpy(out, in, ranks * n * sizeof *in);
    int *own = in;
    in = MPI_IN_PLACE;
    int error = collective();
    in = own;
    return error;
}

static int alltoall_in_place(void) { return in_place(alltoall); }
static int alltoallv_in_place(void) { return in_place(alltoallv); }
static int alltoallw_in_place(void) { return in_place(alltoallw); }

/* MPI_T does not tell how many algorithms there are, so these are MPICH 4.0's counts: blocking, then the others. */
static const struct collective {
    const char *name;
    int (*start)(void);
    enum result result;
    int intra_algorithms[2], inter_algorithms[2];
} collectives[] = {
    { "BARRIER", barrier, NOTHING, { 4, 3 }, { 3, 3 } },
    { "BCAST", bcast, BLOCK, { 6, 9 }, { 3, 3 } },
    { "GATHER", gather, ROOT_BLOCKS, { 3, 4 }, { 4, 4 } },
    { "GATHERV", gatherv, ROOT_BLOCKS, { 3, 4 }, { 3, 4 } },
    { "SCATTER", scatter, BLOCK, { 3, 4 }, { 4, 4 } },
    { "SCATTERV", scatterv, BLOCK, { 3, 4 }, { 3, 4 } },
    { "ALLGATHER", allgather, BLOCKS, { 5, 9 }, { 3, 3 } },
    { "ALLGATHERV", allgatherv, BLOCKS, { 5, 9 }, { 3, 3 } },
    { "ALLTOALL", alltoall, BLOCKS, { 6, 9 }, { 3, 3 } },
    { "ALLTOALLV", alltoallv, BLOCKS, { 4, 7 }, { 3, 3 } },
    { "ALLTOALLW", alltoallw, BLOCKS, { 4, 6 }, { 3, 3 } },
    { "REDUCE", reduce, ROOT_BLOCK, { 5, 7 }, { 3, 3 } },
    { "ALLREDUCE", allreduce, BLOCK, { 5, 11 }, { 3, 3 } },
    { "REDUCE_SCATTER", reduce_scatter, BLOCK, { 6, 7 }, { 3, 3 } },
    { "REDUCE_SCATTER_BLOCK", reduce_scatter_block, BLOCK, { 6, 7 }, { 3, 3 } },
    { "SCAN", scan, BLOCK, { 4, 5 }, { 0, 0 } },
    { "EXSCAN", exscan, BLOCK_AFTER_FIRST, { 3, 3 }, { 0, 0 } },
    { "NEIGHBOR_ALLGATHER", neighbor_allgather, NEIGHBOR_BLOCKS, { 2, 4 }, { 0, 0 } },
    { "NEIGHBOR_ALLGATHERV", neighbor_allgatherv, NEIGHBOR_BLOCKS, { 2, 4 }, { 0, 0 } },
    { "NEIGHBOR_ALLTOALL", neighbor_alltoall, NEIGHBOR_BLOCKS, { 2, 4 }, { 0, 0 } },
    { "NEIGHBOR_ALLTOALLV", neighbor_alltoallv, NEIGHBOR_BLOCKS, { 2, 4 }, { 0, 0 } },
    { "NEIGHBOR_ALLTOALLW", neighbor_alltoallw, NEIGHBOR_BLOCKS, { 2, 4 }, { 0, 0 } },
    { "ALLTOALL", alltoall_in_place, BLOCKS, { 6, 9 }, { 0, 0 } },
    { "ALLTOALLV", alltoallv_in_place, BLOCKS, { 4, 7 }, { 0, 0 } },
    { "ALLTOALLW", alltoallw_in_place, BLOCKS, { 4, 6 }, { 0, 0 } },
};

static MPI_Comm ring = MPI_COMM_NULL, half = MPI_COMM_NULL, halves = MPI_COMM_NULL;

static uint64_t digests[COUNT_OF(collectives)][2][COUNT_OF(block_sizes)];
static bool is_recording, has_dead_peer, cannot_call;
static int failures;

/* Ferry's calls come here. */
int connect(int socket, __CONST_SOCKADDR_ARG address, socklen_t length)
{
    if (!cannot_call)
        return syscall(SYS_connect, socket, address.__sockaddr__, length);
    errno = EPERM; /* as a firewall answers; a missing route would be waited for */
    return -1;
}

static void choose_algorithm(const char *name, bool is_blocking, bool is_inter, int algorithm)
{
    char variable[80];
    int index, count;
    MPI_T_cvar_handle handle;
    sprintf(variable, "MPIR_CVAR_%s%s_%s_ALGORITHM", is_blocking ? "" : "I", name, is_inter ? "INTER" : "INTRA");
    CHECK_THAT(MPI_T_cvar_get_index(variable, &index) == MPI_SUCCESS, "there is no %s", variable);
    CHECK_EQ(MPI_T_cvar_handle_alloc(index, NULL, &handle, &count), MPI_SUCCESS);
    CHECK_EQ(MPI_T_cvar_write(handle, &algorithm), MPI_SUCCESS);
    MPI_T_cvar_handle_free(&handle);
}

static uint64_t digest_of(enum result result)
{
    int all = comm == halves ? ranks / 2 : ranks;
    int blocks[] = { [BLOCK] = 1, [BLOCKS] = all, [ROOT_BLOCK] = IS_ROOT, [ROOT_BLOCKS] = IS_ROOT ? all : 0,
        [BLOCK_AFTER_FIRST] = rank > 0, [NEIGHBOR_BLOCKS] = 2 };
    uint64_t digest = 1;
    for (int i = 0; i < blocks[result] * n; i++)
        digest = digest * 1000003 + (unsigned) out[i];
    return digest;
}

/* Calls take turns with two pairs of buffers, so that a pair lies idle while the next call makes progress. */
static void take_buffers(void)
{
    static int *pairs[2], turn;
    static size_t used[2];
    size_t bytes = ranks * n * sizeof *in;
    turn = !turn;
    for (size_t i = 0; i < used[turn] / sizeof *in; i++)
        CHECK_THAT(pairs[turn][i] == RETURNED * 0x01010101, "a buffer was written after its call had returned");
    if (!pairs[turn])
        pairs[turn] = allocate(2 * ranks * block_sizes[1] * sizeof *in);
    used[turn] = 2 * bytes;
    in = pairs[turn];
    out = in + ranks * n;
    fill(in, bytes, rank + 1);
    memset(out, RETURNED, bytes);
}

static int run_to_end(const struct collective *collective)
{
    int error = collective->start();
    if (form == BLOCKING || error)
        return error;
    if (form == PERSISTENT)
        CHECK_EQ(MPI_Start(&request), MPI_SUCCESS);
    error = MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (form == PERSISTENT)
        MPI_Request_free(&request);
    return error;
}

static void describe_blocks(int size)
{
    n = size;
    for (int i = 0; i < ranks; i++) {
        counts[i] = n;
        places[i] = i * n;
        wide_places[i] = byte_places[i] = i * n * sizeof *in;
        types[i] = MPI_INT;
    }
}

static void try_sizes(const struct collective *collective)
{
    for (int size = 0; size < COUNT_OF(block_sizes); size++) {
        describe_blocks(block_sizes[size]);
        take_buffers();
        int error = run_to_end(collective);
        uint64_t *digest = &digests[collective - collectives][comm == halves][size];
        if (is_recording)
            *digest = digest_of(collective->result);
        if (error) {
            CHECK_EQ(error_class(error), MPIX_ERR_PROC_FAILED);
            failures++;
        } else {
            CHECK_THAT(digest_of(collective->result) == *digest, "success, with a wrong result of %d ints", n);
            CHECK(!(has_dead_peer && collective->start == barrier && comm == WORLD));
        }
        memset(in, RETURNED, 2 * ranks * n * sizeof *in);
    }
}

/* MPICH asserts if told to use `sched_auto`, or `noncommutative` without a power of two. */
static bool is_refused(const struct collective *collective, int algorithm)
{
    bool is_scatter = collective->start == reduce_scatter || collective->start == reduce_scatter_block;
    int noncommutative = form == BLOCKING && collective->start == reduce_scatter_block ? 1 : 2;
    return (form != BLOCKING && algorithm == 1) ||
        (is_scatter && comm == WORLD && algorithm == noncommutative && ranks & (ranks - 1));
}

static void try_algorithms(const struct collective *collective, bool is_inter)
{
    static char name[100];
    comm = is_inter ? halves : collective->result == NEIGHBOR_BLOCKS ? ring : WORLD;
    root = !is_inter || rank >= ranks / 2 ? 0 : IS_ROOT ? MPI_ROOT : MPI_PROC_NULL;
    for (form = BLOCKING; comm != MPI_COMM_NULL && form <= (is_recording ? BLOCKING : PERSISTENT); form++) {
        int algorithms = (is_inter ? collective->inter_algorithms : collective->intra_algorithms)[form != BLOCKING];
        /* This ends on the default, which other collectives use for their phases. */
        for (int algorithm = is_recording ? !!algorithms : algorithms; algorithm--;) {
            if (is_refused(collective, algorithm))
                continue;
            sprintf(name, "%s, form %d, %s algorithm %d", collective->name, form, is_inter ? "inter" : "intra",
                    algorithm);
            scenario = name;
            choose_algorithm(collective->name, form == BLOCKING, is_inter, algorithm);
            try_sizes(collective);
        }
    }
}

static void expect_failure(const char *name, int error)
{
    CHECK_THAT(error || !has_dead_peer, "%s succeeded", name);
    failures += !!error;
}

static int duplicate_without_blocking(MPI_Comm parent, MPI_Comm *made)
{
    int error = MPI_Comm_idup(parent, made, &request);
    return error ? error : MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void try_constructors(MPI_Comm parent)
{
    MPI_Comm made;
    MPI_Group group;
    MPI_Win window;
    scenario = parent == WORLD ? "constructors" : "constructors of intercommunicators";
    MPI_Comm_group(parent, &group);
    expect_failure("dup", MPI_Comm_dup(parent, &made));
    expect_failure("split", MPI_Comm_split(parent, rank % 2, 0, &made));
    expect_failure("create", MPI_Comm_create(parent, group, &made));
    int error = duplicate_without_blocking(parent, &made);
    if (parent == WORLD) {
        expect_failure("idup", error);
        expect_failure("cart_create", MPI_Cart_create(WORLD, 1, &ranks, &(int) { 1 }, 0, &made));
        expect_failure("dist_graph_create",
                       MPI_Dist_graph_create(WORLD, 0, counts, counts, counts, counts, MPI_INFO_NULL, 0, &made));
        expect_failure("split_type", MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &made));
        expect_failure("win_create", MPI_Win_create(counts, sizeof counts, 1, MPI_INFO_NULL, WORLD, &window));
    } else {
        expect_failure("merge", MPI_Intercomm_merge(parent, 0, &made));
        expect_failure("intercomm_create",
                       MPI_Intercomm_create(half, 0, WORLD, rank < ranks / 2 ? ranks / 2 : 0, 1, &made));
    }
    MPI_Group_free(&group);
}

static void try_collectives(void)
{
    for (int i = 0; i < COUNT_OF(collectives); i++) {
        try_algorithms(&collectives[i], false);
        try_algorithms(&collectives[i], true);
    }
}

static void report_hang(int number)
{
    (void) number;
    FAIL("it hangs");
}

static FILE *open_digests(const char *mode)
{
    char name[32];
    sprintf(name, "digests%d", rank);
    FILE *file = fopen(name, mode);
    CHECK_THAT(file, "%s: %s", name, strerror(errno));
    return file;
}

static void begin(void)
{
    int provided;
    CHECK(ranks % 2 == 0 && ranks <= MOST_RANKS);
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    signal(SIGALRM, report_hang);
    alarm(50);
    if (is_recording)
        return;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    FILE *file = open_digests("r");
    CHECK_EQ(fread(digests, sizeof digests, 1, file), 1);
    fclose(file);
}

/* No rank is still inside when this returns, so that a fault cannot hit it. */
static void make_communicators(void)
{
    char flag[32];
    CHECK_EQ(MPI_Cart_create(WORLD, 1, &ranks, &(int) { 1 }, 0, &ring), MPI_SUCCESS);
    CHECK_EQ(MPI_Comm_split(WORLD, rank < ranks / 2, 0, &half), MPI_SUCCESS);
    CHECK_EQ(MPI_Intercomm_create(half, 0, WORLD, rank < ranks / 2 ? ranks / 2 : 0, 0, &halves), MPI_SUCCESS);
    sprintf(flag, "ready%d-%d", getppid(), rank);
    set_flag(flag);
    for (int other = 0; other < ranks; other++) {
        sprintf(flag, "ready%d-%d", getppid(), other);
        progress_until(flag);
    }
}

static void try_everything(void)
{
    try_constructors(WORLD);
    if (halves != MPI_COMM_NULL)
        try_constructors(halves);
    try_collectives();
    printf("rank %d had %d failures\n", rank, failures);
}

static void record(void)
{
    is_recording = true;
    begin();
    make_communicators();
    try_collectives();
    FILE *file = open_digests("w");
    CHECK_EQ(fwrite(digests, sizeof digests, 1, file), 1);
    fclose(file);
}

static void healthy(void)
{
    begin();
    make_communicators();
    try_everything();
}

/* Argument: the rank that dies. */
static void dead(void)
{
    begin();
    make_communicators();
    if (rank == number_argument(0))
        _exit(0);
    has_dead_peer = true;
    try_everything();
}

/* The fence that opens an epoch need not wait for anybody. Argument: the rank that dies. */
static void fence(void)
{
    MPI_Win window;
    begin();
    CHECK_EQ(MPI_Win_create(counts, sizeof counts, 1, MPI_INFO_NULL, WORLD, &window), MPI_SUCCESS);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    make_communicators();
    if (rank == number_argument(0))
        _exit(0);
    int opened = MPI_Win_fence(MPI_MODE_NOPRECEDE, window), closed = MPI_Win_fence(0, window);
    printf("rank %d had %d failures\n", rank, !!opened + !!closed);
    _exit(0);
}

/* Argument: the rank that can call nobody, or -1 for all. */
static void unreachable(void)
{
    begin();
    cannot_call = number_argument(0) == rank || number_argument(0) < 0;
    try_collectives();
    try_constructors(WORLD);
    printf("rank %d had %d failures\n", rank, failures);
}

static int only_connection(void)
{
    for (int socket = 0; socket < 1024; socket++) {
        struct sockaddr_storage peer = { 0 };
        if (!getpeername(socket, (struct sockaddr *) &peer, &(socklen_t) { sizeof peer }) && peer.ss_family != AF_UNIX)
            return socket;
    }
    FAIL("there is no connection");
}

/* Arguments: the two ranks whose connection is cut. */
static void cut(void)
{
    int first = number_argument(0), second = number_argument(1), connection = -1;
    begin();
    if (rank == first) {
        MPI_Ssend(NULL, 0, MPI_INT, second, 0, WORLD);
        connection = only_connection();
        set_flag("connected");
    } else if (rank == second) {
        MPI_Recv(NULL, 0, MPI_INT, first, 0, WORLD, MPI_STATUS_IGNORE);
    }
    progress_until("connected");
    make_communicators();
    if (rank == first)
        SYSTEM(shutdown(connection, SHUT_RDWR));
    try_everything();
}

/* Arguments: a collective's name and form. Rank 0 has reached rank 2 and can call no other. None joins it. */
static void fatal(void)
{
    const struct collective *collective = collectives;
    while (strcmp(collective->name, arguments[0]))
        CHECK(++collective < collectives + COUNT_OF(collectives));
    if (rank == 0 || rank == 2)
        swap_with(2 - rank, 1, WORLD);
    cannot_call = true;
    if (rank > 0)
        progress_until("never");
    form = number_argument(1);
    comm = WORLD;
    describe_blocks(block_sizes[0]);
    take_buffers();
    run_to_end(collective);
    FAIL("the call returned");
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(record), SCENARIO(healthy), SCENARIO(dead), SCENARIO(unreachable),
                         SCENARIO(fence), SCENARIO(cut), SCENARIO(fatal));
}
