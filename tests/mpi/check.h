/* What the test programs share: checks, seeded payloads, ferry's counters, and scenarios by name. */
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define KiB ((size_t) 1 << 10)
#define MiB ((size_t) 1 << 20)
#define GiB ((size_t) 1 << 30)
#define COUNT_OF(array) ((int) (sizeof(array) / sizeof *(array)))
#define WORLD MPI_COMM_WORLD

/* Set by run_scenarios. `arguments` are the words after the scenario's name, ending in NULL. */
static int rank = -1, ranks;
static const char *scenario = "start-up";
static char **arguments;

/* Ends the rank, and so the job, without any help from the library under test. */
__attribute__((noreturn, format(printf, 3, 4)))
static inline void fail_at(const char *file, int line, const char *format, ...)
{
    char text[4096];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    fflush(stdout);
    fprintf(stderr, "FAILED %s, rank %d, %s:%d: %s\n", scenario, rank, file, line, text);
    _exit(1);
}

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK_THAT(condition, ...) ((condition) ? (void) 0 : FAIL(__VA_ARGS__))
#define CHECK(condition) CHECK_THAT(condition, "%s", #condition)

/* Compares two integers, and shows both if the relation does not hold. */
#define CHECK_IS(left, relation, right)                                                           \
    do {                                                                                          \
        long long left_ = (left), right_ = (right);                                               \
        CHECK_THAT(left_ relation right_, "%s %s %s, but they are %lld and %lld", #left,          \
                   #relation, #right, left_, right_);                                             \
    } while (0)
#define CHECK_EQ(left, right) CHECK_IS(left, ==, right)

static inline int error_class(int code)
{
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static inline void *allocate(size_t bytes)
{
    void *memory = calloc(bytes + 1, 1);
    CHECK_THAT(memory, "no memory for %zu bytes", bytes);
    return memory;
}

/* Eight bytes of a payload. No two places or seeds agree, so data that is moved or stale shows. */
static inline uint64_t payload_word(uint64_t seed, size_t index)
{
    uint64_t word = (index + 1 + (seed << 36)) * 0x9e3779b97f4a7c15u;
    return word ^ word >> 29;
}

static inline void fill(void *buffer, size_t bytes, uint64_t seed)
{
    size_t words = bytes / 8;
    for (size_t i = 0; i < words; i++)
        memcpy((char *) buffer + 8 * i, &(uint64_t) { payload_word(seed, i) }, 8);
    memcpy((char *) buffer + 8 * words, &(uint64_t) { payload_word(seed, words) }, bytes % 8);
}

/* The offset of the first word that `fill` would not have written, or `bytes`. */
static inline size_t first_difference(const void *buffer, size_t bytes, uint64_t seed)
{
    size_t words = bytes / 8;
    for (size_t i = 0; i < words; i++)
        if (memcmp((const char *) buffer + 8 * i, &(uint64_t) { payload_word(seed, i) }, 8))
            return 8 * i;
    uint64_t last = payload_word(seed, words);
    return memcmp((const char *) buffer + 8 * words, &last, bytes % 8) ? 8 * words : bytes;
}

#define VERIFY(buffer, bytes, seed)                                                               \
    do {                                                                                          \
        size_t bytes_ = (bytes), at_ = first_difference(buffer, bytes_, seed);                    \
        CHECK_THAT(at_ == bytes_, "payload %llu is wrong at byte %zu of %zu",                     \
                   (unsigned long long) (seed), at_, bytes_);                                     \
    } while (0)

/* One of ferry's performance variables, by its full name, as in pvar("ferry_rdma_bytes"). A counter
 * starts from 0 at its first reading, so read it before and after. */
static inline long long pvar(const char *name)
{
    static bool started;
    static MPI_T_pvar_session session;
    int provided, index, count;
    if (!started) {
        CHECK_EQ(MPI_T_init_thread(MPI_THREAD_MULTIPLE, &provided), MPI_SUCCESS);
        CHECK_EQ(MPI_T_pvar_session_create(&session), MPI_SUCCESS);
        started = true;
    }
#ifdef OPEN_MPI
    char prefixed[100];
    snprintf(prefixed, sizeof prefixed, "mtl_%s", name);
    name = prefixed;
#endif
    CHECK_THAT(MPI_T_pvar_get_index(name, MPI_T_PVAR_CLASS_COUNTER, &index) == MPI_SUCCESS ||
               MPI_T_pvar_get_index(name, MPI_T_PVAR_CLASS_LEVEL, &index) == MPI_SUCCESS,
               "there is no performance variable %s", name);

    /* MPI_T counts from a handle's creation, so each variable keeps the handle of its first reading. */
    static MPI_T_pvar_handle handles[1024];
    CHECK_IS(index, <, COUNT_OF(handles));
    if (!handles[index])
        CHECK_EQ(MPI_T_pvar_handle_alloc(session, index, NULL, &handles[index], &count), MPI_SUCCESS);
    unsigned long long value;
    CHECK_EQ(MPI_T_pvar_read(session, handles[index], &value), MPI_SUCCESS);
    return (long long) value;
}

/* Seconds on a clock that all ranks of a machine share. It is no MPI call. */
static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

struct scenario {
    const char *name;
    void (*run)(void);
};
#define SCENARIO(function) { #function, function }

/* Runs the scenarios that argv[1] names, with commas between them, or "all" of them. It calls MPI_Init
 * unless main has, and MPI_Finalize unless the last scenario has. A lone scenario gets no traffic but
 * its own; several are separated by barriers. */
static inline int run_scenarios(int argc, char **argv, const struct scenario *table, int count)
{
    if (argc < 2 || !strcmp(argv[1], "--help")) {
        printf("Usage: %s all|SCENARIO[,SCENARIO...] [ARGUMENT...]\nScenarios:\n", argv[0]);
        for (int i = 0; i < count; i++)
            printf("  %s\n", table[i].name);
        return argc < 2 ? 2 : 0;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    arguments = argv + 2;
    int done;
    MPI_Initialized(&done);
    if (!done)
        MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);

    bool all = !strcmp(argv[1], "all");
    char *names = argv[1];
    for (int turn = 0; all ? turn < count : names != NULL; turn++) {
        const char *name = all ? table[turn].name : strsep(&names, ",");
        int found = 0;
        while (found < count && strcmp(table[found].name, name))
            found++;
        CHECK_THAT(found < count, "there is no scenario %s (see --help)", name);
        if (turn > 0)
            MPI_Barrier(WORLD);
        scenario = name;
        /* After a time-out, the last of these lines names the scenario that hung. */
        if (rank == 0 && (all || names || turn > 0))
            printf("running %s\n", name);
        table[found].run();
    }
    MPI_Finalized(&done);
    if (!done)
        MPI_Finalize();
    return 0;
}

#define RUN_SCENARIOS(argc, argv, ...)                                                            \
    run_scenarios(argc, argv, (struct scenario[]) { __VA_ARGS__ },                                \
                  COUNT_OF(((struct scenario[]) { __VA_ARGS__ })))

#endif
