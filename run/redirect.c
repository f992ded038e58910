/* Has the dynamic loader take this MPICH's libraries in place of any other's. See rtld-audit(7).
 *
 * LD_LIBRARY_PATH would lose to an RPATH. LD_PRELOAD would push MPI, and this machine's C++ and Fortran
 * runtimes, into processes that have no use for them or need newer ones, and would get ahead of profilers. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const struct {
    const char *asked, *ours;
} LIBRARIES[] = {
    {"libmpi.so", "libmpich.so.12"},
    {"libmpich.so", "libmpich.so.12"},
    {"libmpifort.so", "libmpichfort.so.12"},
    {"libmpichfort.so", "libmpichfort.so.12"},
    {"libmpicxx.so", "libmpichcxx.so.12"},
    {"libmpichcxx.so", "libmpichcxx.so.12"},
};

/* What follows `start` in `name`, if that is nothing or a version. */
static const char *version_after(const char *start, const char *name)
{
    size_t length = strlen(start);
    if (strncmp(name, start, length) != 0)
        return NULL;
    const char *rest = name + length;
    return !*rest || (*rest == '.' && !rest[strspn(rest, ".0123456789")]) ? rest : NULL;
}

/* No name makes the load fail. */
static char *refuse(const char *library, const char *reason)
{
    dprintf(STDERR_FILENO, "ferry-run: %s asks for %s, %s\n", program_invocation_name, library, reason);
    return NULL;
}

/* The libraries are in the folder above this file's. The loader's lock guards the buffer. */
static char *our_library(const char *asked, const char *ours)
{
    static char path[PATH_MAX];
    Dl_info self;
    if (!dladdr(path, &self))
        return refuse(asked, "but ferry-run cannot find its own folder");
    int folder_length = (int) (basename(self.dli_fname) - self.dli_fname);
    snprintf(path, sizeof path, "%.*s../%s", folder_length, self.dli_fname, ours);
    return access(path, R_OK) == 0 ? path : refuse(asked, "which this MPICH was built without");
}

unsigned la_version(unsigned offered)
{
    return offered < LAV_CURRENT ? offered : LAV_CURRENT;
}

char *la_objsearch(const char *name, uintptr_t *cookie __attribute__((unused)), unsigned stage)
{
    if (stage != LA_SER_ORIG)
        return (char *) name;
    const char *file = basename(name);
    if (version_after("libmpi_abi.so", file))
        return refuse(file, "the standard ABI of MPI 5, and ferry-run serves only MPICH's own");

    for (size_t i = 0; i < sizeof LIBRARIES / sizeof *LIBRARIES; i++) {
        const char *version = version_after(LIBRARIES[i].asked, file);
        if (!version)
            continue;
        if (!*version || version_after(".12", version))
            return our_library(file, LIBRARIES[i].ours);
        bool is_open_mpi = version_after("libmpi.so.40", file) || version_after("libmpi.so.20", file);
        return refuse(file, is_open_mpi
                      ? "so it was built for Open MPI. Use that one's mpirun --mca pml cm --mca mtl ferry"
                      : "which does not have MPICH's ABI, version 12. Build it again with this MPICH");
    }
    return (char *) name;
}
