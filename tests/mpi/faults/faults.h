/* What the fault tests share: checked messages, signals that bypass MPI, and a look at the process. */
#ifndef FAULTS_H
#define FAULTS_H

#include "check.h"
#include "ledger.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#define PAGE (4 * KiB)
/* Above the eager limit of both transports. */
#define LARGE (512 * KiB)

#define SYSTEM(call) CHECK_THAT((long) (call) != -1, "%s: %s", #call, strerror(errno))

static inline long long number_argument(int index)
{
    for (int i = 0; i <= index; i++)
        CHECK_THAT(arguments[i], "argument %d is missing", i + 1);
    char *end;
    long long number = strtoll(arguments[index], &end, 0);
    CHECK_THAT(end > arguments[index] && !*end, "%s is not a number", arguments[index]);
    return number;
}

static inline char *map_pages(void *address, size_t bytes, int flags, int file)
{
    char *pages;
    flags |= (address ? MAP_FIXED : 0) | (file < 0 ? MAP_ANONYMOUS : 0);
    SYSTEM(pages = mmap(address, bytes, PROT_READ | PROT_WRITE, flags, file, 0));
    return pages;
}

static inline char *private_pages(size_t bytes) { return map_pages(NULL, bytes, MAP_PRIVATE, -1); }

/* A file of zeros in the job's folder, which has no name. */
static inline int scratch_file(size_t bytes)
{
    char name[] = "scratch-XXXXXX";
    int file;
    SYSTEM(file = mkstemp(name));
    SYSTEM(unlink(name));
    SYSTEM(ftruncate(file, bytes));
    return file;
}

static inline void await_success(pid_t child)
{
    int status;
    SYSTEM(waitpid(child, &status, 0));
    CHECK_EQ(status, 0);
}

/* Moves a new payload from rank 0's buffer to rank 1's, and checks it there. */
static inline void transfer(void *buffer, size_t bytes)
{
    static uint64_t seed;
    seed++;
    if (rank == 0) {
        fill(buffer, bytes, seed);
        MPI_Send(buffer, bytes, MPI_BYTE, 1, 0, WORLD);
    } else {
        MPI_Recv(buffer, bytes, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        VERIFY(buffer, bytes, seed);
    }
}

/* Swaps a checked message with a peer. */
static inline void swap_with(int peer, size_t bytes, MPI_Comm comm)
{
    int me;
    MPI_Comm_rank(comm, &me);
    char *out = allocate(bytes), *in = allocate(bytes);
    fill(out, bytes, me * 1000 + peer);
    CHECK_EQ(MPI_Sendrecv(out, bytes, MPI_BYTE, peer, 0, in, bytes, MPI_BYTE, peer, 0, comm,
                          MPI_STATUS_IGNORE), MPI_SUCCESS);
    VERIFY(in, bytes, peer * 1000 + me);
    free(out);
    free(in);
}

static inline long long connections(void)
{
    return pvar("ferry_tcp_connections") + pvar("ferry_verbs_connections");
}

/* Flags are files in the job's folder, so they open no connection and the test can set them too. */
static inline void set_flag(const char *name)
{
    int file;
    SYSTEM(file = creat(name, 0644));
    close(file);
}

static inline bool flag_is_set(const char *name) { return access(name, F_OK) == 0; }

/* Dozens of ranks that looked every 10 ms would use up the guest's processors. */
static inline void sleep_until(const char *flag)
{
    while (!flag_is_set(flag))
        usleep(ranks < 32 ? 10000 : 100000);
}

/* A probe that finds a message need not advance anything, so this one looks for a tag that nobody sends. */
static inline void make_progress(void)
{
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, 1 << 20, WORLD, &found, MPI_STATUS_IGNORE);
}

static inline void progress_until(const char *flag)
{
    while (!flag_is_set(flag)) {
        for (int i = 0; i < 100; i++)
            make_progress();
        usleep(1000);
    }
}

static inline int entries_in(const char *path)
{
    DIR *folder = opendir(path);
    CHECK_THAT(folder, "%s: %s", path, strerror(errno));
    int count = 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static inline int open_descriptors(void) { return entries_in("/proc/self/fd") - 1; }

/* The job must have been started with preload_ledger. */
static inline const struct ledger *ledger(void)
{
    const struct ledger *found = dlsym(RTLD_DEFAULT, "test_ledger");
    CHECK_THAT(found, "preload_ledger.so is not loaded");
    return found;
}

/* Heap and mappings that ferry holds, without those of MPICH, the driver and the kernel. */
static inline long long ferry_memory(void) { return ledger()->held(HEAP) + ledger()->held(MAPPED); }

#endif
