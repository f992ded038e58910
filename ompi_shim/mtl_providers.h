/* Keeps libibverbs' providers loaded for as long as this component keeps libibverbs. */

#pragma once

#include <dlfcn.h>
#include <stddef.h>

/* A provider adds itself to a list in libibverbs, and never leaves it. Open MPI loads and unloads
 * components that are linked with one, as after MPI_T_init_thread, and the next search for devices would then
 * crash. These are the providers that can be linked with. One that is absent does no harm. */
static void keep_providers_loaded(void)
{
    static const char *const names[] = {
        "libefa.so.1", "libhns.so.1", "libionic.so.1", "libmana.so.1", "libmlx4.so.1", "libmlx5.so.1",
    };
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        dlopen(names[i], RTLD_LAZY | RTLD_NODELETE);
    dlerror();
}
