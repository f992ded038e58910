/* The registration cache must leave the program's mappings, and the memory that it frees, as they would be
 * without it. */
#include "faults.h"

#define BLOCK (32 * KiB)
#define STEPS 24

static long pinned_kib(void)
{
    char line[256];
    long kib = -1;
    FILE *file = fopen("/proc/self/status", "r");
    CHECK(file);
    while (fgets(line, sizeof line, file))
        sscanf(line, "VmPin: %ld", &kib);
    fclose(file);
    CHECK_IS(kib, >=, 0);
    return kib;
}

static int heap_mappings(void)
{
    char line[256];
    int count = 0;
    FILE *file = fopen("/proc/self/maps", "r");
    CHECK(file);
    while (fgets(line, sizeof line, file))
        count += strstr(line, "[heap]") != NULL;
    fclose(file);
    return count;
}

static bool comes_to_be_cached(void *buffer, size_t bytes)
{
    transfer(buffer, bytes);
    long long hits = pvar("ferry_cache_hits");
    transfer(buffer, bytes);
    return pvar("ferry_cache_hits") > hits;
}

static void remap_grown_reservation(void)
{
    char *region;
    SYSTEM(region = mmap(NULL, 4 * BLOCK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    region += BLOCK;
    for (int step = 0; step < 2; step++) {
        SYSTEM(mprotect(region + step * BLOCK, BLOCK, PROT_READ | PROT_WRITE));
        CHECK(comes_to_be_cached(region + step * BLOCK, BLOCK));
    }
    SYSTEM(mremap(region, 2 * BLOCK, 8 * BLOCK, MREMAP_MAYMOVE));
}

static void unpin_outside_mpi(void)
{
    char *buffer = private_pages(LARGE);
    CHECK(comes_to_be_cached(buffer, LARGE));
    long others = pinned_kib() - LARGE / KiB;
    SYSTEM(munmap(buffer, LARGE));
    for (int tries = 0; tries < 3000 && pinned_kib() > others; tries++)
        usleep(10000);
    CHECK_IS(pinned_kib(), <=, others);
}

/* Each step keeps a block at the heap's end. With `spare`, the heap grows further and is trimmed again. */
static void grow_heap_with(size_t spare)
{
    mallopt(M_MMAP_THRESHOLD, 16 * MiB);
    mallopt(M_TRIM_THRESHOLD, 128 * KiB);
    int before = heap_mappings(), cached = 0;
    for (int step = 0; step < STEPS; step++) {
        char *kept = allocate(8 * BLOCK);
        char *last = spare ? allocate(spare) : kept;
        cached += comes_to_be_cached(last, BLOCK);
        if (spare)
            free(last);
    }
    CHECK_IS(heap_mappings(), <=, before + 2);
    CHECK_IS(cached, >, STEPS / 2);
}

static void grow_heap(void) { grow_heap_with(0); }
static void grow_and_trim_heap(void) { grow_heap_with(1 * MiB); }

/* Every buffer takes in the heap's last page, which is allowed four times. */
static void grow_break(void)
{
    int before = heap_mappings();
    for (int step = 0; step < STEPS; step++)
        transfer(sbrk(BLOCK), BLOCK);
    CHECK_IS(heap_mappings(), <=, before + 4);
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(remap_grown_reservation), SCENARIO(unpin_outside_mpi),
                         SCENARIO(grow_heap), SCENARIO(grow_and_trim_heap), SCENARIO(grow_break));
}
