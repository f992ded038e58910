/* Memory that the ranks of a counted job share behind MPI's back. */

#ifndef SHARED_FILE_H
#define SHARED_FILE_H

#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Maps the file that an environment variable names. A new one is all zeros. */
static inline void *map_shared_file(const char *variable, size_t length)
{
    const char *path = getenv(variable);
    if (!path)
        errx(EXIT_FAILURE, "%s must name a new file for the ranks to share", variable);
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, length) != 0)
        err(EXIT_FAILURE, "%s: %s", variable, path);
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED)
        err(EXIT_FAILURE, "cannot map %s", path);
    close(file);
    return memory;
}

#endif
