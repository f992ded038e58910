/* Ways for one rank to tell another that it has got somewhere. */
#ifndef SIGNALS_H
#define SIGNALS_H

#include "check.h"

/* Through MPI, on WORLD. A posted MPI_ANY_TAG receive on WORLD would take this token too. */
enum { TOKEN_TAG = 1 << 20 };

static inline void tell(int peer)
{
    MPI_Send(NULL, 0, MPI_BYTE, peer, TOKEN_TAG, WORLD);
}

static inline void hear(int peer)
{
    MPI_Recv(NULL, 0, MPI_BYTE, peer, TOKEN_TAG, WORLD, MPI_STATUS_IGNORE);
}

/* Outside MPI, so with no traffic and no progress: a file in the job's folder, read once. */
static inline void leave_note(const char *name, const void *content, size_t bytes)
{
    char draft[128];
    snprintf(draft, sizeof draft, "%s.draft", name);
    FILE *file = fopen(draft, "w");
    CHECK(file && fwrite(content, 1, bytes, file) == bytes);
    CHECK(fclose(file) == 0 && rename(draft, name) == 0);
}

static inline void await_note(const char *name, void *content, size_t bytes)
{
    FILE *file;
    for (double start = now(); !(file = fopen(name, "r")); usleep(2000))
        CHECK_THAT(now() - start < 30, "no note \"%s\" came in 30 s", name);
    CHECK(fread(content, 1, bytes, file) == bytes);
    CHECK(fclose(file) == 0 && unlink(name) == 0);
}

static inline void announce(const char *name)
{
    leave_note(name, "", 1);
}

static inline void await(const char *name)
{
    await_note(name, &(char) { 0 }, 1);
}

#endif
