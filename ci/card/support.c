/* The real library, and memory. */
#include "card.h"

#include <dlfcn.h>

/* It is not linked in, since every process in the guest would then load it. */
void *real_function(const char *name)
{
    void *library = dlopen("libibverbs.so.1", RTLD_LAZY);
    void *function = library ? dlsym(library, name) : NULL;
    if (!function)
        give_up("cannot find the real %s: %s", name, dlerror());
    return function;
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count ?: 1, size ?: 1);
    if (!memory)
        give_up("no memory for %zu objects of %zu bytes", count, size);
    return memory;
}

void *refuse(int error)
{
    errno = error;
    return NULL;
}
