/* Prints what BULK_CONNECT, HUGEPAGE and BULK_DISCONNECT change, on three ranks. The argument is how
 * many seconds to watch for a connection that closes early. */
#include "payloads.h"
#include "process.h"
#include "signals.h"

/* Progress goes on meanwhile, but no rank sends until every rank has counted. */
static void count(void)
{
    printf("connections=%lld\n", pvar("ferry_tcp_connections") + pvar("ferry_verbs_connections"));
    char note[32];
    snprintf(note, sizeof note, "counted-%d", rank);
    announce(note);
    for (int other = 0; other < ranks; other++) {
        snprintf(note, sizeof note, "counted-%d", other);
        for (; access(note, F_OK) != 0; usleep(1000))
            has_arrived(MPI_ANY_SOURCE, 0, WORLD);
    }
}

/* One end at a time, so that no doubled connection is still closing when sockets are counted. */
static void greet_everyone(void)
{
    for (int other = 0; other < ranks; other++) {
        if (other < rank) {
            receive_payload(12 * KiB, other, 1, WORLD);
            tell(other);
        } else if (other > rank) {
            send_payload(12 * KiB, other, 1, WORLD);
            hear(other);
        }
    }
}

/* A connection holds a socket, or a queue pair, whose queue is mapped. */
static int connection_parts(pid_t process)
{
    char path[64], line[512];
    snprintf(path, sizeof path, "/proc/%d/maps", process);
    FILE *maps = fopen(path, "r");
    CHECK_THAT(maps, "cannot read %s", path);
    int count = open_sockets(process);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "/infiniband/uverbs") != NULL;
    fclose(maps);
    return count;
}

/* Ranks 0 and 1 finalize, and rank 2 holds them up while it watches rank 0 from outside MPI. */
static void watch_the_close(double seconds)
{
    struct { pid_t process; int parts; } first = { getpid(), connection_parts(getpid()) };
    if (rank == 0)
        leave_note("first", &first, sizeof first);
    if (rank == 1)
        announce("second");
    if (rank == 2) {
        await_note("first", &first, sizeof first);
        await("second");
        for (double start = now(); now() - start < seconds && connection_parts(first.process) == first.parts;)
            usleep(5000);
        printf("closed_early=%d\n", first.parts - connection_parts(first.process));
    }
}

static void observe(void)
{
    CHECK_EQ(ranks, 3);
    count();
    greet_everyone();
    printf("huge_by_kernel=%lld huge_by_ferry=%lld\n", memory_status("HugetlbPages:"),
           pvar("ferry_huge_page_bytes"));
    watch_the_close(atof(arguments[0]));
}

int main(int argc, char **argv)
{
    return RUN_SCENARIOS(argc, argv, SCENARIO(observe), SCENARIO(count));
}
