/* Ranks that share a node, and a rank on its own. */
#include "payloads.h"
#include "signals.h"

#include <dirent.h>
#include <sys/stat.h>

/* Every rank's segment that this one has mapped, by the kernel's account. */
static void check_segments(int expected)
{
    char line[512];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (size_t start, end; maps && fgets(line, sizeof line, maps);)
        if (strstr(line, "/memfd:ferry") && sscanf(line, "%zx-%zx", &start, &end) == 2) {
            CHECK_IS(end - start, <=, 2 * MiB);
            count++;
        }
    CHECK_EQ(count, expected);
    fclose(maps);
}

static void everyone(void)
{
    exchange_with_all(WORLD, 8);
    exchange_with_all(WORLD, 20 * KiB);
    check_segments(ranks);
    MPI_Barrier(WORLD);
}

static void nothing_can_be_opened(void)
{
    exchange_with_all(WORLD, SMALL);
    char target[64];
    int found = 0;
    DIR *folder = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat file;
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target) < 12 || memcmp(target, "/memfd:ferry", 12))
            continue;
        CHECK_EQ(fstatat(dirfd(folder), entry->d_name, &file, 0), 0);
        CHECK_EQ(file.st_nlink, 0);
        CHECK_EQ(file.st_mode & 0777, 0);
        CHECK_IS(file.st_blocks * 512, >=, file.st_size);
        found++;
    }
    CHECK_EQ(found, 1);
    closedir(folder);
}

static void shared_window(void)
{
    MPI_Comm node;
    MPI_Win window;
    MPI_Aint bytes;
    int size, unit, next = (rank + 1) % ranks;
    char *own, *theirs;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &size);
    CHECK_EQ(size, ranks);
    MPI_Win_allocate_shared(MiB, 1, MPI_INFO_NULL, node, &own, &window);
    fill(own, MiB, rank);
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, next, &bytes, &unit, &theirs);
    VERIFY(theirs, MiB, next);
    MPI_Win_free(&window);
    MPI_Comm_free(&node);
}

/* Rank 1 sleeps on all the buffers that rank 0 will give it, and rank 2 must still be served. */
static void past_a_sleeper(void)
{
    enum { COUNT = 400, BYTES = 8000 };
    exchange_with_all(WORLD, SMALL);
    if (rank == 0) {
        struct outgoing sends[COUNT];
        await("asleep");
        for (int i = 0; i < COUNT; i++)
            sends[i] = start_payload(MPI_Isend, BYTES, 1, i, WORLD);
        for (int i = 0; i < COUNT; i++)
            send_payload(BYTES, 2, i, WORLD);
        CHECK(!is_complete(sends[COUNT - 1].request));
        announce("served");
        for (int i = 0; i < COUNT; i++)
            finish(&sends[i]);
        return;
    }
    if (rank == 1) {
        announce("asleep");
        await("served");
    }
    for (int i = 0; i < COUNT; i++)
        receive_payload(BYTES, 0, i, WORLD);
}

/* Both start their first large message at once, each with the other's already offered. */
static void crossing_offers(void)
{
    struct outgoing send = start_payload(MPI_Isend, LARGE, 1 - rank, rank, WORLD);
    MPI_Probe(1 - rank, 1 - rank, WORLD, MPI_STATUS_IGNORE);
    receive_payload(LARGE, 1 - rank, 1 - rank, WORLD);
    finish(&send);
}

static void many_crossing_offers(void)
{
    for (int round = 0; round < 40; round++)
        crossing_offers();
}

static void to_oneself(void)
{
    MPI_Datatype alternate;
    MPI_Type_vector(LARGE, 1, 2, MPI_BYTE, &alternate);
    MPI_Type_commit(&alternate);
    char *sent = payload(LARGE, 1), *spread = blank(2 * LARGE), *again = blank(2 * LARGE), *back = blank(LARGE);
    MPI_Sendrecv(sent, LARGE, MPI_BYTE, rank, 0, spread, 1, alternate, rank, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(spread, 1, alternate, 0, 0, again, 1, alternate, MPI_ANY_SOURCE, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    MPI_Sendrecv(again, 1, alternate, rank, 0, back, LARGE, MPI_BYTE, rank, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
    VERIFY(back, LARGE, 1);
    CHECK(is_blank(again + 1, 1));
    MPI_Type_free(&alternate);

    int is_cancelled;
    struct outgoing kept = start_payload(MPI_Issend, SMALL, rank, 2, WORLD);
    struct outgoing withdrawn = start_payload(MPI_Isend, LARGE, rank, 3, WORLD);
    MPI_Cancel(&withdrawn.request);
    MPI_Status status = finish(&withdrawn);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(is_cancelled && !has_arrived(rank, 3, WORLD) && !is_complete(kept.request));
    receive_payload(SMALL, rank, 2, WORLD);
    finish(&kept);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(everyone), SCENARIO(nothing_can_be_opened), SCENARIO(shared_window),
                         SCENARIO(past_a_sleeper), SCENARIO(crossing_offers), SCENARIO(many_crossing_offers),
                         SCENARIO(to_oneself));
}
