/* Preloaded in a guest whose processors take turns. QEMU moves on to the next at a PAUSE instruction, and otherwise
 * only after 100 ms. Ferry reads the coarse clock once in each poll, so that is where a waiting rank gives way. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

static int (*read_clock)(clockid_t, struct timespec *);

int clock_gettime(clockid_t clock, struct timespec *time)
{
    if (!read_clock)
        read_clock = dlsym(RTLD_NEXT, "clock_gettime");
    if (clock == CLOCK_MONOTONIC_COARSE)
        __builtin_ia32_pause();
    return read_clock(clock, time);
}
