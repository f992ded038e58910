/* What the kernel says about a process, as a check on what ferry says about itself. */
#ifndef PROCESS_H
#define PROCESS_H

#include <dirent.h>
#include <sys/resource.h>

#include "check.h"

/* A line of /proc/self/status, such as "VmHWM:", in bytes. */
static inline long long memory_status(const char *field)
{
    char line[256];
    long long kibibytes = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status))
        if (!strncmp(line, field, strlen(field)))
            kibibytes = atoll(line + strlen(field));
    CHECK_THAT(kibibytes >= 0, "/proc/self/status has no %s", field);
    fclose(status);
    return kibibytes * KiB;
}

static inline long wakeups_of_other_threads(void)
{
    struct rusage all, own;
    CHECK(getrusage(RUSAGE_SELF, &all) == 0 && getrusage(RUSAGE_THREAD, &own) == 0);
    return all.ru_nvcsw - own.ru_nvcsw;
}

static inline int open_sockets(pid_t process)
{
    char path[64], target[16];
    snprintf(path, sizeof path, "/proc/%d/fd", process);
    DIR *folder = opendir(path);
    CHECK_THAT(folder, "cannot read %s", path);
    int sockets = 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        sockets += readlinkat(dirfd(folder), entry->d_name, target, sizeof target) >= 7 &&
            !memcmp(target, "socket:", 7);
    closedir(folder);
    return sockets;
}

#endif
