/* Changes the pages behind a buffer between large messages, in every way we know. A registration that
 * outlived its pages would send old data, or put new data where the program no longer looks. */
#include "faults.h"

#include <pthread.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#define BYTES LARGE
#define MIDDLE (BYTES / 2)

/* Sends from rank 0's buffer to rank 1's. First the sender's pages change, then the receiver's. */
static void try_change(char *buffer, void (*change)(char *))
{
    for (int side = 0; side < 2; side++) {
        transfer(buffer, BYTES);
        long long hits = pvar("ferry_cache_hits");
        transfer(buffer, BYTES);
        if (rank == side) {
            bool cached = pvar("ferry_cache_hits") > hits;
            printf("%s on rank %d: %s\n", scenario, rank, cached ? "cached" : "uncached");
            change(buffer);
        }
        transfer(buffer, BYTES);
    }
}

#define PRIVATE(change) static void change(void) { try_change(private_pages(BYTES), change##_at); }

static void map_anew(char *start, size_t bytes) { map_pages(start, bytes, MAP_PRIVATE, -1); }

static void unmap_at(char *buffer)
{
    SYSTEM(munmap(buffer, BYTES));
    map_anew(buffer, BYTES);
}
PRIVATE(unmap)

static void unmap_one_page_at(char *buffer)
{
    SYSTEM(munmap(buffer + MIDDLE, PAGE));
    map_anew(buffer + MIDDLE, PAGE);
}
PRIVATE(unmap_one_page)

/* No hook in the C library would see this. */
static void unmap_by_system_call_at(char *buffer)
{
    SYSTEM(syscall(SYS_munmap, buffer, BYTES));
    map_anew(buffer, BYTES);
}
PRIVATE(unmap_by_system_call)

static void *unmap_and_return(void *buffer)
{
    unmap_at(buffer);
    return NULL;
}

static void unmap_in_thread_at(char *buffer)
{
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, unmap_and_return, buffer), 0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
}
PRIVATE(unmap_in_thread)

static void map_over_at(char *buffer) { map_anew(buffer, BYTES); }
PRIVATE(map_over)

static void move_pages(char *from, char *to, int flags)
{
    SYSTEM(mremap(from, BYTES, BYTES, MREMAP_MAYMOVE | MREMAP_FIXED | flags, to));
}

static void remap_away_at(char *buffer)
{
    move_pages(buffer, private_pages(BYTES), 0);
    map_anew(buffer, BYTES);
}
PRIVATE(remap_away)

/* The mapping stays, and its pages leave. */
static void remap_pages_away_at(char *buffer) { move_pages(buffer, private_pages(BYTES), MREMAP_DONTUNMAP); }
PRIVATE(remap_pages_away)

static void remap_onto_at(char *buffer) { move_pages(private_pages(BYTES), buffer, 0); }
PRIVATE(remap_onto)

static void remap_shorter_at(char *buffer)
{
    SYSTEM(mremap(buffer, BYTES, MIDDLE, 0));
    SYSTEM(mremap(buffer, MIDDLE, BYTES, 0));
}
PRIVATE(remap_shorter)

static void advise_dontneed_at(char *buffer) { SYSTEM(madvise(buffer + MIDDLE, PAGE, MADV_DONTNEED)); }
PRIVATE(advise_dontneed)

static void advise_free_at(char *buffer)
{
    SYSTEM(madvise(buffer, BYTES, MADV_FREE));
    SYSTEM(madvise(buffer, BYTES, MADV_PAGEOUT));
}
PRIVATE(advise_free)

static void attach_segment_at(char *buffer)
{
    int segment;
    SYSTEM(segment = shmget(IPC_PRIVATE, BYTES, 0600));
    void *attached = shmat(segment, buffer, SHM_REMAP);
    SYSTEM(shmctl(segment, IPC_RMID, NULL));
    CHECK(attached == buffer);
}
PRIVATE(attach_segment)

/* While a child shares the pages, the parent's writes may go to copies. */
static void fork_and_write_at(char *buffer)
{
    int hold[2];
    pid_t child;
    SYSTEM(pipe(hold));
    SYSTEM(child = fork());
    close(hold[1 - (child > 0)]);
    if (child == 0)
        _exit(read(hold[0], buffer, 1));
    memset(buffer, 0, BYTES);
    close(hold[1]);
    await_success(child);
}
PRIVATE(fork_and_write)

/* Changes to a file reach its mappings with no call that names their addresses. */

static int file;

static void try_file(int descriptor, int sharing, void (*change)(char *))
{
    file = descriptor;
    SYSTEM(ftruncate(file, BYTES));
    try_change(map_pages(NULL, BYTES, sharing, file), change);
    close(file);
}

static void truncate_at(char *buffer)
{
    (void) buffer;
    SYSTEM(ftruncate(file, 0));
    SYSTEM(ftruncate(file, BYTES));
}

static void punch_hole_from_child_at(char *buffer)
{
    (void) buffer;
    pid_t child;
    SYSTEM(child = fork());
    if (child == 0)
        _exit(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, MIDDLE, PAGE));
    await_success(child);
}

static void remove_at(char *buffer) { SYSTEM(madvise(buffer, BYTES, MADV_REMOVE)); }

static void truncate_shared_file(void) { try_file(scratch_file(BYTES), MAP_SHARED, truncate_at); }
static void truncate_shared_memory(void) { try_file(memfd_create("stale", 0), MAP_SHARED, truncate_at); }
static void truncate_private_file(void) { try_file(memfd_create("stale", 0), MAP_PRIVATE, truncate_at); }
static void punch_hole(void) { try_file(memfd_create("stale", 0), MAP_SHARED, punch_hole_from_child_at); }
static void advise_remove(void) { try_change(map_pages(NULL, BYTES, MAP_SHARED, -1), remove_at); }

/* The C library's own ways. */

static void free_and_malloc_at(char *buffer)
{
    uintptr_t before = (uintptr_t) buffer;
    free(buffer);
    CHECK_THAT((uintptr_t) malloc(64 * MiB) == before, "malloc chose another address, so nothing is tested");
}

/* A block this large always has a mapping of its own. */
static void free_and_malloc(void) { try_change(malloc(64 * MiB), free_and_malloc_at); }

static void shrink_break_at(char *buffer)
{
    CHECK_THAT(sbrk(0) == buffer + BYTES, "malloc has moved the break");
    SYSTEM(brk(buffer));
    SYSTEM(brk(buffer + BYTES));
}

static void shrink_break(void)
{
    /* malloc gets enough room beforehand, so that it leaves the break alone. */
    mallopt(M_TRIM_THRESHOLD, 1 * GiB);
    mallopt(M_TOP_PAD, 16 * MiB);
    for (void *end = sbrk(0); sbrk(0) == end;)
        *(volatile char *) allocate(16 * KiB) = 1;
    SYSTEM(sbrk(-(uintptr_t) sbrk(0) % PAGE));
    try_change(sbrk(BYTES), shrink_break_at);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(unmap), SCENARIO(unmap_one_page),
                         SCENARIO(unmap_by_system_call), SCENARIO(unmap_in_thread), SCENARIO(map_over),
                         SCENARIO(remap_away), SCENARIO(remap_pages_away), SCENARIO(remap_onto),
                         SCENARIO(remap_shorter), SCENARIO(advise_dontneed), SCENARIO(advise_free),
                         SCENARIO(attach_segment), SCENARIO(fork_and_write), SCENARIO(truncate_shared_file),
                         SCENARIO(truncate_shared_memory), SCENARIO(truncate_private_file),
                         SCENARIO(punch_hole), SCENARIO(advise_remove), SCENARIO(free_and_malloc),
                         SCENARIO(shrink_break));
}
