/* Buffers that a device may refuse to register, or that a child process shares. Two ranks. */
#include "faults.h"

#include <sys/resource.h>

/* Rank 0 sends a payload that is already in place. */
static void send_as_it_is(const char *buffer, size_t bytes, uint64_t seed)
{
    if (rank == 0) {
        MPI_Send(buffer, bytes, MPI_BYTE, 1, 0, WORLD);
        return;
    }
    char *copy = allocate(bytes);
    MPI_Recv(copy, bytes, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    VERIFY(copy, bytes, seed);
    free(copy);
}

static void read_only(void)
{
    char *buffer = private_pages(LARGE);
    fill(buffer, LARGE, 1);
    SYSTEM(mprotect(buffer, LARGE, PROT_READ));
    send_as_it_is(buffer, LARGE, 1);
    /* What was registered for reading alone is now written to. */
    SYSTEM(mprotect(buffer, LARGE, PROT_READ | PROT_WRITE));
    char *other = private_pages(LARGE);
    fill(other, LARGE, 2);
    MPI_Sendrecv(other, LARGE, MPI_BYTE, !rank, 0, buffer, LARGE, MPI_BYTE, !rank, 0, WORLD,
                 MPI_STATUS_IGNORE);
    VERIFY(buffer, LARGE, 2);
}

static void file_mappings(void)
{
    int file = scratch_file(LARGE);
    transfer(map_pages(NULL, LARGE, MAP_PRIVATE, file), LARGE);
    char *shared = map_pages(NULL, LARGE, MAP_SHARED, file);
    transfer(shared, LARGE);
    fill(shared, LARGE, 3);
    char *readable;
    SYSTEM(readable = mmap(NULL, LARGE, PROT_READ, MAP_SHARED, file, 0));
    send_as_it_is(readable, LARGE, 3);
    close(file);
}

/* One buffer that is anonymous in its first half and a file in its second. */
static void mixed_mappings(void)
{
    char *buffer = private_pages(2 * LARGE);
    map_pages(buffer + LARGE, LARGE, MAP_SHARED, scratch_file(LARGE));
    for (int i = 0; i < 3; i++)
        transfer(buffer + 1, 2 * LARGE - 2);
}

static void odd_offsets_in(char *two_huge_pages)
{
    const size_t offsets[] = { 1, PAGE + 3, 2 * MiB - LARGE / 2 - 1, 4 * MiB - LARGE - 1 };
    for (int i = 0; i < 2 * COUNT_OF(offsets); i++)
        transfer(two_huge_pages + offsets[i / 2], LARGE + 1);
    SYSTEM(munmap(two_huge_pages, 4 * MiB));
}

static void huge_pages(void) { odd_offsets_in(map_pages(NULL, 4 * MiB, MAP_PRIVATE | MAP_HUGETLB, -1)); }

static void small_and_large(void)
{
    const size_t sizes[] = { 0, 8, 5000, LARGE, 9 * MiB };
    for (int i = 0; i < COUNT_OF(sizes); i++)
        swap_with(!rank, sizes[i], WORLD);
}

/* Large messages still arrive once nothing more can be pinned. */
static void locked_memory_runs_out(void)
{
    transfer(private_pages(LARGE), LARGE);
    long long direct = pvar("ferry_rdma_bytes");
    SYSTEM(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit) { 64 * KiB, 64 * KiB }));
    for (int i = 0; i < 3; i++)
        transfer(private_pages(2 * LARGE), 2 * LARGE);
    CHECK_EQ(pvar("ferry_rdma_bytes"), direct);
}

/* The device refuses the sender's buffer alone, and then the receiver's. */
static void one_side_refused(void)
{
    transfer(private_pages(LARGE), LARGE);
    for (int side = 0; side < 2; side++) {
        ledger()->fail_every(rank == side ? "ibv_reg_mr_iova2" : NULL);
        transfer(private_pages(LARGE), LARGE);
    }
    ledger()->fail_every(NULL);
    CHECK(ledger()->last_failure());
}

/* Each buffer shares its first and last page with other data, which the child must find too. */
static void fork_in_mid_transfer(void)
{
    enum { EDGE = 1001 };
    const size_t bytes = 2 * MiB + 3;
    char *block = allocate(2 * bytes + 3 * EDGE), *out = block + EDGE, *in = out + bytes + EDGE;
    char *edges[] = { block, out + bytes, in + bytes };
    for (int round = 0; round < 4; round++) {
        MPI_Request requests[2];
        fill(out, bytes, 2 * round + rank);
        for (int i = 0; i < COUNT_OF(edges); i++)
            fill(edges[i], EDGE, 100 + i);
        MPI_Irecv(in, bytes, MPI_BYTE, !rank, 0, WORLD, &requests[0]);
        MPI_Isend(out, bytes, MPI_BYTE, !rank, 0, WORLD, &requests[1]);
        for (int i = 0; i < 10 * round; i++)
            make_progress();

        pid_t child;
        SYSTEM(child = fork());
        if (child == 0) {
            VERIFY(out, bytes, 2 * round + rank);
            for (int i = 0; i < COUNT_OF(edges); i++)
                VERIFY(edges[i], EDGE, 100 + i);
            explicit_bzero(block, 2 * bytes + 3 * EDGE);
            free(block);
            exit(0);
        }
        CHECK_EQ(system("exit 3"), 3 << 8);
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
        await_success(child);
        VERIFY(in, bytes, 2 * round + !rank);
        for (int i = 0; i < COUNT_OF(edges); i++)
            VERIFY(edges[i], EDGE, 100 + i);
    }
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(read_only), SCENARIO(file_mappings), SCENARIO(mixed_mappings),
                         SCENARIO(huge_pages), SCENARIO(small_and_large), SCENARIO(locked_memory_runs_out),
                         SCENARIO(one_side_refused), SCENARIO(fork_in_mid_transfer));
}
